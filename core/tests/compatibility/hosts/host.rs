//! The operations that the workload and the checks need from a host.

use seqfeed::{Config, Edit, Metadata, PartitionId, Seqno};

use crate::feeds::{Feed, Rows};

pub const PARTITIONS: u16 = 8;

/// A table's name and its collection.
pub type Table = (&'static str, u32);

pub const USERS: Table = ("users", 0);
pub const ORDERS: Table = ("orders", 8);
pub const NOTES: Table = ("notes", 9);

/// The budget is so small that a large value ends a batch from the store.
pub fn config() -> Config {
    Config::new()
        .partitions(PARTITIONS)
        .memory_budget_bytes(64 << 10)
}

pub fn only(table: Table) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.collection = table.1;
    metadata
}

pub trait Host: Feed + Sized {
    /// Whether its store lists its collections, so that the engine announces them at a promotion.
    const LISTS_COLLECTIONS: bool = true;

    fn create(config: Config) -> Self;

    fn reopen(self, config: Config) -> Self;

    /// Commits each edit to the table that its metadata names.
    fn write(&self, edits: &[Edit<'_>]);

    /// Creates the table with the id that format 1 gave it.
    fn create_table(&self, table: Table);

    fn drop_table(&self, table: Table);

    /// Deletes a partition, or only records that it is being deleted.
    fn begin_to_delete(&self, partition: PartitionId) {
        self.engine().delete_partition(partition).unwrap();
    }

    /// Returns a table's rows, without reading through the engine.
    fn rows(&self, table: Table) -> Rows;
}

/// The name of the table that `edit` is for.
pub fn table_of(edit: Edit<'_>) -> &'static str {
    let collection = edit.at(Seqno::ZERO).metadata().collection;
    let mut tables = [USERS, ORDERS, NOTES].into_iter();
    tables.find(|table| table.1 == collection).unwrap().0
}
