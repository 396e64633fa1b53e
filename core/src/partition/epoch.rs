//! A stretch of a partition's life in which its seqnos only rise.
//!
//! Recovery, deletion and creation may send the seqnos back. They first replace the epoch with one
//! that is not active, then change the log, then install an active one. So a reader that finds its
//! epoch still current *after* it has read knows that all it read belongs to that epoch.

use crate::change::Seqno;
use crate::history::FailoverLog;
use crate::log::{Head, Marks};
use crate::store::StoreError;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

#[derive(Clone, Debug)]
pub(crate) enum Status {
    Active,
    Recovering,
    Fenced(StoreError),
    Absent,
}

/// Which changes a reader may see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Visibility {
    Published,
    Durable,
}

impl Visibility {
    pub(super) fn mark(self) -> Marks {
        match self {
            Self::Published => Marks::PUBLISHED,
            Self::Durable => Marks::DURABLE,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Epoch {
    pub(crate) status: Status,
    pub(crate) failover: FailoverLog,
    /// What the host has called durable after publishing it. Kept here so that a late report
    /// from an earlier epoch cannot raise this one's watermark.
    marked: AtomicU64,
    /// The last purge seqno heard of. Only a view knows for certain.
    purged: AtomicU64,
}

impl Epoch {
    pub(super) fn new(status: Status, failover: FailoverLog, purged: Seqno) -> Self {
        Self {
            status,
            failover,
            marked: AtomicU64::new(0),
            purged: AtomicU64::new(purged.0),
        }
    }

    pub(super) fn absent() -> Self {
        Self::new(Status::Absent, FailoverLog::default(), Seqno::ZERO)
    }

    /// The same history, out of service.
    pub(super) fn suspended(&self, status: Status) -> Self {
        Self {
            marked: AtomicU64::new(self.marked.load(Relaxed)),
            ..Self::new(status, self.failover.clone(), self.purged())
        }
    }

    /// The last seqno that a reader may see.
    pub(crate) fn visible(&self, head: &Head, visibility: Visibility) -> Seqno {
        match visibility {
            Visibility::Published => head.high(),
            // ORDERING: pairs with `mark`. Models: `watermark_vs_sleep`.
            Visibility::Durable => Seqno(self.marked.load(Acquire)).max(head.synced()),
        }
    }

    pub(super) fn mark(&self, durable: Seqno) {
        // ORDERING: pairs with `visible`, so that a reader finds the records of a durable seqno.
        // Models: `watermark_vs_sleep`.
        self.marked.fetch_max(durable.0, Release);
    }

    pub(crate) fn purged(&self) -> Seqno {
        Seqno(self.purged.load(Relaxed))
    }

    pub(crate) fn note_purge(&self, purged: Seqno) {
        self.purged.fetch_max(purged.0, Relaxed);
    }
}
