//! What must always hold. Every check names the invariant that it belongs to.

#[derive(Clone, Copy, Debug)]
pub(super) enum Invariant {
    /// A party sleeps only if another step would do nothing.
    Waking,
    /// No writer or closer waits for a reader, what is shared never changes, and closing is safe
    /// at any instant.
    Teardown,
    /// Replaying a stream to a consistent point gives the source's state there, or the stream ends
    /// with a reason.
    Completeness,
    /// Every position can be resumed from, snapshots only move forward, and part of one never
    /// passes for a consistent point.
    Snapshots,
    /// A branch and a seqno name one history for ever, and a rollback leads back onto it.
    History,
    /// At most one copy takes writes, and it hands over only after all of them.
    Roles,
    /// A synchronous write commits only on a majority, survives the failovers that its level
    /// covers, and is resolved once.
    SyncWrites,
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
