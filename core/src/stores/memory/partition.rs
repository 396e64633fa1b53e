//! One partition of the memory store: its current data, and the earlier versions that a rewind or a
//! simulated crash restores.

use std::collections::VecDeque;

use super::data::PartitionData;
use crate::change::{Change, Seqno};
use crate::partition::Durability;
use crate::store_api::{Update, View};

/// How many consistent updates are kept for rewinds. A rewind beyond them empties the partition.
const REWIND_POINTS: usize = 16;

#[derive(Clone, Default)]
pub(super) struct MemoryPartition {
    pub(super) data: PartitionData,
    /// The data as of the last sync, if it has changed since.
    synced: Option<PartitionData>,
    /// The data after each of the last consistent updates, newest first.
    rewind_points: VecDeque<PartitionData>,
    pub(super) state: Option<Vec<u8>>,
}

impl MemoryPartition {
    pub(super) fn commit(&mut self, changes: &[Change<'_>], durability: Durability) {
        let data = match durability {
            Durability::Synced => {
                self.sync();
                &mut self.data
            }
            Durability::Buffered => self.buffered(),
        };
        changes.iter().for_each(|&change| data.apply(change));
    }

    pub(super) fn update(&mut self, update: &Update<'_>) {
        self.buffered().update(update);
        if update.consistent {
            self.rewind_points.push_front(self.data.clone());
            self.rewind_points.truncate(REWIND_POINTS);
        }
    }

    pub(super) fn rewind(&mut self, bound: Seqno) {
        (self.rewind_points).retain(|point| point.high_seqno() <= bound);
        *self.buffered() = self.rewind_points.front().cloned().unwrap_or_default();
    }

    pub(super) fn sync(&mut self) {
        self.synced = None;
    }

    pub(super) fn lose_unsynced(&mut self) {
        if let Some(synced) = self.synced.take() {
            self.data = synced;
            self.rewind_points.clear();
        }
    }

    /// Empties the partition, but keeps its saved state.
    pub(super) fn clear(&mut self) {
        (self.data, self.synced, self.rewind_points) = Default::default();
    }

    /// Returns the data for a change that a crash would undo.
    fn buffered(&mut self) -> &mut PartitionData {
        self.synced.get_or_insert_with(|| self.data.clone());
        &mut self.data
    }
}
