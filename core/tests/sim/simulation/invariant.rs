//! The invariants of the engines' simulation. Every check uses `check!` or `broken!`, which panic
//! with the name of the invariant that failed.

#[derive(Clone, Copy, Debug)]
pub(super) enum Invariant {
    /// A task sleeps only if another step would do nothing.
    Liveness,
    /// No writer or closer waits for a reader, what is shared never changes, and closing is safe
    /// at any instant.
    Teardown,
    /// Replaying a stream to a consistent point gives the source's state there, or the stream ends
    /// with a reason.
    Completeness,
    /// Every position can be resumed from, snapshots only move forward, and a partial snapshot is
    /// never reported as a consistent point.
    Snapshots,
    /// A branch and a seqno name one history for ever, and a rollback leads back onto it.
    History,
    /// At most one copy takes writes, and it hands over only after all of them.
    Roles,
    /// A synchronous write commits only on a majority, survives the failovers that its level
    /// covers, and is resolved once.
    SyncWrites,
    /// The writes of a synchronous transaction are all committed or all aborted, at one consistent
    /// point. Every copy and every reader is compared with those points.
    AllOrNone,
    /// A name is only ever where its reader has acknowledged, no purge passes it, it follows a move,
    /// and once dropped it stays so.
    Names,
    /// Every queued byte is charged to a bounded budget, and released once.
    Budgets,
}

macro_rules! broken {
    ($invariant:ident, $($message:tt)+) => {
        panic!(
            "{:?} is broken: {}",
            super::invariant::Invariant::$invariant,
            format_args!($($message)+),
        )
    };
}

macro_rules! check {
    ($invariant:ident, $condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => super::invariant::broken!($invariant, $($message)+),
        }
    };
}

pub(super) use {broken, check};
