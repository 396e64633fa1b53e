//! The small row beside each block, so that an overwrite need not touch the block itself.

use crate::change::{PartitionId, Seqno};
use crate::encoding::Fields;
use crate::stores::adapter::codec::{seal, unseal};
use crate::stores::adapter::entry::Entries;
use crate::stores::adapter::figures::Slot;
use crate::stores::redb::error::Damage;

#[derive(Default)]
pub(super) struct Marks {
    pub(super) live_bytes: u32,
    dead_bytes: u32,
    /// Whether the block was written with any. A purge skips the other blocks.
    pub(super) has_tombstones: bool,
    /// The entries that have been superseded or purged, in order.
    dead: Vec<Seqno>,
}

impl Marks {
    pub(super) fn decode(row: &[u8], partition: PartitionId) -> Result<Self, Damage> {
        let decode = || {
            let mut fields = Fields::new(unseal(row)?);
            Some(Self {
                live_bytes: fields.u32_le()?,
                dead_bytes: fields.u32_le()?,
                has_tombstones: fields.u8().ok()? != 0,
                dead: (fields.rest.as_chunks().0.iter())
                    .map(|&seqno| Seqno(u64::from_le_bytes(seqno)))
                    .collect(),
            })
        };
        decode().ok_or(Damage::Block(partition))
    }

    pub(super) fn encode(&self, row: &mut Vec<u8>) {
        row.clear();
        row.extend(self.live_bytes.to_le_bytes());
        row.extend(self.dead_bytes.to_le_bytes());
        row.push(self.has_tombstones.into());
        row.extend(self.dead.iter().flat_map(|seqno| seqno.0.to_le_bytes()));
        seal(row);
    }

    pub(super) fn add(&mut self, slot: Slot) {
        self.live_bytes += slot.bytes;
        self.has_tombstones |= slot.is_tombstone;
    }

    /// `None` if the block cannot have that entry alive.
    pub(super) fn kill(&mut self, slot: Slot) -> Option<()> {
        let place = self.dead.binary_search(&slot.seqno).err()?;
        self.dead.insert(place, slot.seqno);
        self.live_bytes = self.live_bytes.checked_sub(slot.bytes)?;
        self.dead_bytes = self.dead_bytes.checked_add(slot.bytes)?;
        Some(())
    }

    /// Whether a rewrite would free as many bytes as it copies.
    pub(super) fn is_worn(&self) -> bool {
        self.dead_bytes >= self.live_bytes
    }

    /// The entries of `block` that are not marked.
    #[inline]
    pub(super) fn live<'a>(
        &'a self,
        block: &'a [u8],
        partition: PartitionId,
    ) -> Result<Entries<'a>, Damage> {
        let stated_bytes = u64::from(self.live_bytes) + u64::from(self.dead_bytes);
        let entries = unseal(block).filter(|entries| entries.len() as u64 == stated_bytes);
        let entries = entries.ok_or(Damage::Block(partition))?;
        Ok(Entries::without(entries, &self.dead))
    }
}
