//! The names and types of the feed's tables, and that a file has them all.

use redb::{TableDefinition, TableHandle};

use crate::change::PartitionId;
use crate::stores::redb::error::{Damage, FileError};

pub(crate) type Bytes = &'static [u8];

/// A partition, and the last seqno in one of its blocks.
pub(super) type BlockKey = (PartitionId, u64);

/// A collection, how a partition stands to it, and that partition. The row's value is empty.
pub(super) type MemberKey = (u32, u8, PartitionId);

pub(crate) const META: TableDefinition<&str, Bytes> = TableDefinition::new("seqfeed.meta");
pub(super) const STATES: TableDefinition<PartitionId, Bytes> =
    TableDefinition::new("seqfeed.states");
pub(crate) const HEADS: TableDefinition<PartitionId, Bytes> = TableDefinition::new("seqfeed.heads");
pub(crate) const JOURNAL: TableDefinition<u64, Bytes> = TableDefinition::new("seqfeed.journal");
pub(crate) const BLOCKS: TableDefinition<BlockKey, Bytes> = TableDefinition::new("seqfeed.blocks");
pub(crate) const MARKS: TableDefinition<BlockKey, Bytes> = TableDefinition::new("seqfeed.marks");
pub(super) const INDEX: TableDefinition<Bytes, Bytes> = TableDefinition::new("seqfeed.index");
pub(crate) const TIPS: TableDefinition<PartitionId, Bytes> = TableDefinition::new("seqfeed.tips");
pub(super) const LEDGER: TableDefinition<(PartitionId, u64), Bytes> =
    TableDefinition::new("seqfeed.ledger");
pub(super) const MEMBERS: TableDefinition<MemberKey, Bytes> =
    TableDefinition::new("seqfeed.members");

/// Leaves every table but [`META`] there and empty.
pub(crate) fn reset(txn: &redb::WriteTransaction) -> Result<(), FileError> {
    empty(txn, STATES)?;
    empty(txn, HEADS)?;
    empty(txn, JOURNAL)?;
    empty(txn, BLOCKS)?;
    empty(txn, MARKS)?;
    empty(txn, TIPS)?;
    empty(txn, LEDGER)?;
    empty(txn, MEMBERS)?;
    empty(txn, INDEX)
}

pub(super) fn empty<K: redb::Key>(
    txn: &redb::WriteTransaction,
    table: TableDefinition<K, Bytes>,
) -> Result<(), FileError> {
    txn.delete_table(table)?;
    txn.open_table(table)?;
    Ok(())
}

/// Checks that the file, whose tables are `names`, has all of ours but [`META`].
pub(crate) fn check_tables(
    txn: &redb::WriteTransaction,
    names: &[String],
) -> Result<(), FileError> {
    open_existing(txn, names, STATES)?;
    open_existing(txn, names, HEADS)?;
    open_existing(txn, names, JOURNAL)?;
    open_existing(txn, names, BLOCKS)?;
    open_existing(txn, names, MARKS)?;
    open_existing(txn, names, INDEX)?;
    open_existing(txn, names, TIPS)?;
    open_existing(txn, names, LEDGER)?;
    open_existing(txn, names, MEMBERS)?;
    Ok(())
}

/// A write transaction would create a lost table, and its changes would be silently missed.
pub(crate) fn open_existing<'t, K: redb::Key>(
    txn: &'t redb::WriteTransaction,
    names: &[String],
    table: TableDefinition<K, Bytes>,
) -> Result<redb::Table<'t, K, Bytes>, FileError> {
    let damage = || Damage::Table(table.name().to_owned()).into();
    if !names.iter().any(|name| name == table.name()) {
        return Err(damage());
    }
    txn.open_table(table).map_err(|error| match error {
        redb::TableError::Storage(error) => error.into(),
        _ => damage(),
    })
}
