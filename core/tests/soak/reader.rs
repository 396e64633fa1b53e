//! One reader's copy of the data, and the checks on each batch that it receives. Every subscriber
//! has a reader, and so has the replica.

use std::fmt;

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Batch, Event, PartitionId, Request, Subscription};

use crate::data::{self, KeyGroup, PARTITIONS, Summary};
use crate::paths::{Paths, RarePath};
use crate::support::{Checker, KeyValues};

pub struct Reader {
    /// The checker holds the data, and checks the order of the seqnos.
    checker: Checker,
    only: Option<KeyGroup>,
    /// For each partition, the last round that the reader has received in full.
    ended_rounds: [u32; PARTITIONS as usize],
}

impl Reader {
    pub fn new(only: Option<KeyGroup>) -> Self {
        Self {
            checker: Checker::default(),
            only,
            ended_rounds: Default::default(),
        }
    }

    pub fn forget_all(&mut self) {
        *self = Self::new(self.only);
    }

    /// Returns a request that resumes from the reader's positions.
    pub fn request(&self) -> Request {
        let request = Request::from_positions(self.checker.positions.clone());
        self.only.iter().fold(request, |all, only| only.filter(all))
    }

    pub fn has_all_of(&self, round: u32) -> bool {
        self.ended_rounds.iter().all(|&ended| ended == round)
    }

    /// Applies an event. If it is a batch, returns it for the caller to keep.
    pub fn handle(
        &mut self,
        feed: &mut Subscription,
        event: Event,
        paths: &Paths,
    ) -> Option<Batch> {
        match event {
            Event::Batch(batch) => {
                self.apply(&batch, paths);
                Some(batch)
            }
            Event::Rollback(rollback) => {
                paths.hit(RarePath::Rollback);
                self.ended_rounds[usize::from(rollback.partition())] = 0;
                self.checker.handle(feed, event);
                None
            }
            other => panic!("an endless stream gave {other:?}"),
        }
    }

    pub fn assert_equal_to(&self, store: &MemoryStore) {
        let (ours, theirs) = (&self.checker.state, self.filtered_state(store));
        let differs = |key: &&_| ours.get(*key) != theirs.get(*key);
        let different = Vec::from_iter(ours.keys().chain(theirs.keys()).filter(differs));
        assert!(different.is_empty(), "{self}: {different:?} differ");
    }

    fn apply(&mut self, batch: &Batch, paths: &Paths) {
        let partition = batch.partition();
        for change in batch.changes().filter(|change| !change.op().is_tombstone()) {
            let is_intact = data::is_intact(partition, change.key(), change.value());
            assert!(is_intact, "{change:?} is damaged, in {batch:?}");
        }
        self.checker.apply(batch);
        if batch.is_consistent() {
            let ended = self.groups().map(|group| self.check(partition, group));
            self.ended_rounds[usize::from(partition)] = ended.min().unwrap();
            paths.hit(RarePath::ConsistentPoint);
        }
    }

    /// Checks a key group against its summary, and returns the summary's `ended_round`.
    fn check(&self, partition: PartitionId, group: KeyGroup) -> u32 {
        let state = &self.checker.state;
        let summary = state.get(&(partition, group.collection(), group.summary_key()));
        let summary = summary.map_or_else(Summary::default, |value| Summary::from_value(value));
        let values = state.range(group.range(partition));
        let sum = values.fold(0_u32, |sum, (_, value)| {
            sum.wrapping_add(data::checksum_of(value))
        });
        assert_eq!(
            sum, summary.sum,
            "{self}: partition {partition} never held these {group:?} keys together"
        );
        summary.ended_round
    }

    fn groups(&self) -> impl Iterator<Item = KeyGroup> {
        let is_wanted = |&group: &KeyGroup| self.only.is_none_or(|only| only == group);
        KeyGroup::ALL.into_iter().filter(is_wanted)
    }

    fn filtered_state(&self, store: &MemoryStore) -> KeyValues {
        let mut state = KeyValues::new();
        for partition in 0..PARTITIONS {
            store.for_each(partition, |change| {
                let (collection, key) = (change.metadata().collection, change.key());
                if self.groups().any(|group| group as u8 == key[0]) {
                    state.insert((partition, collection, key.into()), change.value().into());
                }
            });
        }
        state
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seqnos = Vec::from_iter((0..PARTITIONS).map(|id| self.checker.seqno(id)));
        write!(f, "at seqnos {seqnos:?}, rounds {:?}", self.ended_rounds)
    }
}
