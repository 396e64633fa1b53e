//! Reads a document, for `host` and for `commit`.
//!
//! A read takes effect when it begins, which takes a snapshot and touches no page. So it may
//! begin under a lock, and be finished where it can wait for the disk.

use anyhow::Result;
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable, TableDefinition, TableError};
use seqfeed::net::{Document, Key, Refusal};
use seqfeed::stores::redb::RedbFeed;
use seqfeed::{Partition, Role};

/// An outer error is the store's, and fails the node. An inner error refuses one request.
pub type RequestResult<T> = Result<Result<T, Refusal>>;

/// Returns a snapshot in which `key` may be read.
pub fn begin(feed: &RedbFeed, key: &Key) -> RequestResult<ReadTransaction> {
    let partition = partition_for(feed, key)?;
    let is_active = || partition.info().role == Some(Role::Active);
    // The role is checked on both sides of `begin_read`, since it may change meanwhile.
    let was_active = is_active();
    let has_inherited_prepare = partition.has_inherited_prepare(key.collection, &key.bytes);
    let txn = feed.database().begin_read()?;
    Ok(if !(was_active && is_active()) {
        Err(Refusal::NotActive)
    } else if has_inherited_prepare {
        Err(Refusal::Recommitting)
    } else {
        Ok(txn)
    })
}

/// Looks `key` up in the snapshot that [`begin`] has returned, or passes on its failure.
pub fn finish(
    feed: &RedbFeed,
    key: &Key,
    begun: RequestResult<ReadTransaction>,
) -> RequestResult<Document> {
    let txn = match begun? {
        Ok(txn) => txn,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let Some(table) = open_table(feed, &txn, key.collection)? else {
        return Ok(Err(Refusal::UnknownCollection));
    };
    let Some(value) = table.get(key.bytes.as_slice())? else {
        return Ok(Err(Refusal::NotFound));
    };
    let found = feed.metadata(&txn, key.collection, &key.bytes)?;
    let (_, metadata) = found.unwrap_or_default();
    Ok(Ok(Document::new(value.value().to_vec(), metadata)))
}

/// Returns `None` for a dropped collection too. Its table stays while a replica partition has yet to
/// hear of the drop, and a new collection may have taken its name.
pub fn live_table_name(feed: &RedbFeed, collection: u32) -> Option<String> {
    let name = feed.table_name(collection)?;
    (feed.collection(&name) == Some(collection)).then_some(name)
}

type Rows = ReadOnlyTable<&'static [u8], &'static [u8]>;

/// Returns `None` if the collection is unknown or dropped, or has come since `txn` began.
pub fn open_table(feed: &RedbFeed, txn: &ReadTransaction, collection: u32) -> Result<Option<Rows>> {
    let name = live_table_name(feed, collection);
    match name.map(|name| txn.open_table(TableDefinition::new(&name))) {
        Some(Err(TableError::TableDoesNotExist(_))) => Ok(None),
        table => Ok(table.transpose()?),
    }
}

pub fn partition_for(feed: &RedbFeed, key: &Key) -> Result<Partition> {
    let engine = feed.engine();
    Ok(engine.partition(engine.partition_of(&key.bytes))?)
}
