//! What to feed, and how.

use std::time::Duration;

use crate::engine::Config;
use crate::stores::adapter::roster::DEFAULT_KEPT_TOMBSTONES;

/// How to [attach](super::FjallFeed::attach) a feed to a database. No method blocks.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) config: Config,
    pub(super) tables: Vec<String>,
    pub(super) verify: bool,
    pub(super) keep_tombstones: u64,
    pub(super) group_window: Duration,
}

impl Options {
    /// No tables yet. The partition count in `config` must be the same at every attach.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            tables: Vec::new(),
            verify: false,
            keep_tombstones: DEFAULT_KEPT_TOMBSTONES,
            group_window: Duration::from_millis(1),
        }
    }

    /// Feeds the keyspace `name`, and adopts its present rows as new changes. If there is none, it
    /// is created with fjall's default options.
    ///
    /// The first table ever attached is collection 0. Later ones are announced as 8, 9 and so on,
    /// or on a replica take the ids that its source announces. A table stays fed until it is
    /// [dropped](super::FjallFeed::drop_table), even if an attach leaves it out.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.tables.push(name.into());
        self
    }

    /// Whether to compare every fed row with the feed's records at attach. Off by default.
    ///
    /// If something has written around the feed, the tables are adopted afresh, and every reader
    /// is told to roll back to zero. If a partition is not active, the attach fails instead.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// How many tombstones to keep at least, shared evenly by the partitions: a million by default.
    ///
    /// A partition purges its oldest durable tombstones when they outnumber both its share and its
    /// live keys. A reader that still needed one is told to roll back to zero.
    pub fn keep_tombstones(self, keep_tombstones: u64) -> Self {
        Self {
            keep_tombstones,
            ..self
        }
    }

    /// The longest that a synced commit waits for other writers, so as to share a sync with them:
    /// 1 ms by default. It waits only while some thread holds a transaction or waits for one.
    pub fn group_window(self, group_window: Duration) -> Self {
        Self {
            group_window,
            ..self
        }
    }
}
