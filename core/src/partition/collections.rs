//! Creating and dropping collections, in every active partition at once.

use super::error::{CollectionError, StageError};
use super::table::PartitionTable;
use crate::change::{CollectionChange, Edit, Entry, FIRST_COLLECTION, Kind, PartitionId};
use crate::engine_records::{EngineRecords, MAX_COLLECTION_NAME_BYTES};
use crate::store_api::Store;

impl PartitionTable {
    /// The caller must hold the books or the partition's lease, so that no drop can come between.
    #[inline(always)]
    pub(super) fn check_edit(
        &self,
        partition: PartitionId,
        edit: &Edit<'_>,
    ) -> Result<(), StageError> {
        self.limits.check(edit)?;
        match edit.metadata.collection {
            0 => Ok(()),
            id => self.check_collection(partition, id),
        }
    }

    fn check_collection(&self, partition: PartitionId, id: u32) -> Result<(), StageError> {
        if id < FIRST_COLLECTION {
            return Err(StageError::ReservedCollection(id));
        }
        match self.with_manifest(partition, |manifest| manifest.dropped_at(id)) {
            Some(_) => Err(StageError::CollectionDropped(id)),
            None => Ok(()),
        }
    }

    /// Passes over the partitions that have had this change already.
    pub(crate) fn change_collection(
        &self,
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
        let mut write = self.begin_engine_write(store)?;
        let mut drafts = Vec::new();
        for partition in (0..self.count()).filter(|&partition| self.active_epoch(partition).is_ok())
        {
            let engine_records = &write.write_state(partition).engine_records;
            if !is_news(engine_records, change)? {
                continue;
            }
            let uid = engine_records.manifest().uid().saturating_add(1);
            let (kind, key) =
                name.map_or((Kind::Dropped(uid), ""), |name| (Kind::Created(uid), name));
            let mut draft = write.draft(partition)?;
            if draft
                .add(|seqno| Entry::about(kind, seqno, id, key.as_bytes()))
                .is_some()
            {
                drafts.push(draft);
            }
        }
        Ok(write.commit(drafts).map(drop)?)
    }
}

fn is_news(
    engine_records: &EngineRecords,
    change: CollectionChange<'_>,
) -> Result<bool, CollectionError> {
    let (CollectionChange::Created { id, .. } | CollectionChange::Dropped { id }) = change;
    let last = engine_records.manifest().last_change(id);
    match (change, last) {
        _ if last == Some(change) => Ok(false),
        _ if !engine_records.manifest().has_room_for(id) => Err(CollectionError::TooMany),
        (CollectionChange::Created { .. }, Some(_)) => Err(CollectionError::Used(id)),
        (CollectionChange::Dropped { .. }, _)
            if engine_records
                .prepares()
                .any(|p| p.entry().collection() == id) =>
        {
            Err(CollectionError::SyncWriteInProgress(id))
        }
        _ => Ok(true),
    }
}
