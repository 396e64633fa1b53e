//! How a command reaches the nodes. `net` implements this over TCP, and the simulation in memory.

use crate::change::PartitionId;
use crate::cluster::{Precondition, Report, RoleError, RoleStep};

/// The steps for one node, each with its partition and the state that the copy must still be in.
pub type RoleSteps = Vec<(PartitionId, Precondition, RoleStep)>;

/// Access to the node that runs a command, and from there to the others.
///
/// An address of `None` means the local node. Every call must end, whatever the other nodes do.
pub trait Transport {
    /// Returns the address at which the others can reach this node, if it knows.
    fn own_address(&self) -> Option<&str>;

    /// Asks each of `nodes`, all at once, for its reports on `partitions`.
    fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> impl Future<Output = Vec<Result<NodeReports, TransportError>>>;

    /// Makes a node apply `steps`, which it saves together. Returns the result of each.
    fn apply(
        &self,
        node: Option<&str>,
        steps: RoleSteps,
    ) -> impl Future<Output = Result<Vec<Result<(), RoleError>>, TransportError>>;

    /// Runs a DCP takeover of each of `partitions`, from the source that it follows. Returns the
    /// error message of the first that failed.
    fn take_over(&self, partitions: &[PartitionId]) -> impl Future<Output = Option<String>>;
}

/// A node's reports.
#[derive(Clone, Debug)]
pub struct NodeReports {
    /// The node's name.
    pub name: String,
    /// One report for each partition, in the order of the request.
    pub reports: Vec<Report>,
}

/// Why a node has not answered.
#[derive(Clone, Debug)]
pub enum TransportError {
    /// The node is down, cut off or frozen, or another program has its address.
    Silent(String),
    /// The node runs, but refuses the request. It may still be active.
    Refused(String),
}

impl From<TransportError> for RoleError {
    fn from(
        (TransportError::Silent(message) | TransportError::Refused(message)): TransportError,
    ) -> Self {
        Self::Node(message)
    }
}

/// A command has not done its work for these partitions, and perhaps for others.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
pub struct Refused {
    /// The partitions, in order.
    pub partitions: Vec<PartitionId>,
    /// The reason for the refusal.
    pub cause: RoleError,
}

impl Refused {
    pub(crate) fn new(partitions: &[PartitionId], cause: impl Into<RoleError>) -> Self {
        Self {
            partitions: partitions.to_vec(),
            cause: cause.into(),
        }
    }

    /// Returns all the values, or else the first error with every partition that has that error.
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
