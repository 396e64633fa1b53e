//! What can be wrong with a partition of a cluster, in words for its operator.

use crate::cluster::Severity;

/// One thing that is wrong with a partition. The message is printed after a list of partitions.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what it is")]
pub enum ClusterProblem {
    #[error("out of service on this node")]
    OutOfService,
    #[error("a copy is being appointed")]
    Electing,
    #[error("no active copy until {0:?} has stopped its copy, and can be reached")]
    Unsealed(Vec<String>),
    #[error(
        "no active copy; waiting for {0:?}, which may have durable writes that the others lack. If all are lost, or have lost their data, run `seqfeed promote ADDR --accept-loss`"
    )]
    WaitingFor(Vec<String>),
    #[error(
        "no active copy, since none is whole and has all that the others have; run `seqfeed promote ADDR --accept-loss`"
    )]
    NoneQualifies,
    #[error("no writes until the first copies have been made")]
    New,
    #[error("no writes, since too few copies are up; waiting for {0:?}")]
    NoMajority(Vec<String>),
    #[error("no writes, since there are too few nodes for a majority of the copies; add a node")]
    TooFewNodes,
    #[error("fewer copies than the cluster should have; if that lasts, add a node")]
    TooFewCopies,
    #[error("this node has started, and has yet to catch up")]
    Starting,
    #[error("the copy on {0:?} is down")]
    CopyDown(String),
    #[error("a replica has no stream from this node")]
    ReplicaAbsent,
    #[error("this node's replica has no stream")]
    NoStream,
    #[error("this node's replica is catching up")]
    CatchingUp,
    #[error("moving to other nodes")]
    Rebalancing,
    #[error(
        "this node has yet to clear its copy; if that lasts, it has writes that the active copy lacks"
    )]
    NotCleared,
}

impl ClusterProblem {
    /// Returns how bad the problem is.
    pub fn severity(&self) -> Severity {
        match self {
            Self::OutOfService
            | Self::WaitingFor(_)
            | Self::NoneQualifies
            | Self::NoMajority(_)
            | Self::TooFewNodes => Severity::Failing,
            Self::New | Self::Starting => Severity::Incomplete,
            _ => Severity::Degraded,
        }
    }
}
