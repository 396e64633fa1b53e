//! The tables and memberships of collections, in a batch.
//!
//! A batch cannot create or delete a keyspace, and should not hold every row of one. So it notes
//! such work, and [`tidy`](super::tidy) does it before the next.

use fjall::Slice;

use super::batch::Batch;
use super::draft::Draft;
use super::error::{Damage, FileError};
use super::files::Files;
use super::layout::{Key, Kind, is_keyspace_name};
use crate::change::{MAX_PARTITIONS, PartitionId};
use crate::store_api::BoxError;
use crate::stores::adapter::catalog::Catalog;
use crate::stores::adapter::codec::{sealed, unseal};
use crate::stores::adapter::collections::{Membership, Storage};
use crate::sync::Relaxed;

const BITMAP_BYTES: usize = MAX_PARTITIONS as usize / 8;

/// For each [`Membership`], the partitions that stand so to one collection.
struct Members([[u8; BITMAP_BYTES]; 2]);

impl Members {
    const NONE: Self = Self([[0; BITMAP_BYTES]; 2]);

    fn key(collection: u32) -> Key {
        Kind::Members.prefix().and(collection.to_be_bytes())
    }

    fn decode(row: Option<Slice>) -> Result<Self, Damage> {
        let Some(row) = row else {
            return Ok(Self::NONE);
        };
        match unseal(&row).map(<[u8]>::as_chunks) {
            Some((&[holds, dropped], [])) => Ok(Self([holds, dropped])),
            _ => Err(Damage::Collections),
        }
    }

    fn read(draft: &Draft<'_>, collection: u32) -> Result<Self, FileError> {
        Ok(Self::decode(draft.record(&Self::key(collection))?)?)
    }

    fn write(&self, draft: &mut Draft<'_>, key: impl AsRef<[u8]>) {
        match self.0 == Self::NONE.0 {
            true => draft.remove_record(key),
            false => draft.set_record(key, &sealed(self.0.as_flattened())),
        }
    }

    fn bit_of(partition: PartitionId) -> (usize, u8) {
        (usize::from(partition / 8), 1 << (partition % 8))
    }

    fn unset(&mut self, partition: PartitionId) {
        let (byte, bit) = Self::bit_of(partition);
        self.0.iter_mut().for_each(|bitmap| bitmap[byte] &= !bit);
    }
}

/// The highest collection that any partition has heard of.
pub(super) fn last_collection(files: &Files) -> Result<Option<u32>, FileError> {
    let prefix = Kind::Members.prefix();
    let Some(last) = files.records.prefix(&prefix).next_back() else {
        return Ok(None);
    };
    let id = prefix.last_field(&last.key()?).ok_or(Damage::Collections)?;
    Ok(Some(u32::from_be_bytes(id)))
}

pub(super) fn orphan_key(table: &str) -> Key {
    Kind::Orphan.prefix().and(table)
}

fn leave_to_tidy(draft: &mut Draft<'_>, key: Key, row: &[u8]) {
    draft.files.is_untidy.store(true, Relaxed);
    draft.set_record(key, row);
}

impl Storage for &mut Batch<'_> {
    fn holds(&mut self, partition: PartitionId, id: u32) -> Result<bool, BoxError> {
        let (byte, bit) = Members::bit_of(partition);
        Ok(Members::read(&self.draft, id)?.0[Membership::Holds as usize][byte] & bit != 0)
    }

    fn any(&mut self, membership: Membership, id: u32) -> Result<bool, BoxError> {
        Ok(Members::read(&self.draft, id)?.0[membership as usize] != [0; BITMAP_BYTES])
    }

    fn set(&mut self, partition: PartitionId, to: Membership, id: u32) -> Result<(), BoxError> {
        let (mut members, (byte, bit)) =
            (Members::read(&self.draft, id)?, Members::bit_of(partition));
        members.unset(partition);
        members.0[to as usize][byte] |= bit;
        members.write(&mut self.draft, Members::key(id));
        Ok(())
    }

    fn remove_keys(
        &mut self,
        partition: PartitionId,
        id: u32,
        table: &str,
    ) -> Result<(), BoxError> {
        let key = Kind::Sweep.within(partition, id);
        leave_to_tidy(&mut self.draft, key, &sealed(table.as_bytes()));
        Ok(())
    }

    /// It must be the first thing that the batch does.
    fn clear(&mut self, partition: PartitionId, catalog: &Catalog) -> Result<(), BoxError> {
        for (id, fed) in catalog.numbered() {
            self.remove_keys(partition, id, &fed.name)?;
        }
        self.reset_head(partition);
        for row in self.draft.files.records.prefix(Kind::Members.prefix()) {
            let (key, row) = row.into_inner()?;
            let mut members = Members::decode(Some(row)).map_err(FileError::from)?;
            members.unset(partition);
            members.write(&mut self.draft, key);
        }
        Ok(())
    }

    fn is_free(&mut self, table: &str) -> Result<bool, BoxError> {
        let is_ours = self.draft.record(&orphan_key(table))?.is_some();
        Ok(is_keyspace_name(table) && (is_ours || !self.draft.files.db.keyspace_exists(table)))
    }

    fn create_table(&mut self, table: &str) -> Result<(), BoxError> {
        let files = self.draft.files;
        if !files.db.keyspace_exists(table) {
            // Durable first. If the batch is lost, the keyspace must not be taken for the user's.
            let mut intent = Draft::new(files);
            leave_to_tidy(&mut intent, orphan_key(table), &[]);
            files.commit(intent.into_batch(), None)?;
            files.sync()?;
            self.rows(table)?;
        }
        Ok(())
    }

    fn delete_if_empty(&mut self, table: &str) -> Result<(), BoxError> {
        leave_to_tidy(&mut self.draft, orphan_key(table), &[]);
        Ok(())
    }

    /// fjall cannot rename a keyspace.
    fn replace_table(&mut self, _table: &str, _with: &str) -> Result<bool, BoxError> {
        Ok(false)
    }
}
