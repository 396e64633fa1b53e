//! Which partitions hold each collection, and which have dropped it.

use redb::ReadableTable;

use super::schema::{Bytes, MEMBERS, MemberKey};
use crate::change::PartitionId;
use crate::stores::adapter::collections::Membership;
use crate::stores::redb::error::FileError;

pub(crate) struct Members<'t>(redb::Table<'t, MemberKey, Bytes>);

impl<'t> Members<'t> {
    pub(crate) fn open(txn: &'t redb::WriteTransaction) -> Result<Self, FileError> {
        Ok(Self(txn.open_table(MEMBERS)?))
    }

    pub(crate) fn holds(&self, partition: PartitionId, collection: u32) -> Result<bool, FileError> {
        let key = (collection, Membership::Holds as u8, partition);
        Ok(self.0.get(key)?.is_some())
    }

    /// Whether any partition stands so to `collection`.
    pub(crate) fn any(&self, membership: Membership, collection: u32) -> Result<bool, FileError> {
        let key = |partition| (collection, membership as u8, partition);
        let mut rows = self.0.range(key(0)..=key(PartitionId::MAX))?;
        Ok(rows.next().transpose()?.is_some())
    }

    /// The highest collection that any partition has heard of.
    pub(crate) fn last_collection(&self) -> Result<Option<u32>, FileError> {
        Ok(self.0.last()?.map(|(key, _)| key.value().0))
    }

    pub(crate) fn set(
        &mut self,
        partition: PartitionId,
        membership: Membership,
        collection: u32,
    ) -> Result<(), FileError> {
        self.unset(partition, collection)?;
        let key = (collection, membership as u8, partition);
        self.0.insert(key, [].as_slice())?;
        Ok(())
    }

    fn unset(&mut self, partition: PartitionId, collection: u32) -> Result<(), FileError> {
        for membership in [Membership::Holds, Membership::Dropped] {
            self.0.remove((collection, membership as u8, partition))?;
        }
        Ok(())
    }

    pub(crate) fn clear(&mut self, partition: PartitionId) -> Result<(), FileError> {
        let mut from = Some(0);
        while let Some(start) = from
            && let Some(collection) = self.first_collection_from(start)?
        {
            self.unset(partition, collection)?;
            from = collection.checked_add(1);
        }
        Ok(())
    }

    fn first_collection_from(&self, start: u32) -> Result<Option<u32>, FileError> {
        let row = self.0.range((start, 0, 0)..)?.next().transpose()?;
        Ok(row.map(|(key, _)| key.value().0))
    }
}
