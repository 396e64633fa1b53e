//! An epoch is a period in which a partition keeps one status and state, and its seqnos only rise.
//!
//! Recovery, deletion and a rewind may lower the seqnos. They first replace the epoch with one
//! that is not open, then change the log, then install an open one. So a reader that finds its
//! epoch still current *after* it has read knows that all it read belongs to that epoch.

use super::error::Unavailable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::{BranchOrigin, PartitionState, Role};
use crate::history::{HistoryBounds, ReaderState, rollback_bound};
use crate::log::{LogHead, WaitFlags};
use crate::store_api::StoreError;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

#[derive(Clone, Debug)]
pub(crate) enum EpochStatus {
    Open,
    Recovering,
    /// The store has failed, and the partition is out of service until it is reopened.
    Fenced(StoreError),
    Absent,
}

/// Which changes a reader may see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Visibility {
    Published,
    Durable,
    /// As `Durable`, for a reader whose backfill syncs the store, and so is woken by any publish.
    DurableOnDemand,
}

impl Visibility {
    pub(super) fn wait_flags(self) -> WaitFlags {
        match self {
            Self::Published => WaitFlags::PUBLISHED,
            Self::Durable => WaitFlags::DURABLE,
            Self::DurableOnDemand => WaitFlags::BOTH,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Epoch {
    pub(crate) status: EpochStatus,
    pub(crate) state: PartitionState,
    /// How many times the partition has been deleted since the engine opened.
    pub(crate) deletions: u64,
    /// The highest seqno that was synced after its publish. It is kept in the epoch so that a late
    /// sync of an earlier epoch cannot raise this one's durable watermark.
    synced: AtomicU64,
    /// The highest purge seqno seen so far. Only a view of the store has the true one.
    purged: AtomicU64,
}

impl Epoch {
    pub(super) fn new(status: EpochStatus, state: PartitionState, purged: Seqno) -> Self {
        Self {
            status,
            state,
            deletions: 0,
            synced: AtomicU64::new(0),
            purged: AtomicU64::new(purged.0),
        }
    }

    pub(super) fn absent() -> Self {
        let state = PartitionState::new(Role::Active);
        Self::new(EpochStatus::Absent, state, Seqno::ZERO)
    }

    pub(super) fn with_status(&self, status: EpochStatus) -> Self {
        Self {
            status,
            ..self.with_state(self.state.clone())
        }
    }

    pub(super) fn with_state(&self, state: PartitionState) -> Self {
        Self {
            synced: AtomicU64::new(self.synced.load(Relaxed)),
            ..Self::new(self.status.clone(), state, self.purged())
        }
    }

    /// Returns the role in which the partition acts, or `None` unless it is open.
    pub(crate) fn role(&self) -> Option<Role> {
        matches!(self.status, EpochStatus::Open).then(|| self.state.acting_role())
    }

    pub(crate) fn has_the_history_of(&self, other: &Self) -> bool {
        self.state.failover == other.state.failover
    }

    /// Whether a stream that began in the epoch `origin` can go on in this one. That needs the same
    /// history and role, except that the source of a takeover keeps its other streams.
    pub(crate) fn continues(&self, origin: &Self) -> bool {
        let is_moving = origin.role() == Some(Role::Active) && self.state.moving_to.is_some();
        self.has_the_history_of(origin) && (self.role() == origin.role() || is_moving)
    }

    /// Whether `node` may take the partition over, or finish doing so.
    pub(crate) fn can_move_to(&self, node: &str) -> bool {
        self.role().is_some() && self.state.can_move_to(node)
    }

    pub(super) fn history_through(&self, high: Seqno) -> HistoryBounds<'_> {
        HistoryBounds {
            failover: &self.state.failover,
            high,
            purged: self.purged(),
        }
    }

    /// Whether this is a replica that could serve `reader` once it has caught up, or that has yet
    /// to learn its history.
    pub(crate) fn may_yet_reach(&self, reader: &ReaderState) -> bool {
        let caught_up = self.history_through(Seqno::MAX);
        let has_no_history = self.state.whole_at == PartitionState::UNKNOWN;
        self.state.role.follows() && (has_no_history || rollback_bound(reader, caught_up).is_none())
    }

    /// Whether the changes after `seqno` may have come from a source, which sends only the newest
    /// version of a key in each snapshot.
    #[inline]
    pub(crate) fn may_be_replicated_after(&self, seqno: Seqno) -> bool {
        let newest = self.state.failover.branches().first();
        self.state.origin != BranchOrigin::Own || newest.is_some_and(|branch| seqno < branch.start)
    }

    /// Returns why the host cannot write to the partition in this epoch.
    pub(crate) fn not_active(&self, partition: PartitionId) -> Unavailable {
        match (self.status.clone(), self.state.role) {
            (EpochStatus::Absent, _) => Unavailable::Absent { partition },
            (EpochStatus::Fenced(cause), _) => Unavailable::Fenced { partition, cause },
            (EpochStatus::Open, _) if self.state.unconfirmed => {
                Unavailable::Unconfirmed { partition }
            }
            // An active epoch is installed a moment before the fence is lifted.
            (EpochStatus::Recovering, _) | (EpochStatus::Open, Role::Active) => {
                Unavailable::Recovering { partition }
            }
            (EpochStatus::Open, role) => Unavailable::NotActive { partition, role },
        }
    }

    /// Returns the last seqno that a reader may see.
    pub(crate) fn visible(&self, head: &LogHead, visibility: Visibility) -> Seqno {
        if visibility == Visibility::Published {
            return head.high();
        }
        // ORDERING: this pairs with `mark_durable`. Models: `watermark_vs_sleep`.
        let synced = Seqno(self.synced.load(Acquire));
        synced.max(head.synced()).min(head.durable_limit())
    }

    pub(super) fn mark_durable(&self, durable: Seqno) {
        // ORDERING: this pairs with `visible`, so that a reader finds the records of a durable
        // seqno. Models: `watermark_vs_sleep`.
        self.synced.fetch_max(durable.0, Release);
    }

    pub(crate) fn purged(&self) -> Seqno {
        Seqno(self.purged.load(Relaxed))
    }

    /// A replica that was promoted in mid-snapshot may have a purge seqno that it never reached.
    /// If that stayed above `high`, every reader would roll back to zero, again and again.
    pub(super) fn cap_purge(&mut self, high: Seqno) {
        self.purged = AtomicU64::new(self.purged().min(high).0);
    }

    pub(crate) fn note_purge(&self, purged: Seqno) {
        self.purged.fetch_max(purged.0, Relaxed);
    }
}
