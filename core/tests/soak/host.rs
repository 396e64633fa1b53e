//! The writers. Any of them may write to any partition, under that partition's lock.

use std::sync::{Condvar, Mutex};
use std::thread;

use fastrand::Rng;
use seqfeed::{Durability, Edit, Op, Partition, PartitionId, Seqno, Store};

use crate::Round;
use crate::data::{self, Family, KEYS_PER_FAMILY, PARTITIONS, Tally};
use crate::paths::Path;
use crate::support::{DEADLINE, in_collection};
use crate::watchdog::Status;

/// Each writer's work in a round. Stalled subscribers hear of each stride.
const STRIDES: usize = 12;
const TRANSACTIONS_PER_STRIDE: usize = 25;

/// The checksum of each key's value in one partition, or zero.
#[derive(Clone, Copy, Default)]
struct Seals([[u32; KEYS_PER_FAMILY as usize]; Family::ALL.len()]);

#[derive(Default)]
pub struct Host([Mutex<Seals>; PARTITIONS as usize]);

/// One transaction's changes.
struct Draft {
    partition: PartitionId,
    seals: Seals,
    edits: Vec<(Family, Op, Vec<u8>, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Published(Durability),
    Aborted,
    Dropped { committed: bool },
}

impl Host {
    pub fn write(&self, round: &Round<'_>, mut rng: Rng, status: &Status) {
        // A calm round lets readers keep up, and so race with the writers in memory.
        let is_calm = !round.number.is_multiple_of(2);
        for _ in 0..STRIDES {
            for _ in 0..TRANSACTIONS_PER_STRIDE {
                self.write_once(round, &mut rng, is_calm, status);
                if is_calm {
                    thread::yield_now();
                }
            }
            round.progress.stride();
        }
        if round.progress.finish() {
            status.set("ending the round");
            (0..PARTITIONS).for_each(|id| self.end_round(round, id));
        }
    }

    fn write_once(&self, round: &Round<'_>, rng: &mut Rng, is_calm: bool, status: &Status) {
        let id = rng.u16(..PARTITIONS);
        let partition = round.engine.partition(id).unwrap();
        let outcome = match rng.u8(..200) {
            0 => Outcome::Dropped {
                committed: rng.bool(),
            },
            1..10 => Outcome::Aborted,
            10..60 => Outcome::Published(Durability::Buffered),
            _ => Outcome::Published(Durability::Synced),
        };
        status.set(format_args!("in partition {id}, to be {outcome:?}"));
        {
            let mut seals = self.0[usize::from(id)].lock().unwrap();
            let draft = Draft::random(id, *seals, rng, is_calm, round.number - 1);
            if draft.run(round, &partition, outcome, rng.u64(..3)) {
                *seals = draft.seals;
            }
            if rng.u8(..) == 0 {
                round.engine.purge(id, Seqno::MAX).unwrap();
            }
        }
        if rng.u8(..8) == 0 {
            let point = partition.sync_point();
            round.store.sync().unwrap();
            point.mark_durable();
        }
        let stats = round.engine.stats();
        assert!(stats.log_bytes <= data::BUDGET_BYTES as u64, "{stats:?}");
        assert!(
            2 * stats.pinned_bytes <= data::BUDGET_BYTES as u64,
            "{stats:?}"
        );
    }

    fn end_round(&self, round: &Round<'_>, id: PartitionId) {
        let seals = self.0[usize::from(id)].lock().unwrap();
        let mut draft = Draft::new(id, *seals);
        for family in Family::ALL {
            draft.tally(family, round.number);
        }
        let partition = round.engine.partition(id).unwrap();
        draft.run(round, &partition, Outcome::Published(Durability::Synced), 0);
    }
}

impl Draft {
    fn new(partition: PartitionId, seals: Seals) -> Self {
        Self {
            partition,
            seals,
            edits: Vec::new(),
        }
    }

    fn random(id: PartitionId, seals: Seals, rng: &mut Rng, is_calm: bool, ended: u32) -> Self {
        let mut draft = Self::new(id, seals);
        let (changes, value_bytes) = match rng.u16(..if is_calm { 800 } else { 100 }) {
            0 => (1, data::TRANSACTION_LIMIT_BYTES),
            1 => (24, data::SEGMENT_BYTES),
            2..16 => (1, rng.usize(data::SEGMENT_BYTES..5 * data::SEGMENT_BYTES)),
            16..24 => (20, 300),
            _ => (rng.usize(1..4), rng.usize(..200)),
        };
        for _ in 0..changes {
            let family = rng.choice(Family::ALL).unwrap();
            let index = rng.u8(..KEYS_PER_FAMILY);
            let key = family.key(index);
            let (op, value, seal) = if rng.u8(..6) == 0 {
                (Op::Delete, Vec::new(), 0)
            } else {
                let body = rng.u64(..).to_be_bytes().repeat(1 + value_bytes / 8);
                let value = data::seal(id, &key, body);
                let seal = data::seal_of(&value);
                (Op::Put, value, seal)
            };
            draft.seals.0[family as usize][usize::from(index)] = seal;
            draft.edits.push((family, op, key, value));
        }
        for family in Family::ALL {
            if draft.edits.iter().any(|edit| edit.0 == family) {
                draft.tally(family, ended);
            }
        }
        draft
    }

    fn tally(&mut self, family: Family, ended_round: u32) {
        let seals = self.seals.0[family as usize];
        let sum = seals.into_iter().fold(0, u32::wrapping_add);
        let key = family.tally_key();
        let value = data::seal(self.partition, &key, Tally { sum, ended_round }.to_body());
        self.edits.push((family, Op::Put, key, value));
    }

    /// Leaves `gap` seqnos unused before each change. Returns whether the store has the changes.
    fn run(&self, round: &Round<'_>, partition: &Partition, outcome: Outcome, gap: u64) -> bool {
        let mut transaction = partition.begin().unwrap();
        let changes = Vec::from_iter(self.edits.iter().map(|(family, op, key, value)| {
            let edit = in_collection(family.collection(), Edit::new(*op, key, value));
            let seqno = Seqno(transaction.last_seqno().0 + 1 + gap);
            transaction.stage_at(seqno, edit).unwrap();
            edit.at(seqno)
        }));
        let commit = |durability| round.store.commit(self.partition, &changes, durability);
        match outcome {
            Outcome::Published(durability) => {
                commit(durability);
                transaction.publish(durability);
                round.paths.take(Path::Transaction);
                true
            }
            Outcome::Aborted => {
                transaction.abort();
                false
            }
            Outcome::Dropped { committed } => {
                if committed {
                    commit(Durability::Buffered);
                }
                drop(transaction);
                partition.wait_for_recovery(2 * DEADLINE).unwrap();
                round.paths.take(Path::Recovery);
                committed
            }
        }
    }
}

/// How far a round's writers have got.
pub struct Progress {
    /// Strides made, and writers still at work.
    state: Mutex<(usize, usize)>,
    moved: Condvar,
}

impl Progress {
    pub fn new(writers: usize) -> Self {
        Self {
            state: Mutex::new((0, writers)),
            moved: Condvar::new(),
        }
    }

    /// Waits for more writing, so a reader that held up the writers would wait for ever.
    pub fn stall(&self, strides: usize) {
        let state = self.state.lock().unwrap();
        let until = state.0 + strides;
        let is_early = |&mut (made, writers): &mut (usize, usize)| made < until && writers > 0;
        drop(self.moved.wait_while(state, is_early).unwrap());
    }

    fn stride(&self) {
        self.state.lock().unwrap().0 += 1;
        self.moved.notify_all();
    }

    /// Returns whether this was the last writer.
    fn finish(&self) -> bool {
        let mut state = self.state.lock().unwrap();
        state.1 -= 1;
        self.moved.notify_all();
        state.1 == 0
    }
}
