//! One of the engine's updates, in a write transaction.

use super::catalog::definition;
use super::error::FileError;
use super::records::{Recorder, Tip, ledger};
use crate::change::Change;
use crate::store_api::{BoxError, Update};
use crate::stores::adapter::collections::Collections;

/// After an error, the transaction must not be committed.
pub(super) fn update(
    mut collections: Collections<'_, &redb::WriteTransaction>,
    recorder: &mut Recorder<'_>,
    update: &Update<'_>,
) -> Result<(), BoxError> {
    let (txn, partition) = (collections.storage, update.partition);
    if !update.collection_changes.is_empty() {
        recorder.flush(txn)?;
    }
    let dropped = collections.apply(&update.collection_changes)?;

    // By collection, so that each table is opened once. The sort keeps each key's order.
    let collection = |change: &Change<'_>| change.metadata().collection;
    let kept = || (update.changes.iter()).filter(|change| !dropped.contains(&collection(change)));
    let mut by_table = Vec::from_iter(kept());
    by_table.sort_by_key(|change| collection(change));
    for changes in by_table.chunk_by(|a, b| collection(a) == collection(b)) {
        let name = collections.table_of(collection(changes[0]))?;
        write_rows(txn, &name, changes)?;
    }
    for change in kept() {
        change.edit.check_size()?;
        recorder.record(txn, partition, change)?;
    }

    ledger::update(txn, partition, &update.records)?;
    let tip = Tip {
        high: update.high_seqno,
        is_partial: !update.consistent,
    };
    Ok(tip.write(txn, partition)?)
}

fn write_rows(
    txn: &redb::WriteTransaction,
    table: &str,
    changes: &[&Change<'_>],
) -> Result<(), FileError> {
    let mut rows = txn.open_table(definition(table))?;
    for change in changes {
        match change.op().is_tombstone() {
            true => rows.remove(change.key())?,
            false => rows.insert(change.key(), change.value())?,
        };
    }
    Ok(())
}

/// Leaves the partition as if it had never been written to. Its saved state stays.
pub(super) fn empty(
    mut collections: Collections<'_, &redb::WriteTransaction>,
) -> Result<(), BoxError> {
    collections.clear()?;
    ledger::clear(collections.storage, collections.partition)?;
    Ok(Tip::clear(collections.storage, collections.partition)?)
}
