//! What a simulated store holds: what a crash would keep of it, and what it can go back to.

use std::collections::BTreeSet;
use std::sync::Arc;

use seqfeed::{PartitionId, Seqno};

use super::Dice;
use super::state::{Commit, Record, State};

/// One partition at one moment.
#[derive(Clone, Default)]
pub(super) struct Image {
    pub state: State,
    pub purged: Seqno,
    pub is_partial: bool,
}

impl Image {
    /// Its own purge seqno, or its source's, which is the last field of the engine's record zero.
    pub fn admitted_purge(&self) -> Seqno {
        let field = self
            .state
            .records
            .get(&0)
            .and_then(|record| record[34..].first_chunk());
        self.purged
            .max(Seqno(field.map_or(0, |&bytes| u64::from_be_bytes(bytes))))
    }
}

#[derive(Clone, Default)]
pub(super) struct Slot {
    synced: Arc<Image>,
    /// What each later commit left. A crash keeps any one of these, or none.
    unsynced: Vec<Arc<Image>>,
    rewind_points: Vec<Arc<Image>>,
    pub engine_state: Option<Vec<u8>>,
}

impl Slot {
    pub fn image(&self) -> &Arc<Image> {
        self.unsynced.last().unwrap_or(&self.synced)
    }

    pub fn synced_high(&self) -> Seqno {
        self.synced.state.high
    }
}

/// What has happened to a partition, for the audit.
pub(super) enum Entry {
    Committed { after: Seqno, commit: Commit },
    WentBack,
}

#[derive(Default)]
pub(super) struct Disk {
    pub slots: Vec<Slot>,
    pub journal: Vec<(PartitionId, Entry)>,
    /// The records that it has ever had at a consistent point, and ever synced.
    pub ever_held: BTreeSet<Record>,
    pub ever_synced: BTreeSet<Record>,
}

impl Disk {
    pub fn new(partitions: u16) -> Self {
        Self {
            slots: vec![Slot::default(); partitions.into()],
            ..Self::default()
        }
    }

    pub fn slot(&mut self, partition: PartitionId) -> &mut Slot {
        &mut self.slots[usize::from(partition)]
    }

    pub fn commit(&mut self, partition: PartitionId, commit: Commit, is_partial: bool) {
        let slot = &mut self.slots[usize::from(partition)];
        let mut image = Image::clone(slot.image());
        let after = image.state.high;
        image.state.apply(&commit);
        image.is_partial = is_partial;
        let image = Arc::new(image);
        if !is_partial {
            remember(&mut self.ever_held, &image);
            slot.rewind_points.push(Arc::clone(&image));
        }
        slot.unsynced.push(image);
        self.journal
            .push((partition, Entry::Committed { after, commit }));
    }

    pub fn sync(&mut self, partition: PartitionId) {
        let slot = &mut self.slots[usize::from(partition)];
        slot.synced = Arc::clone(slot.image());
        for image in slot.unsynced.drain(..) {
            remember(&mut self.ever_synced, &image);
        }
    }

    pub fn purge(&mut self, partition: PartitionId, through: Seqno) -> Seqno {
        let slot = self.slot(partition);
        let Image {
            mut state,
            mut purged,
            is_partial,
        } = Image::clone(slot.image());
        state.versions.retain(|_, version| {
            let goes = version.write.op.is_tombstone() && version.seqno <= through;
            if goes {
                purged = purged.max(version.seqno);
            }
            !goes
        });
        slot.unsynced.push(Arc::new(Image {
            state,
            purged,
            is_partial,
        }));
        purged
    }

    /// Goes back `overshoot` commits further than it has to.
    pub fn rewind(&mut self, partition: PartitionId, bound: Seqno, overshoot: usize) {
        let slot = self.slot(partition);
        let points = &mut slot.rewind_points;
        points.retain(|point| point.state.high <= bound);
        points.truncate(points.len().saturating_sub(overshoot));
        slot.unsynced
            .push(points.last().cloned().unwrap_or_default());
        self.journal.push((partition, Entry::WentBack));
    }

    /// Returns whether any commit was lost.
    pub fn crash(&mut self, dice: &mut Dice<'_>) -> bool {
        let mut has_lost = false;
        for partition in 0..self.slots.len() as PartitionId {
            let slot = self.slot(partition);
            let before = slot.image().state.high;
            slot.unsynced.truncate(dice.below(slot.unsynced.len() + 1));
            let high = slot.image().state.high;
            slot.rewind_points.retain(|point| point.state.high <= high);
            has_lost |= high < before;
            self.sync(partition);
        }
        has_lost
    }

    /// What a crash at this moment is sure to leave.
    pub fn backup(&self) -> Vec<Slot> {
        let copy = |slot: &Slot| Slot {
            synced: Arc::clone(&slot.synced),
            engine_state: slot.engine_state.clone(),
            ..Slot::default()
        };
        self.slots.iter().map(copy).collect()
    }

    pub fn restore(&mut self, backup: Vec<Slot>) {
        self.slots = backup;
        let partitions = 0..self.slots.len() as PartitionId;
        self.journal
            .extend(partitions.map(|partition| (partition, Entry::WentBack)));
    }
}

fn remember(records: &mut BTreeSet<Record>, image: &Image) {
    records.extend(image.state.entries().map(|(_, record)| Arc::clone(record)));
}
