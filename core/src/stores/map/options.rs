//! What to feed, and how much history to keep.

use std::time::Duration;

use crate::engine::Config;
use crate::partition::PartitionRule;
use crate::store_api::KeptHistory;

/// How to [attach](super::Feed::attach) a feed to a map.
pub type Options = FeedOptions<()>;

/// The options of any feed. `A` holds what only one adapter has. No method blocks.
///
/// # Examples
///
/// ```
/// use seqfeed::stores::map::{Feed, Options, PartitionRule};
/// use seqfeed::Config;
///
/// # mod my {
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stores/map/doc_example.rs"));
/// # }
/// # use my::MyMap;
/// let options = Options::new(Config::new().partitions(64))
///     .table("users")
///     .table("orders")
///     .partition_by(PartitionRule::Delimiter(b':'));
/// let feed = Feed::attach(MyMap::default(), options)?;
///
/// // Keys that are alike up to the colon share a partition, and so stay in order.
/// let engine = feed.engine();
/// assert_eq!(engine.partition_of(b"ada:name"), engine.partition_of(b"ada:order:1"));
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct FeedOptions<A> {
    pub(crate) config: Config,
    pub(crate) tables: Vec<String>,
    pub(super) verify: bool,
    pub(super) may_drop_history: bool,
    pub(super) history: HistoryOptions,
    #[cfg_attr(not(feature = "redb"), allow(dead_code))]
    pub(crate) adapter: A,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct HistoryOptions {
    pub(super) partition_rule: PartitionRule,
    pub(super) keep_tombstones: u64,
    pub(super) inline_value_bytes: usize,
    pub(super) retention: Option<Retention>,
    pub(super) keeps_old_values: bool,
    pub(super) group_window: Duration,
    /// How long the compactor's pieces wait for a busy host's next commit, before they get their own.
    pub(super) commit_wait: Duration,
    pub(super) sizes: HistorySizes,
}

impl HistoryOptions {
    pub(super) fn kept(&self) -> KeptHistory {
        match (self.retention, self.keeps_old_values) {
            (None, _) => KeptHistory::Newest,
            (Some(_), false) => KeptHistory::Versions,
            (Some(_), true) => KeptHistory::OldValues,
        }
    }
}

/// How long every version of every key is kept. See [`FeedOptions::keep_history`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retention {
    /// At least this many bytes of the latest changes.
    Bytes(u64),
    /// At least the changes of this much time, by the system's clock.
    Time(Duration),
}

/// The sizes at which the history is cut up. Tests make them small, to reach every case quickly.
#[derive(Clone, Copy, Debug)]
pub(super) struct HistorySizes {
    /// A transaction's journal row is cut once it has this much.
    pub(super) journal_row_bytes: usize,
    /// The backlog at which a flush starts is between these, and grows with the index.
    pub(super) min_flush_bytes: u64,
    pub(super) max_flush_bytes: u64,
    pub(super) segment_bytes: usize,
    pub(super) index_block_bytes: usize,
    /// Compaction hands over its writes in pieces of about this size.
    pub(super) piece_bytes: usize,
}

/// redb rounds a row's page up to a power of two. This leaves room for the page's header and the key.
const PAGE_OVERHEAD_BYTES: usize = 128;

impl<A: Default> FeedOptions<A> {
    /// No tables yet. The partition count in `config` must be the same at every attach.
    pub fn new(config: Config) -> Self {
        let sizes = HistorySizes {
            journal_row_bytes: 240 << 10,
            min_flush_bytes: 1 << 20,
            max_flush_bytes: 8 << 20,
            segment_bytes: (32 << 10) - PAGE_OVERHEAD_BYTES,
            index_block_bytes: (16 << 10) - PAGE_OVERHEAD_BYTES,
            piece_bytes: 128 << 10,
        };
        let history = HistoryOptions {
            partition_rule: PartitionRule::WholeKey,
            keep_tombstones: 1_000_000,
            inline_value_bytes: 16,
            retention: None,
            keeps_old_values: false,
            group_window: Duration::from_millis(1),
            commit_wait: Duration::from_millis(1),
            sizes,
        };
        Self {
            config,
            tables: Vec::new(),
            verify: false,
            may_drop_history: false,
            history,
            adapter: A::default(),
        }
    }
}

impl<A> FeedOptions<A> {
    /// Whether the attach waits for the comparison of the tables with the history, which otherwise
    /// runs in the background. It finds whatever was written around the feed. Off by default.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// Which part of a key decides its partition: all of it by default. Keys that share that part,
    /// in any table, are in one partition. So a transaction on them reaches a subscriber whole, and
    /// in order with the others.
    ///
    /// The rule must be the same at every attach, and on every replica.
    pub fn partition_by(mut self, rule: PartitionRule) -> Self {
        self.history.partition_rule = rule;
        self
    }

    /// How many tombstones to keep at least, shared evenly by the partitions: a million by default.
    ///
    /// A partition purges its oldest durable tombstones when they outnumber both its share and its
    /// live keys. A reader that still needed one is told to roll back to zero.
    pub fn keep_tombstones(mut self, count: u64) -> Self {
        self.history.keep_tombstones = count;
        self
    }

    /// The longest value that the history keeps a copy of: 16 bytes by default. A backfill reads
    /// those in sequence, and looks each longer one up in its table, which is many times slower. A
    /// copy makes commits slower and the files larger.
    pub fn inline_value_bytes(mut self, bytes: usize) -> Self {
        self.history.inline_value_bytes = bytes;
        self
    }

    /// Keeps every version of every key, with its value and its transaction's boundaries, for as
    /// long as `retention` says. [`every_version`](crate::Request::every_version) needs this. By
    /// default only each key's newest version is kept. Each later attach needs this option too, or
    /// [`drop_history`](Self::drop_history).
    ///
    /// # Examples
    ///
    /// ```
    /// use seqfeed::stores::map::{Feed, Options, Retention};
    /// use seqfeed::{Config, OldValue, Request};
    ///
    /// # mod my {
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stores/map/doc_example.rs"));
    /// # }
    /// # use my::MyMap;
    /// let options = Options::new(Config::new())
    ///     .table("prices")
    ///     .keep_history(Retention::Bytes(1 << 30))
    ///     .keep_old_values(true);
    /// let feed = Feed::attach(MyMap::default(), options)?;
    /// for price in [b"2", b"3"] {
    ///     let txn = feed.begin_write()?;
    ///     txn.open_table("prices")?.insert(b"tea", price)?;
    ///     txn.commit()?;
    /// }
    ///
    /// let mut expected = vec![(OldValue::Absent, b"2"), (OldValue::Value(b"2"), b"3")];
    /// let request = Request::from_start().old_values().until_now();
    /// for batch in feed.engine().subscribe(request)?.batches() {
    ///     for version in batch?.versions() {
    ///         let (old, new) = expected.remove(0);
    ///         assert_eq!((version.old_value(), version.change().value()), (old, &new[..]));
    ///     }
    /// }
    /// assert!(expected.is_empty());
    /// # Ok::<(), seqfeed::BoxError>(())
    /// ```
    pub fn keep_history(mut self, retention: Retention) -> Self {
        self.history.retention = Some(retention);
        self
    }

    /// Whether the history that is [kept](Self::keep_history) also has the value that each change
    /// replaced, which [`old_values`](crate::Request::old_values) needs. Off by default.
    pub fn keep_old_values(mut self, keep: bool) -> Self {
        self.history.keeps_old_values = keep;
        self
    }

    /// Whether this attach may leave out [`keep_history`](Self::keep_history), which deletes the
    /// retained versions, or [`keep_old_values`](Self::keep_old_values), though the last attach had
    /// it. By default such an attach is refused. Once is enough.
    pub fn drop_history(mut self, may_drop: bool) -> Self {
        self.may_drop_history = may_drop;
        self
    }

    /// Divides the sizes of the history's rows and flushes by `divisor`. Compaction then never
    /// waits for the clock.
    #[cfg(any(feature = "internals", feature = "testing"))]
    #[doc(hidden)]
    pub fn divide_sizes(mut self, divisor: usize) -> Self {
        self.history.commit_wait = Duration::ZERO;
        let sizes = &mut self.history.sizes;
        for bytes in [
            &mut sizes.journal_row_bytes,
            &mut sizes.segment_bytes,
            &mut sizes.index_block_bytes,
            &mut sizes.piece_bytes,
        ] {
            *bytes = bytes.div_ceil(divisor);
        }
        for bytes in [&mut sizes.min_flush_bytes, &mut sizes.max_flush_bytes] {
            *bytes = bytes.div_ceil(divisor as u64);
        }
        self
    }
}

impl Options {
    /// Feeds the table `name`, which is created if need be. Its present rows are adopted as changes.
    ///
    /// The first table ever attached is collection 0. Any other gets its id from its name, or on a
    /// replica from its source. A table stays fed until it is [dropped](super::Feed::drop_table),
    /// even if an attach leaves it out.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.tables.push(name.into());
        self
    }

    /// The longest that a synced commit waits for other writers, so as to share a sync with them:
    /// 1 ms by default. It waits only while some thread holds a transaction or waits for one.
    pub fn group_window(mut self, window: Duration) -> Self {
        self.history.group_window = window;
        self
    }
}
