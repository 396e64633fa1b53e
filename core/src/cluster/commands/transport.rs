//! How a command reaches the nodes.

use crate::change::PartitionId;
use crate::cluster::{Expected, Report, RoleError, Step};

/// A step for each of some partitions of one node.
pub type Steps = Vec<(PartitionId, Expected, Step)>;

/// The way to the node that runs a command, and from there to the others.
///
/// An address of `None` is that node itself. Every call must end, whatever the others do.
pub trait Transport {
    /// Where the others can reach this node, if it knows.
    fn own_address(&self) -> Option<&str>;

    /// Asks each of `nodes`, all at once, for its reports on `partitions`.
    fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> impl Future<Output = Vec<Result<Answer, Failure>>>;

    /// Has a node take `steps`, which it saves together. Gives the outcome of each.
    fn apply(
        &self,
        node: Option<&str>,
        steps: Steps,
    ) -> impl Future<Output = Result<Vec<Result<(), RoleError>>, Failure>>;

    /// Runs a DCP takeover of each of `partitions`, from the source that it follows. Gives what
    /// went wrong with the first that failed.
    fn take_over(&self, partitions: &[PartitionId]) -> impl Future<Output = Option<String>>;
}

/// A node's reports.
#[derive(Clone, Debug)]
pub struct Answer {
    /// The node's name.
    pub name: String,
    /// One for each partition, in the order in which they were asked for.
    pub reports: Vec<Report>,
}

/// Why a node has not answered.
#[derive(Clone, Debug)]
pub enum Failure {
    /// It is down, cut off or frozen, or another program has its address.
    Silent(String),
    /// It runs, but will not take part. It may be active all the same.
    Refused(String),
}

impl From<Failure> for RoleError {
    fn from((Failure::Silent(message) | Failure::Refused(message)): Failure) -> Self {
        Self::Node(message)
    }
}

/// A command has not done its work for these partitions, and perhaps for others.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
pub struct Refused {
    /// The partitions, in order.
    pub partitions: Vec<PartitionId>,
    /// Why not.
    pub cause: RoleError,
}

impl Refused {
    pub(crate) fn new(partitions: &[PartitionId], cause: impl Into<RoleError>) -> Self {
        Self {
            partitions: partitions.to_vec(),
            cause: cause.into(),
        }
    }

    /// All the values, or else the first cause with every partition that has it.
    pub(crate) fn gather<T>(
        outcomes: impl IntoIterator<Item = (PartitionId, Result<T, RoleError>)>,
    ) -> Result<Vec<(PartitionId, T)>, Self> {
        let (mut values, mut refused) = (Vec::new(), None::<Self>);
        for (partition, outcome) in outcomes {
            match (outcome, &mut refused) {
                (Ok(value), _) => values.push((partition, value)),
                (Err(cause), None) => refused = Some(Self::new(&[partition], cause)),
                (Err(cause), Some(first)) if first.cause == cause => {
                    first.partitions.push(partition)
                }
                (Err(_), Some(_)) => {}
            }
        }
        refused.map_or(Ok(values), Err)
    }
}
