//! Why a node takes no part in its cluster, and why a coordinator refuses an operator.

use super::map::{Layout, MAX_MEMBERS};
use super::registry::RegistryError;
use crate::change::PartitionId;
use crate::cluster::Severity;
use crate::cluster::commands::Refused;
use crate::encoding::DecodeError;

/// Why a node takes no part in its cluster. It then refuses documents, and changes no copy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what it is")]
pub enum Standby {
    #[error("this node has no lease in etcd")]
    NoLease,
    #[error(
        "another process holds this node's name in etcd; if that process has ended, its lease will soon run out"
    )]
    NameTaken,
    #[error("the cluster starts once {needed} nodes have joined, and has {joined}")]
    TooFewNodes { joined: usize, needed: usize },
    #[error(
        "etcd has no map of the cluster, and {0:?} has data or was a member; once every node runs, run `seqfeed adopt`"
    )]
    NotAdopted(String),
    #[error("this node ({here}) differs from its cluster ({there})")]
    OtherLayout { here: Layout, there: Layout },
    #[error(
        "this node has data, and is not a member of the cluster; to add it, keep that store aside and start with an empty one. The old store may have writes that the cluster lacks: `serve --leave-cluster`, with no --etcd, opens it for `tail`"
    )]
    NotAMember,
    #[error("the cluster has {MAX_MEMBERS} nodes, which is the limit")]
    Full,
    #[error("this node is joining the cluster")]
    Joining,
    #[error(
        "the map in etcd is older than this node's data. If etcd was restored, delete the cluster's keys there and run `seqfeed adopt`; otherwise this store is another cluster's"
    )]
    Outdated,
    #[error("the map in etcd cannot be read: {0}")]
    Unreadable(DecodeError),
}

impl Standby {
    /// Returns how bad it is.
    pub fn severity(&self) -> Severity {
        match self {
            Self::NoLease | Self::NameTaken | Self::TooFewNodes { .. } | Self::Joining => {
                Severity::Incomplete
            }
            _ => Severity::Failing,
        }
    }
}

/// A coordinator has not done what it was asked.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what it is")]
pub enum RequestError {
    #[error(transparent)]
    Standby(#[from] Standby),
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error("the map kept changing; try again")]
    Contended,
    #[error("{}", .0.cause)]
    Refused(Refused),
    #[error(
        "only replicas of partition {0} have joined, and its active copy may have writes that they lack; start that node, or give --accept-loss"
    )]
    SourceAbsent(PartitionId),
    #[error("{0:?} holds a lease, and has yet to stop its copy or cannot be reached; try again")]
    Unsealed(Vec<String>),
    #[error(
        "the cluster has no node named {0:?}; a node that was retired leaves it once it is replaced"
    )]
    UnknownNode(String),
    #[error("{0:?} is up, or its lease has yet to end; drain it and stop it, and then retire it")]
    StillLive(String),
    #[error("{0:?} is the last node that serves; add another first")]
    LastNode(String),
    #[error("{0:?} has been retired; stop it, and start it with an empty store once it has left")]
    Retired(String),
}

impl From<Refused> for RequestError {
    fn from(refused: Refused) -> Self {
        Self::Refused(refused)
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "partitions: {}, copies: {}",
            self.partitions, self.copies
        )?;
        match self.rule {
            0 => Ok(()),
            rule => write!(f, ", partition rule: {rule:#x}"),
        }
    }
}
