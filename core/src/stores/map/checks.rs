//! The checks on rows that the engine writes, such as a replica's changes and synchronous writes.
//! They refuse a row that the host's own transactions could not have written.

use std::collections::BTreeMap;

use super::catalog::Catalog;
use super::error::{Conflict, FileError};
use super::history::History;
use super::rows::{GO_ON, STOP};
use crate::change::{Edit, PartitionId};
use crate::partition::{KeyOrder, PartitionRule};
use crate::store_api::BoxError;

/// Whether [`check_edit`] could refuse anything.
pub(super) fn has_checks(history: &History) -> bool {
    history.map.typed_tables().is_some() || history.partitioner().rule != PartitionRule::WholeKey
}

/// Fails if the edit is in another partition than the rule gives, or is not of its table's types.
pub(super) fn check_edit(
    history: &History,
    catalog: &Catalog,
    partition: PartitionId,
    edit: &Edit<'_>,
) -> Result<(), Conflict> {
    let (key, partitioner) = (edit.key, history.partitioner());
    // Without a rule, a source or the caller of `prepare` may choose any partition.
    if partitioner.rule != PartitionRule::WholeKey && partitioner.of(key) != partition {
        return Err(Conflict::OtherPartition {
            key: key.to_vec(),
            partition,
            expected: partitioner.of(key),
            rule: partitioner.rule,
        });
    }
    let table = (catalog.get(edit.metadata.collection)).filter(|table| table.types.is_some());
    if let Some((typed, table)) = history.map.typed_tables().zip(table) {
        typed.check_row(&table.name, key, edit.row_value())?;
    }
    Ok(())
}

/// Checks the edits of one synchronous transaction, no two of which have the same key's bytes.
pub(super) fn check_prepare(
    history: &History,
    partition: PartitionId,
    edits: &[Edit<'_>],
) -> Result<(), BoxError> {
    let (catalog, mut collections) = (history.catalog.load(), BTreeMap::<_, Vec<_>>::new());
    for edit in edits {
        check_edit(history, &catalog, partition, edit)?;
        (collections.entry(edit.metadata.collection).or_default()).push(edit);
    }
    for (id, edits) in collections {
        if let Some((typed, table)) = history.map.typed_tables().zip(catalog.get(id))
            && let Some(order) = typed.key_order(&table.name)
        {
            check_equal_keys(history, (&table.name, order), edits)?;
        }
    }
    Ok(())
}

/// A row keeps its key's bytes until it is removed. So an edit may have other bytes than an equal key
/// only if the transaction edits that key too, and puts at most one of them.
fn check_equal_keys(
    history: &History,
    (table, order): (&str, KeyOrder),
    mut edits: Vec<&Edit<'_>>,
) -> Result<(), BoxError> {
    let conflict = |key: &[u8], other: &[u8]| Conflict::EqualKey {
        table: table.to_owned(),
        key: key.to_vec(),
        other: other.to_vec(),
    };
    edits.sort_by(|left, right| order(left.key, right.key));
    for equal in edits.chunk_by(|left, right| order(left.key, right.key).is_eq()) {
        let mut puts = equal.iter().filter(|edit| !edit.op.is_tombstone());
        if let Some((first, second)) = puts.next().zip(puts.next()) {
            return Err(conflict(second.key, first.key).into());
        }
        let key = equal[0].key;
        if let Some(held) = held_key(history, (table, order), key)?
            && equal.iter().all(|edit| edit.key != held)
        {
            return Err(conflict(key, &held).into());
        }
    }
    Ok(())
}

/// The table's key that equals `key`.
fn held_key(
    history: &History,
    (table, order): (&str, KeyOrder),
    key: &[u8],
) -> Result<Option<Vec<u8>>, FileError> {
    let mut found = None;
    let _ = history.read(|reader| {
        reader.scan_in(table, (key, None), |held, _| {
            let ordering = order(held, key);
            found = ordering.is_eq().then(|| held.to_vec());
            // A scan from the empty key starts at the first row, wherever that key sorts.
            if ordering.is_lt() { GO_ON } else { STOP }
        })
    })?;
    Ok(found)
}
