//! What an adapter knows of each key's newest entry, and of all those of a partition.

use super::codec::{seal, unseal};
use crate::change::Seqno;
use crate::encoding::Fields;

/// Enough about an entry to replace it without reading it.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) seqno: Seqno,
    pub(crate) bytes: u32,
    pub(crate) is_tombstone: bool,
}

impl Slot {
    pub(crate) fn encode(self, row: &mut Vec<u8>) {
        row.clear();
        row.extend(self.seqno.0.to_le_bytes());
        row.extend(self.bytes.to_le_bytes());
        row.push(self.is_tombstone.into());
        seal(row);
    }

    pub(crate) fn decode(row: &[u8]) -> Option<Self> {
        let mut fields = Fields::new(unseal(row)?);
        Some(Self {
            seqno: Seqno(fields.u64_le()?),
            bytes: fields.u32_le()?,
            is_tombstone: fields.u8().ok()? != 0,
        })
    }
}

#[derive(Default)]
pub(crate) struct Head {
    pub(crate) high: Seqno,
    /// The last tombstone purged. They go oldest first, so none is left at or below it.
    pub(crate) purged: Seqno,
    pub(crate) live_keys: u64,
    pub(crate) tombstones: u64,
}

impl Head {
    pub(crate) fn decode(row: &[u8]) -> Option<Self> {
        let mut fields = Fields::new(unseal(row)?);
        Some(Self {
            high: Seqno(fields.u64_le().filter(|&high| high != Seqno::MAX.0)?),
            purged: Seqno(fields.u64_le()?),
            live_keys: fields.u64_le()?,
            tombstones: fields.u64_le()?,
        })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let fields = [self.high.0, self.purged.0, self.live_keys, self.tombstones];
        let mut row = fields.map(u64::to_le_bytes).concat();
        seal(&mut row);
        row
    }

    /// How many tombstones a partition keeps unasked, if `share` is the least that each does.
    pub(crate) fn tombstones_kept(&self, share: u64) -> u64 {
        self.live_keys.max(share)
    }

    pub(crate) fn count(&mut self, slot: Slot) {
        let counter = self.counter(slot);
        *counter = counter.saturating_add(1);
    }

    pub(crate) fn uncount(&mut self, slot: Slot) {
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
