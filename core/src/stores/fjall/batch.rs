//! The one way in which changes enter the feed's records, and in which tombstones leave them.

use std::collections::hash_map;
use std::ops::Bound::{Excluded, Included};

use fjall::Slice;
use foldhash::HashMap;

use super::draft::Draft;
use super::error::{Damage, FileError};
use super::files::{Files, Listed, open_keyspace};
use super::layout::{FORMAT, Key, Kind, STEP_ROWS};
use super::rows::Rows;
use crate::change::{Change, PartitionId, Seqno};
use crate::stores::adapter::catalog::{CATALOG_KEY, Catalog, FORMAT_KEY};
use crate::stores::adapter::codec::{sealed, unseal};
use crate::stores::adapter::entry;
use crate::stores::adapter::figures::{Head, Slot};
use crate::sync::Arc;

pub(super) fn decode_head(row: Option<Slice>, partition: PartitionId) -> Result<Head, Damage> {
    let head = row.map_or(Some(Head::default()), |row| Head::decode(&row));
    head.ok_or(Damage::Head(partition))
}

pub(super) fn decode_slot(row: &[u8], partition: PartitionId) -> Result<Slot, Damage> {
    Slot::decode(row).ok_or(Damage::Index(partition))
}

/// Rows and their records, to be committed together. It needs the writers' lock, and must not be
/// committed after an error.
pub(super) struct Batch<'a> {
    pub(super) draft: Draft<'a>,
    pub(super) listed: Arc<Listed>,
    /// Of the partitions that it has changed.
    heads: HashMap<PartitionId, Head>,
    changes: usize,
    scratch: Vec<u8>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(files: &'a Files) -> Self {
        Self {
            draft: Draft::new(files),
            listed: files.listed(),
            heads: HashMap::default(),
            changes: 0,
            scratch: Vec::new(),
        }
    }

    /// Creates the table if need be. `table` must be a name that a keyspace can have.
    pub(super) fn rows(&self, table: &str) -> fjall::Result<Rows> {
        let files = self.draft.files;
        let listed = self.listed.keyspaces.get(table).cloned();
        Ok(files.rows(listed.map_or_else(|| open_keyspace(&files.db, table), Ok)?))
    }

    pub(super) fn head(&mut self, partition: PartitionId) -> Result<&mut Head, FileError> {
        Ok(match self.heads.entry(partition) {
            hash_map::Entry::Occupied(read) => read.into_mut(),
            hash_map::Entry::Vacant(unread) => {
                let row = self.draft.record(&Kind::Head.of(partition))?;
                unread.insert(decode_head(row, partition)?)
            }
        })
    }

    pub(super) fn reset_head(&mut self, partition: PartitionId) {
        self.heads.insert(partition, Head::default());
    }

    /// Writes the row of `change`, and records it.
    pub(super) fn write(
        &mut self,
        rows: &Rows,
        partition: PartitionId,
        change: &Change<'_>,
    ) -> Result<(), FileError> {
        let value = (!change.op().is_tombstone()).then(|| change.value());
        self.draft.set_row(rows, change.key(), value);
        self.record(partition, change)
    }

    /// `change` must have passed its size check, and its seqno must rise within `partition`.
    pub(super) fn record(
        &mut self,
        partition: PartitionId,
        change: &Change<'_>,
    ) -> Result<(), FileError> {
        let (seqno, collection) = (change.seqno(), change.metadata().collection);
        let index_key = Kind::Index.within(partition, collection).and(change.key());
        if let Some(old) = self.draft.record(&index_key)? {
            self.forget(partition, decode_slot(&old, partition)?)?;
        }

        let row = &mut self.scratch;
        row.clear();
        entry::encode(change, row);
        let slot = Slot {
            seqno,
            bytes: row.len() as u32,
            is_tombstone: change.op().is_tombstone(),
        };
        (self.draft).set_record(Kind::Change.at(partition, seqno), &sealed(row));
        slot.encode(row);
        self.draft.set_record(&index_key, row);
        if slot.is_tombstone {
            let name = Kind::Index.of(partition).rest(index_key.as_ref());
            (self.draft).set_record(Kind::Tombstone.at(partition, seqno), &sealed(name));
        }

        self.changes += 1;
        let head = self.head(partition)?;
        head.count(slot);
        head.high = seqno;
        Ok(())
    }

    /// Removes an entry. The caller replaces or removes its row of the index.
    pub(super) fn forget(&mut self, partition: PartitionId, slot: Slot) -> Result<(), FileError> {
        (self.draft).remove_record(Kind::Change.at(partition, slot.seqno));
        if slot.is_tombstone {
            (self.draft).remove_record(Kind::Tombstone.at(partition, slot.seqno));
        }
        self.head(partition).map(|head| head.uncount(slot))
    }

    /// Removes up to `most` of the committed tombstones at or below `through`, oldest first, and
    /// returns how many.
    pub(super) fn purge(
        &mut self,
        partition: PartitionId,
        through: Seqno,
        most: usize,
    ) -> Result<usize, FileError> {
        let after = self.head(partition)?.purged;
        if through <= after {
            return Ok(0);
        }
        let [start, end] = [after, through].map(|seqno| Kind::Tombstone.at(partition, seqno));
        let records = &self.draft.files.records;
        let mut purged = 0;
        for row in records.range::<Key, _>((Excluded(start), Included(end))) {
            let (key, row) = row.into_inner()?;
            if purged == most {
                break;
            }
            if self.draft.has_removed_record(&key) {
                continue;
            }
            let damage = || Damage::Index(partition);
            let index_key = Kind::Index
                .of(partition)
                .and(unseal(&row).ok_or_else(damage)?);
            let slot = self.draft.record(&index_key)?.ok_or_else(damage)?;
            let slot = decode_slot(&slot, partition)?;
            if Kind::Tombstone.at(partition, slot.seqno).as_ref() != &*key {
                return Err(damage().into());
            }
            self.draft.remove_record(index_key);
            self.forget(partition, slot)?;
            self.head(partition)?.purged = slot.seqno;
            purged += 1;
        }
        Ok(purged)
    }

    /// Purges the durable tombstones that each partition has too many of. A backlog is worked off
    /// over several commits.
    pub(super) fn purge_excess(&mut self) -> Result<(), FileError> {
        let roster = &self.draft.files.roster;
        let excess = |(&partition, head): (&PartitionId, &Head)| {
            let kept = head.tombstones_kept(roster.tombstones_each);
            let excess = head.tombstones.checked_sub(kept).filter(|&n| n > 0)?;
            Some((roster.partitions().get(usize::from(partition))?, excess))
        };
        let mut allowance = self.changes + STEP_ROWS;
        for (partition, excess) in Vec::from_iter(self.heads.iter().filter_map(excess)) {
            let most = excess.min(allowance as u64) as usize;
            allowance -= self.purge(partition.id(), partition.durable_seqno(), most)?;
        }
        Ok(())
    }

    /// Does all that can fail with a known outcome. `catalog` is saved if it is a changed copy.
    pub(super) fn prepare(mut self, catalog: Arc<Catalog>) -> fjall::Result<Prepared<'a>> {
        let files = self.draft.files;
        for (&partition, head) in &self.heads {
            (self.draft).set_record(Kind::Head.of(partition), &head.encode());
        }
        let mut relisted = None;
        if !Arc::ptr_eq(&catalog, &self.listed.catalog) {
            let (format, row) = (FORMAT.to_le_bytes(), catalog.to_row());
            (self.draft).set(&files.meta, FORMAT_KEY.as_bytes(), Some(&format));
            (self.draft).set(&files.meta, CATALOG_KEY.as_bytes(), Some(&row));
            relisted = Some(Listed::open(&files.db, catalog)?);
        }
        Ok(Prepared {
            files,
            batch: self.draft.into_batch(),
            relisted,
        })
    }

    /// Commits without a sync, and leaves the catalog as it is.
    pub(super) fn commit(self) -> fjall::Result<()> {
        let catalog = Arc::clone(&self.listed.catalog);
        self.prepare(catalog)?.commit()
    }
}

pub(super) struct Prepared<'a> {
    files: &'a Files,
    batch: fjall::OwnedWriteBatch,
    relisted: Option<Arc<Listed>>,
}

impl Prepared<'_> {
    /// After an error, the batch may or may not be in fjall's journal.
    pub(super) fn commit(self) -> fjall::Result<()> {
        self.files.commit(self.batch, self.relisted)
    }
}
