//! The builder that describes a subscription, and the errors of subscribing.
//!
//! `Subscription::new` validates a [`Request`], and derives each stream's start and options from
//! it.

use std::collections::{BTreeMap, BTreeSet};

use crate::backfill::{ScanOptions, VersionOptions};
use crate::change::{MAX_KEY_BYTES, PartitionId, Seqno, TooLarge};
use crate::engine_records::MAX_COLLECTIONS;
use crate::history::{Filter, Position, Positions};
use crate::log::LogHead;
use crate::partition::{
    Epoch, EpochStatus, PartitionTable, SubscriberError, Unavailable, UnknownPartition, Visibility,
};
use crate::store_api::KeptHistory;
use crate::stream::{BatchMode, StreamOptions};
use crate::sync::Arc;

/// Where a subscription starts and ends, and what it sees.
///
/// By default it covers every partition, never ends, and gets every version of every key that is
/// still in memory, once that is durable. From the store it gets each key's newest version.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::{Durability, Edit, Request};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # let partition = engine.partition(0)?;
/// let edits = [Edit::put(b"user:ada", b"1815"), Edit::put(b"order:1", b"tea")];
/// store.write(&partition, edits, Durability::Synced)?;
///
/// let users = Request::from_start().key_prefix("user:").until_now();
/// let mut keys = Vec::new();
/// for batch in engine.subscribe(users)?.batches() {
///     keys.extend(batch?.changes().map(|change| change.key().to_vec()));
/// }
/// assert_eq!(keys, [b"user:ada"]);
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) saved: Positions,
    /// The partitions whose position in `saved` is only where a named reader goes on. The name keeps
    /// its place there.
    pub(crate) continued: BTreeMap<PartitionId, Holding>,
    pub(crate) from_now: bool,
    pub(crate) partitions: Option<BTreeSet<PartitionId>>,
    pub(crate) ends: BTreeMap<PartitionId, Seqno>,
    pub(crate) until_now: bool,
    pub(crate) filter: Filter,
    pub(crate) batch_mode: BatchMode,
    pub(crate) visibility: Visibility,
    pub(crate) versions: Option<VersionOptions>,
    pub(super) is_low_latency: bool,
}

/// What a named reader that connects again knows about the changes that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "net"),
    allow(dead_code, reason = "only a remote reader connects again")
)]
pub(crate) enum Holding {
    /// An earlier run may have left it more than its position shows, or a rollback to make.
    Unknown,
    /// It holds the changes through its position, and no others.
    Exact,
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
            continued: BTreeMap::new(),
            from_now: false,
            partitions: None,
            ends: BTreeMap::new(),
            until_now: false,
            filter: Filter::default(),
            batch_mode: BatchMode::Filtered,
            visibility: Visibility::Durable,
            versions: None,
            is_low_latency: false,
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
    /// That is the end of the transaction that reaches it. Among
    /// [compacted](crate::Batch::is_compacted) batches from the store it is the end of the view,
    /// because older versions of a key are no longer there.
    pub fn until(mut self, partition: PartitionId, seqno: Seqno) -> Self {
        self.ends.insert(partition, seqno);
        self
    }

    /// Ends each stream once it has all that was committed when the subscription was made.
    /// [`until`](Self::until) overrides this for its partition.
    ///
    /// If some of that is not durable yet, the writer thread syncs the store. Subscribing may then,
    /// or on a replica, take a lock that is only ever held briefly. A feed over SQLite first catches
    /// up with its database, and the first event waits for that.
    pub fn until_now(mut self) -> Self {
        self.until_now = true;
        self
    }

    /// Delivers only the changes and events of these collections. A stream ends once all of them
    /// have been dropped.
    ///
    /// Under a filter, empty batches keep the position moving. A position remembers its filter,
    /// and can be resumed under that or a narrower one.
    pub fn collections(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.filter.collections = Some(ids.into_iter().collect());
        self
    }

    /// Delivers only the changes whose key starts with `prefix`. It is a filter, as
    /// [`collections`](Self::collections) is, and a change must pass both.
    pub fn key_prefix(mut self, prefix: impl Into<Vec<u8>>) -> Self {
        self.filter.key_prefix = prefix.into();
        self
    }

    /// Delivers each key at most once in a batch, at its newest version.
    pub fn latest_only(mut self) -> Self {
        self.batch_mode = BatchMode::FilteredLatestOnly;
        self
    }

    /// Delivers every version of every key in its transaction, however far behind the subscriber is.
    /// Where the store lacks some, it gets an [`Event::MissingVersions`](crate::Event::MissingVersions).
    ///
    /// The feed must [keep history](crate::stores::map::FeedOptions::keep_history).
    pub fn every_version(mut self) -> Self {
        self.versions.get_or_insert_default();
        self
    }

    /// Delivers the value that each change replaced, through [`Batch::versions`](crate::Batch::versions).
    /// It implies [`every_version`](Self::every_version), since an old value is of use only to a
    /// subscriber that got it as a new one. Every batch then comes from the store.
    ///
    /// The feed must [keep old values](crate::stores::map::FeedOptions::keep_old_values).
    pub fn old_values(mut self) -> Self {
        self.versions.get_or_insert_default().old_values = true;
        self
    }

    /// Delivers changes as soon as they are published. A crash may then lose some that the
    /// subscriber has seen, and it then gets a rollback. It does nothing for a
    /// [named](crate::Engine::subscribe_as) subscriber.
    pub fn include_buffered(mut self) -> Self {
        self.visibility = Visibility::Published;
        self
    }

    /// Has a blocking read watch for the next change while it spins, where it would look only once
    /// in each [look interval](crate::Config::look_interval). That takes a cache line from the writer
    /// at every change, which slows a busy one. It does nothing for a remote subscription.
    pub fn low_latency(mut self) -> Self {
        self.is_low_latency = true;
        self
    }

    /// Fails unless a store that keeps `kept` can serve the request.
    pub(super) fn check_history(&self, kept: KeptHistory) -> Result<(), SubscribeError> {
        match self.versions {
            None => Ok(()),
            Some(_) if self.batch_mode == BatchMode::FilteredLatestOnly => {
                Err(SubscribeError::LatestOnly)
            }
            Some(versions) if versions.old_values && kept < KeptHistory::OldValues => {
                Err(SubscribeError::NoOldValues)
            }
            Some(_) if kept < KeptHistory::Versions => Err(SubscribeError::NoHistory),
            Some(_) => Ok(()),
        }
    }

    /// Returns the filter, if it is valid and every position in use covers it.
    pub(crate) fn filter(&self) -> Result<Option<Arc<Filter>>, SubscribeError> {
        let Filter {
            collections,
            key_prefix,
        } = &self.filter;
        if key_prefix.len() > MAX_KEY_BYTES {
            return Err(TooLarge::Key(key_prefix.len()).into());
        }
        let count = collections.as_ref().map(BTreeSet::len);
        if let Some(count) = count.filter(|count| !(1..=MAX_COLLECTIONS).contains(count)) {
            return Err(SubscribeError::Collections(count));
        }
        let filter = self.filter.clone().shared();
        let chosen = self.partitions.as_ref();
        let is_used = |at: &&Position| chosen.is_none_or(|ids| ids.contains(&at.partition()));
        let mut used = self.saved.iter().filter(is_used);
        match used.find(|at| !at.covers(filter.as_ref())) {
            Some(narrower) => Err(SubscribeError::WiderFilter(narrower.partition())),
            None => Ok(filter),
        }
    }

    /// Returns the partitions to stream, in order.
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
            // A reader that holds some of a deleted partition needs a stream to report the
            // deletion.
            let saved = self.saved.get(partition);
            let holds_some = saved.is_some_and(|at| at.seqno() > Seqno::ZERO);
            matches!(table.epoch(partition).status, EpochStatus::Absent) && !holds_some
        };
        let wanted = |partition: &_| self.outlives_partition(*partition) || !absent(partition);
        let selected = match &self.partitions {
            None => Vec::from_iter((0..table.count()).filter(wanted)),
            Some(chosen) => match chosen.iter().copied().find(absent) {
                Some(partition) => return Err(Unavailable::Absent { partition }.into()),
                None => chosen.iter().copied().collect(),
            },
        };
        // `until_now` promises all that was committed, which a copy that is not whole may lack.
        let would_end_short = |partition: &PartitionId| {
            let is_behind = |Epoch { state, .. }: &Epoch, head: &LogHead| {
                head.high() < state.whole_at || state.is_replaced()
            };
            let is_partial =
                |id| table.epoch(id).state.role.follows() && !table.replication(id).is_consistent();
            // Such a copy may still have writes that its source is about to have it discard.
            let is_rejoining = |id| {
                table.epoch(id).state.follows_with_own_branch()
                    && table.replication(id).has_source()
            };
            self.until_now
                && !self.ends.contains_key(partition)
                && (table.within_epoch(*partition, is_behind).1
                    || is_partial(*partition)
                    || is_rejoining(*partition))
        };
        match selected.iter().copied().find(would_end_short) {
            Some(partition) => Err(SubscribeError::Incomplete(partition)),
            None => Ok(selected),
        }
    }

    /// Whether the stream of `partition` waits for it to be created, or created again.
    fn outlives_partition(&self, partition: PartitionId) -> bool {
        self.partitions.is_none() && !self.until_now && !self.ends.contains_key(&partition)
    }

    pub(super) fn ends_now(&self, partition: PartitionId) -> bool {
        self.until_now && !self.ends.contains_key(&partition)
    }

    pub(super) fn visibility(&self) -> Visibility {
        match self.visibility {
            Visibility::Durable if self.until_now => Visibility::DurableOnDemand,
            other => other,
        }
    }

    /// Returns where the stream of `partition` starts, and its options.
    pub(super) fn start_of(
        &self,
        table: &PartitionTable,
        partition: PartitionId,
    ) -> (Position, StreamOptions) {
        let (epoch, (now, high)) =
            table.within_epoch(partition, |epoch, head| match epoch.status {
                EpochStatus::Absent => Default::default(),
                _ => (epoch.visible(head, self.visibility), head.high()),
            });
        let uuid = epoch.state.failover.newest_uuid_by(now);
        let start = match self.saved.get(partition) {
            Some(saved) => saved.clone(),
            None if self.from_now && uuid != 0 => Position::consistent(partition, uuid, now),
            None => Position::start(partition),
        };
        let end = self.ends.get(&partition).copied();
        let ends_now = self.ends_now(partition);
        if ends_now && now < high {
            table.replication(partition).request_sync();
        }
        let options = StreamOptions {
            end: end.unwrap_or(if ends_now { high } else { Seqno::MAX }),
            outlives_partition: self.outlives_partition(partition),
            origin: None,
            scan: ScanOptions {
                sync_store: ends_now,
                versions: self.versions,
                ..ScanOptions::default()
            },
        };
        (start, options)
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
    /// The position in this partition was reached under a narrower filter, so the subscriber
    /// lacks changes below it.
    #[error("the position in partition {0} is from a narrower filter; use that, or start over")]
    WiderFilter(PartitionId),
    /// The request ends [now](Request::until_now), but this copy is not whole, or has been
    /// replaced.
    #[error(
        "partition {0} is not whole yet, or has been replaced; wait for it, or read the active copy. \
         If it stays so, its node's health says why"
    )]
    Incomplete(PartitionId),
    /// The filter names this many collections.
    #[error("a filter has 1 to {MAX_COLLECTIONS} collections, not {0}")]
    Collections(usize),
    /// The key prefix is longer than any key.
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    /// The request is for [every version](Request::every_version), and the store keeps only the
    /// newest.
    #[error(
        "the store keeps only each key's newest version; every version needs a feed with \
         `keep_history`, or a node with --keep-history"
    )]
    NoHistory,
    /// The request is for [old values](Request::old_values), and the store keeps none.
    #[error(
        "the store keeps no old values; they need a feed with `keep_history` and `keep_old_values`, \
         or a node with --keep-history and --keep-old-values"
    )]
    NoOldValues,
    /// The request has [`latest_only`](Request::latest_only), and asks for every version or for old
    /// values too.
    #[error("`latest_only` cannot be combined with `every_version` or `old_values`")]
    LatestOnly,
    /// The engine has this many subscriptions already, which is its limit.
    #[error("the engine has {0} subscriptions; drop one, or raise `max_subscriptions`")]
    TooMany(usize),
    /// The [name](crate::Engine::subscribe_as) cannot be used.
    #[error(transparent)]
    Name(#[from] SubscriberError),
}
