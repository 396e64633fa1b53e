//! One reader's copy of the data, and the checks on each batch that it gets.

use std::fmt;

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Batch, Event, PartitionId, Request, Subscription};

use crate::data::{self, Family, PARTITIONS, Tally};
use crate::paths::{Path, Paths};
use crate::support::{Mirror, State};

pub struct Reader {
    /// It checks the order of the seqnos.
    mirror: Mirror,
    only: Option<Family>,
    /// The last round that it has all of, in each partition.
    ended_rounds: [u32; PARTITIONS as usize],
}

impl Reader {
    pub fn new(only: Option<Family>) -> Self {
        Self {
            mirror: Mirror::default(),
            only,
            ended_rounds: Default::default(),
        }
    }

    pub fn forget_all(&mut self) {
        *self = Self::new(self.only);
    }

    /// To go on from where it is.
    pub fn request(&self) -> Request {
        let request = Request::from_positions(self.mirror.positions.clone());
        self.only.iter().fold(request, |all, only| only.filter(all))
    }

    pub fn has_all_of(&self, round: u32) -> bool {
        self.ended_rounds.iter().all(|&ended| ended == round)
    }

    /// Gives a batch back, once it is applied.
    pub fn take(&mut self, feed: &mut Subscription, event: Event, paths: &Paths) -> Option<Batch> {
        match event {
            Event::Batch(batch) => {
                self.apply(&batch, paths);
                Some(batch)
            }
            Event::Rollback(rollback) => {
                paths.take(Path::Rollback);
                self.ended_rounds[usize::from(rollback.partition())] = 0;
                self.mirror.handle(feed, event);
                None
            }
            other => panic!("an endless stream gave {other:?}"),
        }
    }

    pub fn assert_equal_to(&self, store: &MemoryStore) {
        let (ours, theirs) = (&self.mirror.state, self.share_of(store));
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
        self.mirror.apply(batch);
        if batch.is_consistent() {
            let ended = self.families().map(|family| self.check(partition, family));
            self.ended_rounds[usize::from(partition)] = ended.min().unwrap();
            paths.take(Path::ConsistentPoint);
        }
    }

    /// Returns the round that the family's tally ends.
    fn check(&self, partition: PartitionId, family: Family) -> u32 {
        let state = &self.mirror.state;
        let tally = state.get(&(partition, family.collection(), family.tally_key()));
        let tally = tally.map_or_else(Tally::default, |value| Tally::from_value(value));
        let values = state.range(family.range(partition));
        let sum = values.fold(0_u32, |sum, (_, value)| {
            sum.wrapping_add(data::seal_of(value))
        });
        assert_eq!(
            sum, tally.sum,
            "{self}: partition {partition} never held these {family:?} keys together"
        );
        tally.ended_round
    }

    fn families(&self) -> impl Iterator<Item = Family> {
        let is_wanted = |&family: &Family| self.only.is_none_or(|only| only == family);
        Family::ALL.into_iter().filter(is_wanted)
    }

    fn share_of(&self, store: &MemoryStore) -> State {
        let mut state = State::new();
        for partition in 0..PARTITIONS {
            store.for_each(partition, |change| {
                let (collection, key) = (change.metadata().collection, change.key());
                if self.families().any(|family| family as u8 == key[0]) {
                    state.insert((partition, collection, key.into()), change.value().into());
                }
            });
        }
        state
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seqnos = Vec::from_iter((0..PARTITIONS).map(|id| self.mirror.seqno(id)));
        write!(f, "at seqnos {seqnos:?}, rounds {:?}", self.ended_rounds)
    }
}
