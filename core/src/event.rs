//! The events and errors that a subscription returns. Streams create them, and a remote
//! subscription decodes them from its connection.

use crate::batch::Batch;
use crate::change::{PartitionId, Seqno};
use crate::history::Position;
use crate::notice::{DiscardNotice, UnreadNotice};
use crate::store_api::StoreError;
use crate::sync::Arc;

/// Something that a subscriber must act on.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::{Durability, Edit, EndReason, Event, Request};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # let partition = engine.partition(0)?;
/// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
///
/// let mut feed = engine.subscribe(Request::from_start().until_now())?;
/// let (mut changes, mut end) = (0, None);
/// while let Some(event) = feed.recv()? {
///     match event {
///         Event::Batch(batch) => changes += batch.changes().count(),
///         Event::Rollback(rollback) => {
///             changes = 0;
///             feed.resume(rollback.start_over())?;
///         }
///         Event::End(stream) => end = Some(stream.reason()),
///         _ => {}
///     }
/// }
/// assert_eq!((changes, end), (1, Some(EndReason::Reached)));
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// Changes to apply.
    Batch(Batch),
    /// The subscriber holds changes that the partition has lost, or lacks tombstones that it has
    /// purged. Until [`resume`](crate::Subscription::resume), every read fails with
    /// [`MustResume`](RecvError::MustResume).
    Rollback(Rollback),
    /// The store lacks some of [every version](crate::Request::every_version). Until
    /// [`accept_missing_versions`](crate::Subscription::accept_missing_versions), every read fails
    /// with [`MissingVersions`](RecvError::MissingVersions).
    MissingVersions(MissingVersions),
    /// The stream of one partition is over. Unless it was deleted, this comes only after the last
    /// batch of every stream that has an end.
    End(StreamEnd),
}

/// How far a subscriber must roll back in one partition.
///
/// The bound is a limit, not a place to go on from. If a key was written at 50 and 140, a backfill
/// to 150 sent only the second version; undoing to 100 and going on would lose the key. So roll
/// back to a consistent position that you held, at or below the bound, or else to the start.
///
/// # Examples
///
/// A crash loses a change that was not synced. The subscriber has kept a checkpoint from before it,
/// and so need not start over.
///
/// ```
/// # #[cfg(feature = "memory")] {
/// use seqfeed::{Config, Durability, Edit, Engine, Event, Request, Seqno};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # let partition = engine.partition(0)?;
/// let mut feed = engine.subscribe(Request::from_start().include_buffered())?;
/// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
/// let checkpoint = feed.batches().next().unwrap()?.position().clone();
/// store.write(&partition, [Edit::put(b"tea", b"3")], Durability::Buffered)?;
/// let latest = feed.batches().next().unwrap()?.position().clone();
///
/// let engine = Engine::open(store.after_crash(), Config::new())?;
/// let mut feed = engine.subscribe(latest.clone())?;
/// let Some(Event::Rollback(rollback)) = feed.recv()? else { panic!("expected a rollback") };
/// assert_eq!(rollback.bound(), Seqno(1));
/// assert!(!rollback.allows(&latest) && rollback.allows(&checkpoint));
///
/// // Restore the subscriber's own state to the checkpoint first.
/// feed.resume(checkpoint)?;
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rollback {
    pub(crate) partition: PartitionId,
    pub(crate) bound: Seqno,
}

impl Rollback {
    /// The partition to roll back.
    pub fn partition(&self) -> PartitionId {
        self.partition
    }

    /// The highest seqno that the subscriber may keep.
    pub fn bound(&self) -> Seqno {
        self.bound
    }

    /// Whether the subscriber may resume from `position`.
    pub fn allows(&self, position: &Position) -> bool {
        position.partition() == self.partition
            && position.is_consistent()
            && position.seqno() <= self.bound
    }

    /// The position to resume from after discarding all that came from this partition.
    pub fn start_over(&self) -> Position {
        Position::start(self.partition)
    }
}

/// A range of one partition's seqnos whose versions the store does not have.
///
/// Retention has passed them, or no history was kept then, or they reached this copy compacted. For
/// this range the subscriber gets [compacted](Batch::is_compacted) batches, so it misses no key's
/// newest version. After it, it gets every version again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MissingVersions {
    pub(crate) partition: PartitionId,
    pub(crate) after: Seqno,
    pub(crate) through: Seqno,
}

impl MissingVersions {
    /// The partition.
    pub fn partition(&self) -> PartitionId {
        self.partition
    }

    /// The seqno of the subscriber's position. The range starts above it.
    pub fn after(&self) -> Seqno {
        self.after
    }

    /// The last seqno of the range.
    pub fn through(&self) -> Seqno {
        self.through
    }
}

/// The end of one partition's stream.
#[derive(Clone, Debug)]
pub struct StreamEnd {
    pub(crate) reason: EndReason,
    pub(crate) position: Position,
    notice: Option<Arc<DiscardNotice>>,
}

impl PartialEq for StreamEnd {
    fn eq(&self, other: &Self) -> bool {
        (self.reason, &self.position) == (other.reason, &other.position)
    }
}

impl Eq for StreamEnd {}

impl StreamEnd {
    pub(crate) fn new(reason: EndReason, position: Position) -> Self {
        Self {
            reason,
            position,
            notice: None,
        }
    }

    /// If the subscriber must discard keys, attaches a notice that only [`Self::reason`] marks
    /// read.
    pub(crate) fn report_to(&mut self, unread: &UnreadNotice) {
        if self.reason == EndReason::Deleted && self.position.seqno() > Seqno::ZERO {
            let mut notice = DiscardNotice::new(self.partition(), None);
            notice.report_to(unread);
            self.notice = Some(Arc::new(notice));
        }
    }

    /// The partition whose stream has ended.
    pub fn partition(&self) -> PartitionId {
        self.position.partition()
    }

    /// Why the stream ended. If that is [`EndReason::Deleted`], and the event is dropped without
    /// this call, the next read fails with [`RecvError::Deleted`].
    pub fn reason(&self) -> EndReason {
        self.notice.iter().for_each(|notice| notice.mark_read());
        self.reason
    }

    /// The position at which the stream ended.
    pub fn position(&self) -> &Position {
        &self.position
    }
}

/// Why a stream ended. A stream that fails or is cut short ends with a [`RecvError`] instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EndReason {
    /// The stream is at a consistent point at or above the seqno that it was asked to stop at.
    Reached,
    /// The partition was deleted, so discard what came from it. An endless subscription to all
    /// partitions goes on, from zero, if it is created again.
    Deleted,
    /// Every collection in its filter has been dropped.
    FilterEmpty,
    /// The partition has another role or history than the peer was told of. Only a DCP stream ends
    /// for this: a subscription goes on, or gets a rollback.
    #[doc(hidden)]
    StateChanged,
    /// The engine was closed, and the stream, which has no end, had delivered all that it could
    /// see.
    Closed,
}

/// A read of a subscription failed. The subscription can still be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecvError {
    /// The stream of one partition has ended. The others go on. It does not start again, even once
    /// the partition is reopened: subscribe again from the
    /// [positions](crate::Subscription::positions).
    #[error("the stream of partition {partition} has ended (subscribe again from its position)")]
    #[non_exhaustive]
    Store {
        /// The partition.
        partition: PartitionId,
        /// The store's failure.
        #[source]
        cause: StoreError,
    },
    /// The subscriber has yet to answer this with [`resume`](crate::Subscription::resume).
    #[error("partition {} must be resumed at or below seqno {}", .0.partition, .0.bound)]
    MustResume(Rollback),
    /// The subscriber has yet to answer this with
    /// [`accept_missing_versions`](crate::Subscription::accept_missing_versions).
    #[error(
        "partition {} does not have every version after seqno {} and through {}; accept that to go on",
        .0.partition, .0.after, .0.through
    )]
    MissingVersions(MissingVersions),
    /// The engine was closed before the stream of one partition had reached its end, or had
    /// delivered all that it could see. Subscribe again from the
    /// [positions](crate::Subscription::positions).
    #[error("the engine was closed before all of partition {partition} had been read")]
    #[non_exhaustive]
    Closed {
        /// The partition.
        partition: PartitionId,
    },
    /// A batch dropped a collection, and was itself dropped without a call of
    /// [`collection_changes`](Batch::collection_changes). The streams go on.
    #[error(
        "collection {collection} was dropped in partition {partition}, and its keys get no deletions; forget them, and read each batch's `collection_changes`"
    )]
    #[non_exhaustive]
    IgnoredDrop {
        /// The partition.
        partition: PartitionId,
        /// The collection's id.
        collection: u32,
    },
    /// [`EndReason::Deleted`], for a reader of [batches](crate::Subscription::batches) alone, or
    /// one that has ignored that event. The other streams go on.
    #[error("partition {partition} was deleted; discard what came from it")]
    #[non_exhaustive]
    Deleted {
        /// The partition.
        partition: PartitionId,
    },
}

impl RecvError {
    /// The partition that the error is about.
    pub fn partition(&self) -> PartitionId {
        match *self {
            Self::MustResume(rollback) => rollback.partition,
            Self::MissingVersions(missing) => missing.partition,
            Self::Store { partition, .. }
            | Self::Closed { partition }
            | Self::IgnoredDrop { partition, .. }
            | Self::Deleted { partition } => partition,
        }
    }
}
