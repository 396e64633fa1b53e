//! The simulated disk under `SimStore`. It keeps an image of a partition after every commit, so
//! that a crash can lose any unsynced suffix and a rewind can return to an earlier commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use seqfeed::{PartitionId, Seqno};

use super::SimRng;
use super::invariant::check;
use super::state::{Commit, KvState, Record};

/// The contents of one partition at one moment. `is_partial` means inside a snapshot.
#[derive(Clone, Default)]
pub(super) struct Image {
    pub state: KvState,
    pub purged: Seqno,
    pub is_partial: bool,
}

impl Image {
    /// Returns the higher of its own purge seqno and its source's, which is the last field of
    /// engine record zero.
    pub fn known_purge_seqno(&self) -> Seqno {
        let progress = self.state.records.get(&0);
        let field = progress.and_then(|record| record[34..].first_chunk());
        self.purged
            .max(Seqno(field.map_or(0, |&bytes| u64::from_be_bytes(bytes))))
    }
}

#[derive(Clone, Default)]
pub(super) struct PartitionFile {
    synced: Arc<Image>,
    /// The image after each commit since the last sync. A crash keeps any prefix of these.
    unsynced: Vec<Arc<Image>>,
    rewind_points: Vec<Arc<Image>>,
    pub engine_state: Option<Vec<u8>>,
}

impl PartitionFile {
    pub fn image(&self) -> &Arc<Image> {
        self.unsynced.last().unwrap_or(&self.synced)
    }

    pub fn synced_high(&self) -> Seqno {
        self.synced.state.high
    }
}

/// A change to a partition that the audit has yet to check.
pub(super) enum JournalEntry {
    Committed { after: Seqno, commit: Commit },
    Rewound,
    Repaired { is_partial: bool },
}

#[derive(Default)]
pub(super) struct Disk {
    pub files: Vec<PartitionFile>,
    pub journal: Vec<(PartitionId, JournalEntry)>,
    /// The engine records that the disk has ever held at a consistent point, and ever synced.
    pub ever_held: BTreeSet<Record>,
    pub ever_synced: BTreeSet<Record>,
}

impl Disk {
    pub fn new(partitions: u16) -> Self {
        Self {
            files: vec![PartitionFile::default(); partitions.into()],
            ..Self::default()
        }
    }

    pub fn file(&mut self, partition: PartitionId) -> &mut PartitionFile {
        &mut self.files[usize::from(partition)]
    }

    pub fn commit(&mut self, partition: PartitionId, commit: Commit, is_partial: bool) {
        let file = &mut self.files[usize::from(partition)];
        let mut image = Image::clone(file.image());
        let after = image.state.high;
        image.state.apply(&commit);
        image.is_partial = is_partial;
        let image = Arc::new(image);
        if !is_partial {
            add_records(&mut self.ever_held, &image);
            file.rewind_points.push(Arc::clone(&image));
        }
        file.unsynced.push(image);
        self.journal
            .push((partition, JournalEntry::Committed { after, commit }));
    }

    pub fn sync(&mut self, partition: PartitionId) {
        let file = &mut self.files[usize::from(partition)];
        file.synced = Arc::clone(file.image());
        for image in file.unsynced.drain(..) {
            add_records(&mut self.ever_synced, &image);
        }
    }

    pub fn purge(&mut self, partition: PartitionId, through: Seqno) -> Seqno {
        let file = self.file(partition);
        let mut image = Image::clone(file.image());
        image.state.versions.retain(|_, version| {
            let is_purged = version.write.op.is_tombstone() && version.seqno <= through;
            if is_purged {
                image.purged = image.purged.max(version.seqno);
            }
            !is_purged
        });
        file.unsynced.push(Arc::new(image));
        file.image().purged
    }

    /// Rewinds to `bound` or lower, and then by `overshoot` more commits, as a real store may.
    pub fn rewind(&mut self, partition: PartitionId, bound: Seqno, overshoot: usize) {
        let file = self.file(partition);
        let points = &mut file.rewind_points;
        points.retain(|point| point.state.high <= bound);
        points.truncate(points.len().saturating_sub(overshoot));
        file.unsynced
            .push(points.last().cloned().unwrap_or_default());
        self.journal.push((partition, JournalEntry::Rewound));
    }

    pub fn repair(
        &mut self,
        partition: PartitionId,
        keys: &[(u32, Vec<u8>)],
        commit: &Commit,
        is_partial: bool,
    ) {
        let file = &mut self.files[usize::from(partition)];
        let mut image = Image::clone(file.image());
        let versions = &mut image.state.versions;
        versions.retain(|key, _| !keys.contains(&(key.collection, key.name().into())));
        let left = versions
            .values()
            .find(|version| version.seqno > commit.high);
        check!(Snapshots, left.is_none(), "a repair leaves {left:?}");
        image.state.apply(commit);
        image.is_partial = is_partial;
        let image = Arc::new(image);
        file.rewind_points
            .retain(|point| point.state.high <= commit.high);
        if !is_partial {
            add_records(&mut self.ever_held, &image);
        }
        file.unsynced.push(image);
        self.journal
            .push((partition, JournalEntry::Repaired { is_partial }));
    }

    /// Returns whether any commit was lost.
    pub fn crash(&mut self, rng: &mut SimRng<'_>) -> bool {
        let mut has_lost = false;
        for partition in 0..self.files.len() as PartitionId {
            let file = self.file(partition);
            let before = file.image().state.high;
            file.unsynced.truncate(rng.below(file.unsynced.len() + 1));
            let high = file.image().state.high;
            file.rewind_points.retain(|point| point.state.high <= high);
            has_lost |= high < before;
            self.sync(partition);
        }
        has_lost
    }

    /// Copies what a crash at this moment would be sure to keep.
    pub fn backup(&self) -> Vec<PartitionFile> {
        let copy = |file: &PartitionFile| PartitionFile {
            synced: Arc::clone(&file.synced),
            engine_state: file.engine_state.clone(),
            ..PartitionFile::default()
        };
        self.files.iter().map(copy).collect()
    }

    pub fn restore(&mut self, backup: Vec<PartitionFile>) {
        self.files = backup;
        for partition in 0..self.files.len() as PartitionId {
            self.journal.push((partition, JournalEntry::Rewound));
        }
    }
}

fn add_records(records: &mut BTreeSet<Record>, image: &Image) {
    records.extend(image.state.entries().map(|(_, record)| Arc::clone(record)));
}
