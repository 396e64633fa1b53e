//! The feed's own tables. `docs/redb.md` gives their byte layout.
//!
//! A commit adds one row to the *journal*. Now and then a *fold* empties the journal into each
//! partition's *blocks*, which hold changes in seqno order. The *index* tells it which older
//! versions those replace, and it notes them in the blocks' *marks*.
//!
//! Nothing here is cached between redb transactions, so an abort or a crash needs no repair.

pub(super) mod blocks;
mod fold;
pub(super) mod head;
mod index;
pub(super) mod journal;
pub(super) mod ledger;
mod marks;
mod members;
pub(super) mod newest;
mod recorder;
pub(super) mod states;
mod tip;

pub(super) use fold::{Folded, Retention};
pub(super) use members::Members;
pub(super) use recorder::Recorder;
pub(super) use tip::Tip;

use redb::{TableDefinition, TableHandle};

use super::error::{Damage, FileError};
use crate::change::PartitionId;

pub(super) type Bytes = &'static [u8];

/// A partition, and the last seqno in one of its blocks.
pub(super) type BlockKey = (PartitionId, u64);

pub(super) const META: TableDefinition<&str, Bytes> = TableDefinition::new("seqfeed.meta");
const STATES: TableDefinition<PartitionId, Bytes> = TableDefinition::new("seqfeed.states");
pub(super) const HEADS: TableDefinition<PartitionId, Bytes> = TableDefinition::new("seqfeed.heads");
pub(super) const JOURNAL: TableDefinition<u64, Bytes> = TableDefinition::new("seqfeed.journal");
pub(super) const BLOCKS: TableDefinition<BlockKey, Bytes> = TableDefinition::new("seqfeed.blocks");
pub(super) const MARKS: TableDefinition<BlockKey, Bytes> = TableDefinition::new("seqfeed.marks");
const INDEX: TableDefinition<Bytes, Bytes> = TableDefinition::new("seqfeed.index");
pub(super) const TIPS: TableDefinition<PartitionId, Bytes> = TableDefinition::new("seqfeed.tips");
const LEDGER: TableDefinition<(PartitionId, u64), Bytes> = TableDefinition::new("seqfeed.ledger");
const MEMBERS: TableDefinition<members::MemberKey, Bytes> = TableDefinition::new("seqfeed.members");

/// Leaves every table but [`META`] there and empty.
pub(super) fn reset(txn: &redb::WriteTransaction) -> Result<(), FileError> {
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

fn empty<K: redb::Key>(
    txn: &redb::WriteTransaction,
    table: TableDefinition<K, Bytes>,
) -> Result<(), FileError> {
    txn.delete_table(table)?;
    txn.open_table(table)?;
    Ok(())
}

/// Checks that the file, whose tables are `names`, has all of ours but [`META`].
pub(super) fn check_tables(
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
pub(super) fn open_existing<'t, K: redb::Key>(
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
