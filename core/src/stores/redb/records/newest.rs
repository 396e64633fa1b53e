//! Finding the newest entry of one key.

use std::ops::ControlFlow;

use redb::ReadableTable;

use super::schema::{BLOCKS, JOURNAL, MARKS};
use super::{blocks, index, journal};
use crate::change::{Metadata, PartitionId, Seqno};
use crate::stores::adapter::entry::Entries;
use crate::stores::redb::error::{Damage, FileError};

/// The seqno and metadata of a key's last change, unless that removed it.
pub(crate) fn live(
    txn: &redb::ReadTransaction,
    partition: PartitionId,
    collection: u32,
    key: &[u8],
) -> Result<Option<(Seqno, Metadata)>, FileError> {
    let name = [&collection.to_be_bytes(), key].concat();
    for row in txn.open_table(JOURNAL)?.iter()?.rev() {
        let (_, row) = row?;
        let mut last = None;
        for entry in Entries::new(journal::part_of(row.value(), partition)?) {
            last = Some(entry?).filter(|entry| entry.name == name).or(last);
        }
        if let Some(entry) = last {
            return Ok(entry.unless_removed());
        }
    }
    let Some(slot) = index::find(txn, partition, &name)? else {
        return Ok(None);
    };
    let (tables, mut found) = ((&txn.open_table(BLOCKS)?, &txn.open_table(MARKS)?), None);
    let before = Seqno(slot.seqno.0.saturating_sub(1));
    let _ = blocks::walk(tables, partition, before, |entry| {
        found = (entry.name == name).then(|| entry.unless_removed());
        Ok(ControlFlow::Break(()))
    })?;
    found.ok_or(Damage::Index(partition).into())
}
