//! Finds the worst problem of a copy of a partition, for the health check of `net::Node`.

use super::reconcile::PeerSummary;
use super::report::Report;
use super::role::Role;
use super::step::Precondition;

/// How bad a node's worst problem is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// The node serves what it has, and another node may repair the rest.
    Degraded,
    /// A replica is not whole yet, so it can be neither read to its end nor promoted.
    Incomplete,
    /// The node needs its operator.
    Failing,
}

/// One thing that is wrong with a copy. The message is printed after a list of partitions.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what it is")]
pub enum Problem {
    #[error("out of service")]
    OutOfService,
    #[error("restarted, and waiting to be confirmed")]
    Unconfirmed,
    #[error("behind {0:?}, which has changes that this node lacks; include it in a promotion")]
    Behind(String),
    #[error(
        "{0:?} has durable writes that this node lacks; it keeps them until their loss is accepted"
    )]
    Diverged(String),
    #[error("replaced by {0:?}; follow that node")]
    Replaced(String),
    #[error("active on {0:?} too")]
    ActiveElsewhere(String),
    #[error(
        "stopped for a promotion that has not been heard of; promote again, or follow its winner"
    )]
    Sealed,
    #[error("moving to {0:?}; if that has stopped, move them again")]
    Moving(String),
    #[error("pending, as the destination of a move; if that has stopped, move them again")]
    Pending,
    #[error(
        "durable writes from before a promotion are still open; promote again, or set a topology"
    )]
    InheritedPrepares,
    #[error("dead")]
    Dead,
    #[error("not whole yet")]
    Incomplete,
    #[error("no stream from a source")]
    NoStream,
    #[error("following replicas that lead to no active copy")]
    NoActive,
    #[error("a replica in the topology has no stream")]
    ReplicaAbsent,
}

impl Problem {
    /// Returns how bad the problem is.
    pub fn severity(&self) -> Severity {
        match self {
            Self::OutOfService
            | Self::Unconfirmed
            | Self::Behind(_)
            | Self::Replaced(_)
            | Self::ActiveElsewhere(_)
            | Self::Sealed => Severity::Failing,
            Self::Incomplete => Severity::Incomplete,
            _ => Severity::Degraded,
        }
    }
}

/// Returns the worst problem of a copy. `peers` is what the last `commands::watch` found, if any.
pub fn problem(report: &Report, peers: Option<&PeerSummary>) -> Option<Problem> {
    let state = &report.state;
    let peers = peers.filter(|peers| peers.own == Some(Precondition::of(report)));
    let peers = peers.cloned().unwrap_or_default();
    let Some(role) = report.role() else {
        return Some(Problem::OutOfService);
    };
    match (role, peers.active, peers.ahead) {
        (Role::Active, Some(rival), _) => Some(Problem::ActiveElsewhere(rival)),
        (Role::Active, _, Some(ahead)) => Some(Problem::Diverged(ahead)),
        (Role::Active, ..) if report.must_commit_inherited() => Some(Problem::InheritedPrepares),
        (Role::Active, ..) => {
            (!report.absent_replicas().is_empty()).then_some(Problem::ReplicaAbsent)
        }
        (Role::Dead, ..) if state.moving_to.is_some() => {
            state.moving_to.clone().map(Problem::Moving)
        }
        (Role::Dead, Some(active), _) => Some(Problem::Replaced(active)),
        (Role::Dead, _, Some(ahead)) => Some(Problem::Behind(ahead)),
        (Role::Dead, ..) if state.unconfirmed => Some(Problem::Unconfirmed),
        (Role::Dead, ..) if state.is_sealed() => Some(Problem::Sealed),
        (Role::Dead, ..) => Some(Problem::Dead),
        _ if report.high < state.whole_at => Some(Problem::Incomplete),
        (Role::Pending, ..) => Some(Problem::Pending),
        (Role::Replica, ..) => match report.stream {
            _ if report.is_partial => Some(Problem::Incomplete),
            None => Some(Problem::NoStream),
            Some(stream) if stream.is_active || peers.reaches_active => None,
            Some(_) => Some(Problem::NoActive),
        },
    }
}
