//! Why a request for a document is refused, and the status that stands for each reason. A host
//! returns a `Refusal`, the server sends its status, and the client turns that back into one.

use crate::dcp::wire::Status;
use crate::durability::Ambiguous;
use crate::net::hello::{self, HelloFeatures};
use crate::partition::{PrepareError, StageError, Unavailable};
use crate::store_api::with_causes;

/// Why a document was not read or written. Nothing has changed, unless a variant says so.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// There is no such document.
    #[error("there is no such document")]
    NotFound,
    /// The document exists, or has another CAS.
    #[error("the document exists already, or has changed since it was read")]
    Exists,
    /// The key or the value is too long.
    #[error("the key or the value is too long; at most, a key has 16 KiB and a value 20 MiB")]
    TooLarge,
    /// The key's partition is not active on this node.
    #[error("its partition is not active on this node")]
    NotActive,
    /// There is no such collection.
    #[error("there is no such collection")]
    UnknownCollection,
    /// The node has too much to do. Try again later.
    #[error("the node is too busy; try again later")]
    Busy,
    /// The partition has no topology that allows a majority.
    #[error("its partition has no topology that allows a majority; set one")]
    Impossible,
    /// The key has a synchronous write open. Try again later.
    #[error("the document has a durable write under way; try again later")]
    InProgress,
    /// The key's synchronous write is being committed again. Try again later.
    #[error("a durable write of the document is being committed after a restart or a promotion")]
    Recommitting,
    /// The write may or may not take effect.
    #[error("the write was not confirmed as durable, and may or may not take effect")]
    Ambiguous,
    /// The node is out of touch with its cluster's etcd, or has yet to join. Try again later, or
    /// on another node.
    #[error("the node has no lease in etcd, or has yet to join its cluster")]
    NoLease,
    /// The request is not valid, or the store failed, for this reason. A write may have happened.
    #[error("{0}")]
    Failed(String),
}

const REFUSALS: [(Status, Refusal); 10] = [
    (Status::KEY_ENOENT, Refusal::NotFound),
    (Status::KEY_EEXISTS, Refusal::Exists),
    (Status::E2BIG, Refusal::TooLarge),
    (Status::NOT_MY_VBUCKET, Refusal::NotActive),
    (Status::UNKNOWN_COLLECTION, Refusal::UnknownCollection),
    (Status::ETMPFAIL, Refusal::Busy),
    (Status::DURABILITY_IMPOSSIBLE, Refusal::Impossible),
    (Status::SYNC_WRITE_IN_PROGRESS, Refusal::InProgress),
    (
        Status::SYNC_WRITE_RECOMMIT_IN_PROGRESS,
        Refusal::Recommitting,
    ),
    (Status::SYNC_WRITE_AMBIGUOUS, Refusal::Ambiguous),
];

impl Refusal {
    pub(crate) fn status(&self, features: HelloFeatures) -> Status {
        match self {
            Self::InProgress | Self::Recommitting if !features.has(hello::EXTENDED_ERRORS) => {
                Status::ETMPFAIL
            }
            Self::NoLease => Status::ETMPFAIL,
            _ => REFUSALS
                .iter()
                .find(|(_, known)| known == self)
                .map_or(Status::EINTERNAL, |(status, _)| *status),
        }
    }

    pub(crate) fn of(status: Status, message: String) -> Self {
        // Couchbase has no status for it, so its message tells it apart.
        if status == Status::ETMPFAIL && message == Self::NoLease.to_string() {
            return Self::NoLease;
        }
        let known = REFUSALS.into_iter().find(|(known, _)| *known == status);
        known.map_or(Self::Failed(message), |(_, refusal)| refusal)
    }
}

impl From<Unavailable> for Refusal {
    fn from(cause: Unavailable) -> Self {
        match cause {
            Unavailable::Busy { .. } | Unavailable::Recovering { .. } | Unavailable::Closed => {
                Self::Busy
            }
            Unavailable::Fenced { .. } => Self::Failed(with_causes(&cause)),
            Unavailable::Absent { .. }
            | Unavailable::NotActive { .. }
            | Unavailable::Unconfirmed { .. } => Self::NotActive,
        }
    }
}

impl From<StageError> for Refusal {
    fn from(cause: StageError) -> Self {
        match cause {
            StageError::TooLarge(_) => Self::TooLarge,
            StageError::SyncWriteInProgress => Self::InProgress,
            StageError::CollectionDropped(_) | StageError::ReservedCollection(_) => {
                Self::UnknownCollection
            }
            StageError::UnknownCollection(_) => Self::UnknownCollection,
            StageError::SeqnoOutOfOrder { .. } => Self::Failed(with_causes(&cause)),
        }
    }
}

impl From<PrepareError> for Refusal {
    fn from(cause: PrepareError) -> Self {
        match cause {
            PrepareError::Unknown(_) => Self::NotActive,
            PrepareError::Unavailable(cause) => cause.into(),
            PrepareError::Stage(cause) => cause.into(),
            PrepareError::Impossible => Self::Impossible,
            PrepareError::TooMany => Self::Busy,
            PrepareError::TransactionTooLarge => Self::Failed(cause.to_string()),
            PrepareError::Refused(_) => Self::Failed(with_causes(&cause)),
            PrepareError::Store(cause) => Self::Failed(with_causes(&cause)),
        }
    }
}

impl From<Ambiguous> for Refusal {
    fn from(_: Ambiguous) -> Self {
        Self::Ambiguous
    }
}
