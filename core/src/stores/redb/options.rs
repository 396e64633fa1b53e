//! What to feed, and how.

use redb::{TableDefinition, TableHandle};

use crate::engine::Config;
use crate::stores::adapter::roster::DEFAULT_KEPT_TOMBSTONES;

/// How to [attach](super::RedbFeed::attach) a feed to a database. No method blocks.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) config: Config,
    pub(super) tables: Vec<String>,
    pub(super) verify: bool,
    pub(super) keep_tombstones: u64,
}

impl Options {
    /// No tables yet. The partition count in `config` must be the same at every attach.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            tables: Vec::new(),
            verify: false,
            keep_tombstones: DEFAULT_KEPT_TOMBSTONES,
        }
    }

    /// Feeds `table`, which is created if need be. Its present rows are adopted as new changes.
    ///
    /// The first table ever attached is collection 0. Later ones are announced as 8, 9 and so on,
    /// or on a replica take the ids that its source announces. The file remembers them: a table
    /// stays fed until it is [dropped](super::RedbFeed::drop_table), even if an attach leaves it out.
    pub fn table(mut self, table: TableDefinition<'_, &'static [u8], &'static [u8]>) -> Self {
        self.tables.push(table.name().to_owned());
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
}
