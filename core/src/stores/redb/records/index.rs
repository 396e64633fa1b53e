//! Where in the blocks each key's version is. No commit but a fold uses it.

use redb::ReadableTable;

use super::schema::{Bytes, INDEX};
use crate::change::PartitionId;
use crate::stores::adapter::entry::Entry;
use crate::stores::adapter::figures::Slot;
use crate::stores::redb::error::{Damage, FileError};

impl Slot {
    pub(super) fn of(entry: &Entry<'_>) -> Self {
        Self {
            seqno: entry.seqno,
            bytes: entry.bytes.len() as u32,
            is_tombstone: entry.op.is_tombstone(),
        }
    }
}

pub(super) fn find(
    txn: &redb::ReadTransaction,
    partition: PartitionId,
    name: &[u8],
) -> Result<Option<Slot>, FileError> {
    let key = [&partition.to_be_bytes(), name].concat();
    let index = txn.open_table(INDEX)?;
    let row = index.get(&*key)?;
    let slot = row.map(|row| Slot::decode(row.value()).ok_or(Damage::Index(partition)));
    Ok(slot.transpose()?)
}

/// Keyed by the partition, big-endian, and then the entry's name.
pub(super) struct Index<'t> {
    table: redb::Table<'t, Bytes, Bytes>,
    key: Vec<u8>,
    row: Vec<u8>,
}

impl<'t> Index<'t> {
    pub(super) fn open(txn: &'t redb::WriteTransaction) -> Result<Self, FileError> {
        Ok(Self {
            table: txn.open_table(INDEX)?,
            key: Vec::new(),
            row: Vec::new(),
        })
    }

    fn set_key(&mut self, partition: PartitionId, name: &[u8]) {
        self.key.clear();
        self.key.extend(partition.to_be_bytes());
        self.key.extend_from_slice(name);
    }

    /// Returns the version that `slot` replaces.
    pub(super) fn replace(
        &mut self,
        partition: PartitionId,
        name: &[u8],
        slot: Slot,
    ) -> Result<Option<Slot>, FileError> {
        self.set_key(partition, name);
        slot.encode(&mut self.row);
        let old = self.table.insert(&*self.key, &*self.row)?;
        let old = old.map(|row| Slot::decode(row.value()).ok_or(Damage::Index(partition)));
        Ok(old.transpose()?)
    }

    pub(super) fn remove(&mut self, partition: PartitionId, name: &[u8]) -> Result<(), FileError> {
        self.set_key(partition, name);
        self.table.remove(&*self.key)?;
        Ok(())
    }

    /// Visits the keys that one collection has in `partition`, in order.
    pub(super) fn for_each_key(
        &mut self,
        partition: PartitionId,
        collection: u32,
        mut visit: impl FnMut(&[u8]) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        self.set_key(partition, &collection.to_be_bytes());
        let prefix = self.key.as_slice();
        for row in self.table.range(prefix..)? {
            match row?.0.value().strip_prefix(prefix) {
                Some(key) => visit(key)?,
                None => break,
            }
        }
        Ok(())
    }

    /// Removes up to `limit` of the keys that one collection has in `partition`, shows each to
    /// `visit`, and returns their slots.
    pub(super) fn take_keys(
        &mut self,
        partition: PartitionId,
        collection: u32,
        limit: usize,
        mut visit: impl FnMut(&[u8]) -> Result<(), FileError>,
    ) -> Result<Vec<Slot>, FileError> {
        self.set_key(partition, &collection.to_be_bytes());
        let prefix = self.key.as_slice();
        let mut slots = Vec::new();
        while slots.len() < limit {
            let first = self.table.range(prefix..)?.next().transpose()?;
            let first = first.map(|(key, row)| (key.value().to_vec(), Slot::decode(row.value())));
            let Some((key, slot)) = first.filter(|(key, _)| key.starts_with(prefix)) else {
                break;
            };
            slots.push(slot.ok_or(Damage::Index(partition))?);
            self.table.remove(key.as_slice())?;
            visit(&key[prefix.len()..])?;
        }
        Ok(slots)
    }

    pub(super) fn clear(&mut self, partition: PartitionId) -> Result<(), FileError> {
        let (start, end) = (partition.to_be_bytes(), (partition + 1).to_be_bytes());
        Ok(self.table.retain_in(&start[..]..&end[..], |_, _| false)?)
    }
}
