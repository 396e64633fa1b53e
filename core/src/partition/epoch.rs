//! A stretch of a partition's life in which its seqnos only rise.
//!
//! Recovery, deletion and a rewind may send the seqnos back. They first replace the epoch with one
//! that is not open, then change the log, then install an open one. So a reader that finds its
//! epoch still current *after* it has read knows that all it read belongs to that epoch.

use super::error::Unavailable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::{Origin, PartitionState, Role};
use crate::history::{HistoryBounds, ReaderState, rollback_bound};
use crate::log::{LogHead, WaitFlags};
use crate::store_api::StoreError;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

#[derive(Clone, Debug)]
pub(crate) enum EpochStatus {
    Open,
    Recovering,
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
    pub(super) fn mark(self) -> WaitFlags {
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
    /// What has been synced since it was published. Kept here so that a late report from an
    /// earlier epoch cannot raise this one's watermark.
    marked: AtomicU64,
    /// The last purge seqno heard of. Only a view knows for certain.
    purged: AtomicU64,
}

impl Epoch {
    pub(super) fn new(status: EpochStatus, state: PartitionState, purged: Seqno) -> Self {
        Self {
            status,
            state,
            deletions: 0,
            marked: AtomicU64::new(0),
            purged: AtomicU64::new(purged.0),
        }
    }

    pub(super) fn absent() -> Self {
        Self::new(
            EpochStatus::Absent,
            PartitionState::new(Role::Active),
            Seqno::ZERO,
        )
    }

    pub(super) fn with_status(&self, status: EpochStatus) -> Self {
        Self {
            status,
            ..self.with_state(self.state.clone())
        }
    }

    pub(super) fn with_state(&self, state: PartitionState) -> Self {
        Self {
            marked: AtomicU64::new(self.marked.load(Relaxed)),
            ..Self::new(self.status.clone(), state, self.purged())
        }
    }

    /// The role in which it acts.
    pub(crate) fn role(&self) -> Option<Role> {
        matches!(self.status, EpochStatus::Open).then(|| self.state.acting_role())
    }

    pub(crate) fn has_the_history_of(&self, other: &Self) -> bool {
        self.state.failover == other.state.failover
    }

    /// Whether a peer that was told of `origin` still knows all that it must. The source of a
    /// takeover keeps its other streams.
    pub(crate) fn continues(&self, origin: &Self) -> bool {
        let is_moving = origin.role() == Some(Role::Active) && self.state.moving_to.is_some();
        self.has_the_history_of(origin) && (self.role() == origin.role() || is_moving)
    }

    /// Whether `node` may take it over, or finish taking it over.
    pub(crate) fn can_move_to(&self, node: &str) -> bool {
        self.role().is_some() && self.state.can_move_to(node)
    }

    /// Whether it is a replica that could serve `claim` once it has caught up, or that has yet to
    /// learn its history.
    pub(crate) fn may_yet_reach(&self, claim: &ReaderState) -> bool {
        let caught_up = HistoryBounds {
            failover: &self.state.failover,
            high: Seqno::MAX,
            purged: self.purged(),
        };
        let has_no_history = self.state.whole_at == PartitionState::UNKNOWN;
        self.state.role.follows() && (has_no_history || rollback_bound(claim, caught_up).is_none())
    }

    /// Whether the changes after `seqno` may have come from a source, which sends only the newest
    /// version of a key in each snapshot.
    #[inline]
    pub(crate) fn may_be_replicated_after(&self, seqno: Seqno) -> bool {
        let newest = self.state.failover.branches().first();
        self.state.origin != Origin::Own || newest.is_some_and(|branch| seqno < branch.start)
    }

    /// Why the host cannot write to a partition that is fenced in this epoch.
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

    /// The last seqno that a reader may see.
    pub(crate) fn visible(&self, head: &LogHead, visibility: Visibility) -> Seqno {
        if visibility == Visibility::Published {
            return head.high();
        }
        // ORDERING: pairs with `mark`. Models: `watermark_vs_sleep`.
        let marked = Seqno(self.marked.load(Acquire));
        marked.max(head.synced()).min(head.durable_limit())
    }

    pub(super) fn mark(&self, durable: Seqno) {
        // ORDERING: pairs with `visible`, so that a reader finds the records of a durable seqno.
        // Models: `watermark_vs_sleep`.
        self.marked.fetch_max(durable.0, Release);
    }

    pub(crate) fn purged(&self) -> Seqno {
        Seqno(self.purged.load(Relaxed))
    }

    /// A replica that was promoted in mid-snapshot has heard of a purge that it never reached.
    /// Left above `high`, that would send every reader back to zero, again and again.
    pub(super) fn cap_purge(&mut self, high: Seqno) {
        self.purged = AtomicU64::new(self.purged().min(high).0);
    }

    pub(crate) fn note_purge(&self, purged: Seqno) {
        self.purged.fetch_max(purged.0, Relaxed);
    }
}
