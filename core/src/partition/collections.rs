//! Creating and dropping a collection for `Engine`, in all active partitions with one commit.

use super::engine_write::EngineWrite;
use super::error::CollectionError;
use super::table::PartitionTable;
use crate::change::{CollectionChange, Entry, EntryKind, FIRST_COLLECTION};
use crate::engine_records::{EngineRecords, MAX_COLLECTION_NAME_BYTES};
use crate::store_api::Store;

/// Writes `change` to each active partition that does not have it yet.
pub(crate) fn apply(
    table: &PartitionTable,
    store: &dyn Store,
    change: CollectionChange<'_>,
) -> Result<(), CollectionError> {
    let (id, name) = match change {
        CollectionChange::Created { id, name } => (id, Some(name)),
        CollectionChange::Dropped { id } => (id, None),
    };
    if id < FIRST_COLLECTION {
        return Err(CollectionError::Reserved(id));
    }
    if name.is_some_and(|name| !(1..=MAX_COLLECTION_NAME_BYTES).contains(&name.len())) {
        return Err(CollectionError::Name);
    }
    let mut write = EngineWrite::begin(table, store)?;
    let mut updates = Vec::new();
    for partition in 0..table.count() {
        let engine_records = &write.write_state(partition).engine_records;
        if table.active_epoch(partition).is_err() || !is_needed(engine_records, change)? {
            continue;
        }
        let uid = engine_records.manifest().uid().saturating_add(1);
        let (kind, key) = name.map_or((EntryKind::Dropped(uid), ""), |name| {
            (EntryKind::Created(uid), name)
        });
        let mut update = write.update(partition)?;
        let added = update.add(|seqno| Entry::without_value(kind, seqno, id, key.as_bytes()));
        updates.extend(added.map(|_| update));
    }
    Ok(write.commit(updates).map(drop)?)
}

/// Returns false if the partition has `change` already, and fails if it cannot take it.
fn is_needed(records: &EngineRecords, change: CollectionChange) -> Result<bool, CollectionError> {
    let (CollectionChange::Created { id, .. } | CollectionChange::Dropped { id }) = change;
    let has_prepare = || (records.prepares()).any(|prepare| prepare.entry().collection() == id);
    match (change, records.manifest().last_change(id)) {
        (_, last) if last == Some(change) => Ok(false),
        _ if !records.manifest().has_room_for(id) => Err(CollectionError::TooMany),
        (CollectionChange::Created { .. }, Some(_)) => Err(CollectionError::Used(id)),
        (CollectionChange::Dropped { .. }, _) if has_prepare() => {
            Err(CollectionError::SyncWriteInProgress(id))
        }
        _ => Ok(true),
    }
}
