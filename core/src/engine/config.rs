//! The engine's settings. The setters accept any value, and the open checks the ranges.

use std::time::Duration;

use crate::change::MAX_PARTITIONS;
use crate::cluster::Role;
use crate::log::{MAX_BUDGET_BYTES, MIN_BUDGET_BYTES_PER_PARTITION};

const MAX_BACKFILL_THREADS: usize = 256;
const MAX_LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// How to open an [`Engine`](super::Engine).
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// use seqfeed::stores::memory::MemoryStore;
/// use seqfeed::{Config, Engine};
///
/// let config = Config::new().partitions(16).memory_budget_bytes(8 << 20);
/// assert_eq!(Engine::open(MemoryStore::new(), config)?.partition_count(), 16);
///
/// // The ranges are checked by the open.
/// assert!(Engine::open(MemoryStore::new(), Config::new().partitions(0)).is_err());
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) partitions: u16,
    pub(super) create_partitions: bool,
    pub(super) add_partitions: bool,
    pub(super) role: Role,
    pub(super) memory_budget_bytes: usize,
    pub(super) backfill_threads: usize,
    pub(super) view_timeout: Duration,
    pub(super) look_interval: Duration,
    pub(super) max_subscriptions: usize,
    pub(super) max_held_bytes: u64,
    pub(super) syncs_before_acknowledging: bool,
    pub(super) seed: Option<u64>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            partitions: 1,
            create_partitions: true,
            add_partitions: false,
            role: Role::Active,
            memory_budget_bytes: 64 << 20,
            backfill_threads: 2,
            view_timeout: Duration::from_secs(60),
            look_interval: Duration::from_micros(20),
            max_subscriptions: 4096,
            max_held_bytes: 1 << 30,
            syncs_before_acknowledging: false,
            seed: None,
        }
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many partitions there can be, from 1 (the default) to 1,024.
    pub fn partitions(self, partitions: u16) -> Self {
        Self { partitions, ..self }
    }

    /// Whether to create, at open, each partition that the store has no state for. On by default.
    pub fn create_partitions(mut self, create_partitions: bool) -> Self {
        self.create_partitions = create_partitions;
        self
    }

    /// Whether the open may create partitions above those of a store that has data. Off by default,
    /// since [`partition_of`](crate::partition_of) then puts keys in other partitions than before.
    pub fn add_partitions(mut self, add_partitions: bool) -> Self {
        self.add_partitions = add_partitions;
        self
    }

    /// The role in which partitions are created. Active by default. Existing ones keep theirs.
    pub fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// The most memory that the log may take: 64 MiB by default, at least 2 KiB a partition, and
    /// at most 256 GiB. It is allocated as it is first used.
    pub fn memory_budget_bytes(mut self, memory_budget_bytes: usize) -> Self {
        self.memory_budget_bytes = memory_budget_bytes;
        self
    }

    /// How many threads read from the store, from 1 to 256. Two by default.
    pub fn backfill_threads(mut self, backfill_threads: usize) -> Self {
        self.backfill_threads = backfill_threads;
        self
    }

    /// How long a backfill may hold one view of the store, after which it goes on with a new one.
    /// A minute by default, and at least a millisecond. A view that nobody has read for half a
    /// second is closed sooner, unless this is [`Duration::MAX`].
    pub fn view_timeout(mut self, view_timeout: Duration) -> Self {
        self.view_timeout = view_timeout;
        self
    }

    /// How often a blocking reader looks for more while changes keep coming: 20 µs by default, and
    /// at most a millisecond. It spins in between. Zero costs throughput and saves that latency.
    pub fn look_interval(mut self, look_interval: Duration) -> Self {
        self.look_interval = look_interval;
        self
    }

    /// How many subscriptions and DCP producers there can be at once. 4,096 by default.
    pub fn max_subscriptions(mut self, max_subscriptions: usize) -> Self {
        self.max_subscriptions = max_subscriptions;
        self
    }

    /// How many bytes of tombstones a [named subscriber](crate::Engine::subscribe_as) may keep from
    /// being purged, and how many bytes of versions all of them may keep past retention. 1 GiB by
    /// default. Past that, the subscriber is told that it has lost its place.
    pub fn max_held_bytes(mut self, max_held_bytes: u64) -> Self {
        self.max_held_bytes = max_held_bytes;
        self
    }

    /// Promises that the host syncs every commit promptly, and acknowledges no write before that,
    /// not even a synchronous one that has its majority. A [`SyncWrite`](crate::SyncWrite) then
    /// succeeds only once the engine has synced its commit. Off by default.
    ///
    /// DCP peers are then sent only what is durable, so a crash never leaves this copy behind its
    /// replicas. And a prepare that is open after a crash is known not to have been acknowledged.
    pub fn syncs_before_acknowledging(mut self, syncs_before_acknowledging: bool) -> Self {
        self.syncs_before_acknowledging = syncs_before_acknowledging;
        self
    }

    /// Draws branch uuids from `seed`, so that a simulation can be replayed. By default the seed
    /// comes from the operating system. Never use one seed twice on real data: two histories
    /// could then get the same uuid.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if !(1..=MAX_PARTITIONS).contains(&self.partitions) {
            return Err(ConfigError::Partitions(self.partitions));
        }
        let given = self.memory_budget_bytes;
        let least = usize::from(self.partitions) * MIN_BUDGET_BYTES_PER_PARTITION;
        if given < least || given as u64 > MAX_BUDGET_BYTES {
            return Err(ConfigError::MemoryBudget { given, least });
        }
        if !(1..=MAX_BACKFILL_THREADS).contains(&self.backfill_threads) {
            return Err(ConfigError::BackfillThreads(self.backfill_threads));
        }
        if self.view_timeout < Duration::from_millis(1) {
            return Err(ConfigError::ViewTimeout(self.view_timeout));
        }
        if self.look_interval > MAX_LOOK_INTERVAL {
            return Err(ConfigError::LookInterval(self.look_interval));
        }
        Ok(())
    }
}

/// A setting is out of range. Each variant holds the value given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// See [`Config::partitions`].
    #[error("an engine has 1 to {MAX_PARTITIONS} partitions, not {0}")]
    Partitions(u16),
    /// See [`Config::memory_budget_bytes`].
    #[error(
        "these partitions need a memory budget of {least} to {MAX_BUDGET_BYTES} bytes, not {given}"
    )]
    MemoryBudget {
        /// The budget given.
        given: usize,
        /// The least that would do.
        least: usize,
    },
    /// See [`Config::backfill_threads`].
    #[error("an engine has 1 to {MAX_BACKFILL_THREADS} backfill threads, not {0}")]
    BackfillThreads(usize),
    /// See [`Config::view_timeout`].
    #[error("the view timeout must be at least 1ms, not {0:?}")]
    ViewTimeout(Duration),
    /// See [`Config::look_interval`].
    #[error("the look interval must be at most {MAX_LOOK_INTERVAL:?}, not {0:?}")]
    LookInterval(Duration),
}
