//! Finding out whether something has written around the feed.

use std::collections::{BTreeMap, btree_map};
use std::ops::ControlFlow;

use redb::{ReadableTable, ReadableTableMetadata};

use super::catalog::definition;
use super::error::{Damage, FileError};
use super::records::{BLOCKS, MARKS, blocks};
use crate::change::Seqno;
use crate::stores::adapter::catalog::Catalog;

/// Whether the fed tables hold just what a backfill would give. The journal must be empty.
///
/// They do if every recorded value is in its table, and no table has more rows than that.
pub(super) fn tables_agree(
    txn: &redb::WriteTransaction,
    catalog: &Catalog,
) -> Result<bool, FileError> {
    // By name, since a table that was dropped and created again may have two ids.
    let mut tables = BTreeMap::new();
    for fed in &catalog.tables {
        if let btree_map::Entry::Vacant(new) = tables.entry(fed.name.as_str()) {
            new.insert((txn.open_table(definition(&fed.name))?, 0));
        }
    }
    let names = BTreeMap::from_iter(catalog.numbered().map(|(id, fed)| (id, fed.name.as_str())));
    let records = (&txn.open_table(BLOCKS)?, &txn.open_table(MARKS)?);
    for partition in 0..catalog.partitions {
        let walked = blocks::walk(records, partition, Seqno::ZERO, |entry| {
            if entry.op.is_tombstone() {
                return Ok(ControlFlow::Continue(()));
            }
            let table = names
                .get(&entry.collection)
                .and_then(|name| tables.get_mut(name));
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
    for (name, (table, recorded_rows)) in &tables {
        if catalog.named(name).all(|fed| fed.is_adopted) && table.len()? != *recorded_rows {
            return Ok(false);
        }
    }
    Ok(true)
}
