//! Finding out whether something has written around the feed.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::error::FileError;
use super::files::Files;
use super::view::PartitionView;
use crate::change::Seqno;

/// Whether the fed tables hold just what a backfill would give.
///
/// They do if every recorded value is in its table, and no table has more rows than that.
pub(super) fn tables_agree(files: &Files) -> Result<bool, FileError> {
    let listed = files.listed();
    // By name, since a table that was dropped and created again may have two ids.
    let mut recorded = BTreeMap::<String, usize>::new();
    for partition in 0..listed.catalog.partitions {
        let view = PartitionView::open(files, partition)?;
        let walked = view.walk(Seqno::ZERO, |entry| {
            if !entry.op.is_tombstone() {
                let (rows, Some(_)) = view.row_of(entry)? else {
                    return Ok(ControlFlow::Break(()));
                };
                *recorded.entry(rows.name().to_owned()).or_default() += 1;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        if walked.is_break() {
            return Ok(false);
        }
    }
    for (name, keyspace) in &listed.keyspaces {
        let rows = files.rows(keyspace.clone());
        let held = (rows.after(None)).try_fold(0, |count, row| row.map(|_| count + 1))?;
        let is_adopted = listed.catalog.named(name).all(|fed| fed.is_adopted);
        if is_adopted && held != recorded.get(name).copied().unwrap_or(0) {
            return Ok(false);
        }
    }
    Ok(true)
}
