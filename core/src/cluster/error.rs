//! Why a role change or a stream is refused. The error is public, and is also sent between nodes.

/// A request was refused because it would put the writes of a copy at risk. The copy is unchanged.
///
/// The names in the variants are node names, and may have come from a peer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum RoleError {
    /// The copy has changed since the step was decided on.
    #[error("another command or a restart came in between; try again")]
    Changed,
    /// The copy is absent, recovering or fenced.
    #[error("it is out of service")]
    OutOfService,
    /// The copy is in its first copy, holds part of a snapshot, or is behind what it has recorded.
    #[error("the copy is not whole; let it catch up, promote another, or accept the loss")]
    Incomplete,
    /// The copy knows of a later promotion or move than the one that its history is from.
    #[error("another copy has been granted a later term; follow that one, or accept the loss")]
    Superseded,
    /// The node of this name takes the partition's writes.
    #[error("{0:?} is active and answers; move the partition from there, or stop it first")]
    ActiveElsewhere(String),
    /// The node of this name was active in the same term, and has restarted too.
    #[error("{0:?} also waits to be confirmed; include it in a promotion")]
    Rival(String),
    /// The node of this name has changes that the copy lacks.
    #[error("{0:?} is ahead; include it in a promotion, or accept the loss")]
    Behind(String),
    /// Each of the nodes of these names lacks changes that another of them has.
    #[error("none of {0:?} has all that the others have; choose one, and accept the loss")]
    Parted(Vec<String>),
    /// The nodes of these names may have acknowledged durable writes that no other copy has.
    #[error(
        "{0:?} may have durable writes that the others lack, and cannot tell; start one of them that is down, or accept the loss"
    )]
    TooFewCopies(Vec<String>),
    /// The source's history is from an older term than the copy has granted.
    #[error("its source is of an older term; follow the active copy, or promote again")]
    StaleSource,
    /// The copy holds changes, and has no history in common with its source.
    #[error("it shares no history with its source; promote it, or accept the loss to empty it")]
    Unrelated,
    /// The source lacks a write that may have been acknowledged as durable.
    #[error(
        "it is ahead of its source by writes that may have been acknowledged as durable; promote it, or accept the loss"
    )]
    DurableWrites,
    /// The copy was active, and the source has not replicated the branch of its last write.
    #[error(
        "it was active, and its source has not taken its place; promote it, or accept the loss of its writes"
    )]
    NotReplaced,
    /// The source is not active, and lacks changes that the copy has.
    #[error("its source is a replica that has not caught up")]
    SourceBehind,
    /// The copy is not a replica, so it would ignore a source.
    #[error("it is not a replica; use `rejoin`, which first checks that it has been replaced")]
    NotAReplica,
    /// The copy that should be the active one is not.
    #[error("it is not active on {0:?}")]
    NotActive(String),
    /// The changes that a rollback would discard could not be saved, for this reason.
    #[error("the changes that a rollback would discard cannot be saved: {0}")]
    NotSaved(String),
    /// Another process streams from the source under this node's name.
    #[error("another node of the same name follows its source; stop one of the two")]
    NameInUse,
    /// The node and its source both have this name.
    #[error("this node and its source are both named {0:?}; each node needs a name of its own")]
    SameName(String),
    /// The node is in a cluster on etcd, whose coordinator decides its roles.
    #[error("its cluster decides roles by itself, on etcd")]
    Coordinated,
    /// A node that had to take part did not. The message has the reason.
    #[error("{0}")]
    Node(String),
}
