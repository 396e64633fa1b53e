//! What to subscribe to.

use std::collections::{BTreeMap, BTreeSet};

use crate::change::{PartitionId, Seqno};
use crate::history::{Position, Positions};
use crate::partition::{PartitionTable, Status, Unavailable, UnknownPartition, Visibility};

/// Where a subscription starts and ends, and what it sees.
///
/// By default it covers every partition, never ends, and gets every version of every key that is
/// still in memory, once that is durable. From the store it gets each key's newest version.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    saved: Positions,
    from_now: bool,
    partitions: Option<BTreeSet<PartitionId>>,
    ends: BTreeMap<PartitionId, Seqno>,
    until_now: bool,
    pub(super) latest_only: bool,
    pub(super) visibility: Visibility,
}

impl Request {
    /// Starts with all that the store holds.
    pub fn from_start() -> Self {
        Self::from_positions(Positions::new())
    }

    /// Starts with the first change that the subscription could not see yet when it was made.
    pub fn from_now() -> Self {
        Self {
            from_now: true,
            ..Self::from_start()
        }
    }

    /// Resumes. A partition that has no position here is read from its start.
    pub fn from_positions(saved: impl Into<Positions>) -> Self {
        Self {
            saved: saved.into(),
            from_now: false,
            partitions: None,
            ends: BTreeMap::new(),
            until_now: false,
            latest_only: false,
            visibility: Visibility::Durable,
        }
    }

    /// Covers only these partitions, which must exist. A stream ends with its partition.
    ///
    /// Without this, an endless subscription also picks up each partition that is created later,
    /// or deleted and created again.
    pub fn partitions(mut self, partitions: impl IntoIterator<Item = PartitionId>) -> Self {
        self.partitions = Some(partitions.into_iter().collect());
        self
    }

    /// Ends the stream of `partition` at the first consistent point at or above `seqno`.
    ///
    /// From memory, that is the end of the transaction that reaches it. From the store, it is the
    /// end of the view, because older versions of a key are no longer there.
    pub fn until(mut self, partition: PartitionId, seqno: Seqno) -> Self {
        self.ends.insert(partition, seqno);
        self
    }

    /// Ends each stream once it has all that it could see when the subscription was made.
    /// [`until`](Self::until) overrides this for its partition.
    pub fn until_now(mut self) -> Self {
        self.until_now = true;
        self
    }

    /// Gives each key at most once in a batch, at its newest version.
    pub fn latest_only(mut self) -> Self {
        self.latest_only = true;
        self
    }

    /// Gives changes as soon as they are published. A crash may then lose some that the subscriber
    /// has seen, and it will be told to roll back.
    pub fn include_buffered(mut self) -> Self {
        self.visibility = Visibility::Published;
        self
    }

    /// The partitions to stream, in order.
    pub(super) fn select(
        &self,
        table: &PartitionTable,
    ) -> Result<Vec<PartitionId>, SubscribeError> {
        let saved = self.saved.iter().map(Position::partition);
        let chosen = self.partitions.iter().flatten().copied();
        for partition in saved.chain(chosen).chain(self.ends.keys().copied()) {
            table.check(partition)?;
        }
        let absent = |&partition: &_| {
            // A reader that holds some of a deleted partition must hear of the deletion.
            let holds_some = self
                .saved
                .get(partition)
                .is_some_and(|at| at.seqno() > Seqno::ZERO);
            matches!(table.epoch(partition).status, Status::Absent) && !holds_some
        };
        let Some(chosen) = &self.partitions else {
            let wanted = |partition: &_| self.follows(*partition) || !absent(partition);
            return Ok((0..table.count()).filter(wanted).collect());
        };
        match chosen.iter().copied().find(absent) {
            Some(partition) => Err(Unavailable::Absent { partition }.into()),
            None => Ok(chosen.iter().copied().collect()),
        }
    }

    pub(super) fn follows(&self, partition: PartitionId) -> bool {
        self.partitions.is_none() && !self.until_now && !self.ends.contains_key(&partition)
    }

    /// Where the stream of `partition` starts, and the seqno at which it ends.
    pub(super) fn range(
        &self,
        table: &PartitionTable,
        partition: PartitionId,
    ) -> (Position, Seqno) {
        let (epoch, now) = table.within_epoch(partition, |epoch, head| match epoch.status {
            Status::Absent => Seqno::ZERO,
            _ => epoch.visible(head, self.visibility),
        });
        let start = match (self.saved.get(partition), epoch.failover.newest_uuid()) {
            (Some(saved), _) => saved.clone(),
            (None, uuid) if self.from_now && uuid != 0 => {
                Position::consistent(partition, uuid, now)
            }
            (None, _) => Position::start(partition),
        };
        let end = self.ends.get(&partition).copied();
        (
            start,
            end.unwrap_or(if self.until_now { now } else { Seqno::MAX }),
        )
    }
}

impl From<Positions> for Request {
    fn from(saved: Positions) -> Self {
        Self::from_positions(saved)
    }
}

impl From<Position> for Request {
    fn from(saved: Position) -> Self {
        Self::from_positions(saved)
    }
}

/// A subscription could not be made.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SubscribeError {
    /// The request, or one of its positions, names a partition that the engine cannot have.
    #[error(transparent)]
    Unknown(#[from] UnknownPartition),
    /// A partition that was asked for does not exist, or the engine is closed.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The engine has this many subscriptions already, which is its limit.
    #[error("the engine has {0} subscriptions; drop one, or raise `max_subscriptions`")]
    TooMany(usize),
}
