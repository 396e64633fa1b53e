//! A partition's figures, as of the last fold.

use redb::ReadableTable;

use super::Bytes;
use super::codec::{Fields, seal, unseal};
use super::index::Slot;
use crate::change::{PartitionId, Seqno};
use crate::stores::redb::error::{Damage, FileError};

#[derive(Default)]
pub(crate) struct Head {
    pub(crate) high: Seqno,
    /// The last tombstone purged. They go oldest first, so none is left at or below it.
    pub(crate) purged: Seqno,
    pub(super) live_keys: u64,
    pub(super) tombstones: u64,
}

impl Head {
    pub(crate) fn read(
        heads: &impl ReadableTable<PartitionId, Bytes>,
        partition: PartitionId,
    ) -> Result<Self, FileError> {
        let Some(row) = heads.get(partition)? else {
            return Ok(Self::default());
        };
        Ok(Self::decode(row.value()).ok_or(Damage::Head(partition))?)
    }

    fn decode(row: &[u8]) -> Option<Self> {
        let mut fields = Fields(unseal(row)?);
        Some(Self {
            high: Seqno(fields.u64().filter(|&high| high != Seqno::MAX.0)?),
            purged: Seqno(fields.u64()?),
            live_keys: fields.u64()?,
            tombstones: fields.u64()?,
        })
    }

    pub(super) fn write(
        &self,
        heads: &mut redb::Table<'_, PartitionId, Bytes>,
        partition: PartitionId,
    ) -> Result<(), FileError> {
        let fields = [self.high.0, self.purged.0, self.live_keys, self.tombstones];
        let mut row = fields.map(u64::to_le_bytes).concat();
        seal(&mut row);
        heads.insert(partition, row.as_slice())?;
        Ok(())
    }

    pub(super) fn count(&mut self, slot: Slot) {
        let counter = self.counter(slot);
        *counter = counter.saturating_add(1);
    }

    pub(super) fn uncount(&mut self, slot: Slot) {
        let counter = self.counter(slot);
        *counter = counter.saturating_sub(1);
    }

    fn counter(&mut self, slot: Slot) -> &mut u64 {
        match slot.is_tombstone {
            true => &mut self.tombstones,
            false => &mut self.live_keys,
        }
    }
}
