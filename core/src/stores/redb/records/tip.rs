//! What the engine's last update said of a partition, beyond its changes.

use redb::ReadableTable;

use super::schema::{Bytes, TIPS};
use crate::change::{PartitionId, Seqno};
use crate::encoding::Fields;
use crate::stores::adapter::codec::{seal, unseal};
use crate::stores::redb::error::{Damage, FileError};

#[derive(Default)]
pub(crate) struct Tip {
    /// It may belong to no change. The host's later commits pass it, and leave it as it is.
    pub(crate) high: Seqno,
    /// The partition has only part of a snapshot.
    pub(crate) is_partial: bool,
}

impl Tip {
    pub(crate) fn read(
        tips: &impl ReadableTable<PartitionId, Bytes>,
        partition: PartitionId,
    ) -> Result<Self, FileError> {
        let Some(row) = tips.get(partition)? else {
            return Ok(Self::default());
        };
        Ok(Self::decode(row.value()).ok_or(Damage::Head(partition))?)
    }

    fn decode(row: &[u8]) -> Option<Self> {
        let mut fields = Fields::new(unseal(row)?);
        Some(Self {
            high: Seqno(fields.u64_le()?),
            is_partial: fields.u8().ok()? != 0,
        })
    }

    pub(crate) fn write(
        &self,
        txn: &redb::WriteTransaction,
        partition: PartitionId,
    ) -> Result<(), FileError> {
        let mut row = self.high.0.to_le_bytes().to_vec();
        row.push(self.is_partial.into());
        seal(&mut row);
        txn.open_table(TIPS)?.insert(partition, row.as_slice())?;
        Ok(())
    }

    pub(crate) fn clear(
        txn: &redb::WriteTransaction,
        partition: PartitionId,
    ) -> Result<(), FileError> {
        txn.open_table(TIPS)?.remove(partition)?;
        Ok(())
    }
}
