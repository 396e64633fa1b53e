//! What the conformance suite needs from inside the layer: the store without an engine, and batches
//! of its own making.

use super::attach::open_store;
use super::rows::RowKind;
use super::{AttachError, Map, MapStore, Options, WriteBatch};
use crate::sync::Arc;

impl Options {
    /// Makes the history's rows and flushes so small that a few changes flush and merge. The pieces
    /// stay large, since each is a batch, and a map may take milliseconds for one.
    pub(crate) fn with_small_rows(self) -> Self {
        let piece_bytes = self.history.sizes.piece_bytes;
        let mut options = self.divide_sizes(4096).inline_value_bytes(4);
        options.history.sizes.piece_bytes = piece_bytes;
        options
    }
}

impl MapStore {
    pub(crate) fn open_alone(map: impl Map, options: &Options) -> Result<Self, AttachError> {
        open_store(Arc::new(map), options, None)
    }

    /// The collection of a row. Partitions may know one table by different ids.
    pub(crate) fn collection_of_row(&self, table: &str, key: &[u8]) -> Option<u32> {
        let history = &self.committer.history;
        let (catalog, partition) = (history.catalog.load(), history.partitioner().of(key));
        let named = catalog.named(table);
        let (id, _) = named.max_by_key(|(_, table)| table.holders.contains(partition))?;
        Some(id)
    }
}

impl WriteBatch {
    /// Makes a batch that creates a table and renames others, with no writes.
    pub(crate) fn of_tables(created: &[&str], renames: &[(&str, &str)]) -> Self {
        let mut batch = Self::default();
        created.iter().for_each(|table| batch.create_table(table));
        renames
            .iter()
            .for_each(|(old, new)| batch.rename_table(old, new));
        batch
    }

    /// Makes a batch that puts one row of the history, with `body` and a checksum as its value.
    pub(crate) fn of_history(body: Vec<u8>) -> Self {
        let mut batch = Self::default();
        batch.put(RowKind::EngineRecord.at(0, 0), body);
        batch
    }
}
