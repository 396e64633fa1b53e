//! Finding out whether something has written around the feed.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use redb::{ReadableTable, ReadableTableMetadata};

use super::catalog::Catalog;
use super::error::{Damage, FileError};
use super::records::{BLOCKS, MARKS, blocks};
use crate::change::Seqno;

/// Whether the fed tables hold just what a backfill would give. The journal must be empty.
///
/// They do if every recorded value is in its table, and no table has more rows than that.
pub(super) fn tables_agree(
    txn: &redb::WriteTransaction,
    catalog: &Catalog,
) -> Result<bool, FileError> {
    let mut tables = BTreeMap::new();
    for fed in &catalog.tables {
        tables.insert(fed.collection, (txn.open_table(fed.definition())?, 0));
    }
    let records = (&txn.open_table(BLOCKS)?, &txn.open_table(MARKS)?);
    for partition in 0..catalog.partitions {
        let walked = blocks::walk(records, partition, Seqno::ZERO, |entry| {
            if entry.op.is_tombstone() {
                return Ok(ControlFlow::Continue(()));
            }
            let table = tables.get_mut(&entry.collection);
            let (table, recorded_rows) = table.ok_or(Damage::Entry)?;
            *recorded_rows += 1;
            Ok(match table.get(entry.key())? {
                Some(row) if entry.value.matches(row.value()) => ControlFlow::Continue(()),
                _ => ControlFlow::Break(()),
            })
        })?;
        if walked.is_break() {
            return Ok(false);
        }
    }
    for (table, recorded_rows) in tables.values() {
        if table.len()? != *recorded_rows {
            return Ok(false);
        }
    }
    Ok(true)
}
