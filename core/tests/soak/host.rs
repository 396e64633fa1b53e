//! The writer threads. Any of them may write to any partition, under that partition's lock. The
//! last writer to finish a round marks its end in every partition, for the readers to find.

use std::sync::Mutex;
use std::thread;

use fastrand::Rng;
use seqfeed::{Durability, Edit, Op, Partition, PartitionId, Seqno, Store};

use crate::Round;
use crate::data::{self, KEYS_PER_GROUP, KeyGroup, PARTITIONS, Summary};
use crate::paths::RarePath;
use crate::support::{DEADLINE, in_collection};
use crate::watchdog::ThreadStatus;

/// A writer's work in a round is divided into ticks, and stalled readers wait for a few of them.
const TICKS: usize = 12;
const TRANSACTIONS_PER_TICK: usize = 25;

/// The checksum of each key's value in one partition, or zero.
#[derive(Clone, Copy, Default)]
struct Checksums([[u32; KEYS_PER_GROUP as usize]; KeyGroup::ALL.len()]);

#[derive(Default)]
pub struct Host([Mutex<Checksums>; PARTITIONS as usize]);

/// One transaction's changes.
struct PlannedTxn {
    partition: PartitionId,
    checksums: Checksums,
    edits: Vec<(KeyGroup, Op, Vec<u8>, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TxnOutcome {
    Published(Durability),
    Aborted,
    Dropped { committed: bool },
}

impl Host {
    pub fn write(&self, round: &Round<'_>, mut rng: Rng, status: &ThreadStatus) {
        // A light round lets readers keep up, and so race with the writers in memory.
        let is_light = !round.number.is_multiple_of(2);
        for _ in 0..TICKS {
            for _ in 0..TRANSACTIONS_PER_TICK {
                self.write_once(round, &mut rng, is_light, status);
                if is_light {
                    thread::yield_now();
                }
            }
            round.progress.tick();
        }
        if round.progress.finish() {
            status.set("ending the round");
            (0..PARTITIONS).for_each(|id| self.end_round(round, id));
        }
    }

    fn write_once(&self, round: &Round<'_>, rng: &mut Rng, is_light: bool, status: &ThreadStatus) {
        let id = rng.u16(..PARTITIONS);
        let partition = round.engine.partition(id).unwrap();
        let outcome = match rng.u8(..200) {
            0 => TxnOutcome::Dropped {
                committed: rng.bool(),
            },
            1..10 => TxnOutcome::Aborted,
            10..60 => TxnOutcome::Published(Durability::Buffered),
            _ => TxnOutcome::Published(Durability::Synced),
        };
        status.set(format_args!("in partition {id}, to be {outcome:?}"));
        {
            let mut checksums = self.0[usize::from(id)].lock().unwrap();
            let plan = PlannedTxn::random(id, *checksums, rng, is_light, round.number - 1);
            if plan.run(round, &partition, outcome, rng.u64(..3)) {
                *checksums = plan.checksums;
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
        let budget = data::BUDGET_BYTES as u64;
        assert!(stats.log_bytes <= budget, "{stats:?}");
        assert!(2 * stats.pinned_bytes <= budget, "{stats:?}");
        assert!(
            2 * stats.pinned_bytes <= data::BUDGET_BYTES as u64,
            "{stats:?}"
        );
    }

    fn end_round(&self, round: &Round<'_>, id: PartitionId) {
        let checksums = self.0[usize::from(id)].lock().unwrap();
        let mut plan = PlannedTxn::new(id, *checksums);
        for group in KeyGroup::ALL {
            plan.add_summary(group, round.number);
        }
        let partition = round.engine.partition(id).unwrap();
        plan.run(
            round,
            &partition,
            TxnOutcome::Published(Durability::Synced),
            0,
        );
    }
}

impl PlannedTxn {
    fn new(partition: PartitionId, checksums: Checksums) -> Self {
        Self {
            partition,
            checksums,
            edits: Vec::new(),
        }
    }

    fn random(
        id: PartitionId,
        checksums: Checksums,
        rng: &mut Rng,
        is_light: bool,
        ended: u32,
    ) -> Self {
        let mut plan = Self::new(id, checksums);
        let (changes, value_bytes) = match rng.u16(..if is_light { 800 } else { 100 }) {
            0 => (1, data::TRANSACTION_LIMIT_BYTES),
            1 => (24, data::SEGMENT_BYTES),
            2..16 => (1, rng.usize(data::SEGMENT_BYTES..5 * data::SEGMENT_BYTES)),
            16..24 => (20, 300),
            _ => (rng.usize(1..4), rng.usize(..200)),
        };
        for _ in 0..changes {
            let group = rng.choice(KeyGroup::ALL).unwrap();
            let index = rng.u8(..KEYS_PER_GROUP);
            let key = group.key(index);
            let (op, value, checksum) = if rng.u8(..6) == 0 {
                (Op::Delete, Vec::new(), 0)
            } else {
                let body = rng.u64(..).to_be_bytes().repeat(1 + value_bytes / 8);
                let value = data::with_checksum(id, &key, body);
                let checksum = data::checksum_of(&value);
                (Op::Put, value, checksum)
            };
            plan.checksums.0[group as usize][usize::from(index)] = checksum;
            plan.edits.push((group, op, key, value));
        }
        for group in KeyGroup::ALL {
            if plan.edits.iter().any(|edit| edit.0 == group) {
                plan.add_summary(group, ended);
            }
        }
        plan
    }

    fn add_summary(&mut self, group: KeyGroup, ended_round: u32) {
        let checksums = self.checksums.0[group as usize];
        let sum = checksums.into_iter().fold(0, u32::wrapping_add);
        let key = group.summary_key();
        let value =
            data::with_checksum(self.partition, &key, Summary { sum, ended_round }.to_body());
        self.edits.push((group, Op::Put, key, value));
    }

    /// Leaves `gap` seqnos unused before each change. Returns whether the store has the changes.
    fn run(&self, round: &Round<'_>, partition: &Partition, outcome: TxnOutcome, gap: u64) -> bool {
        let mut transaction = partition.begin().unwrap();
        let changes = Vec::from_iter(self.edits.iter().map(|(group, op, key, value)| {
            let edit = in_collection(group.collection(), Edit::new(*op, key, value));
            let seqno = Seqno(transaction.last_seqno().0 + 1 + gap);
            transaction.stage_at(seqno, edit).unwrap();
            edit.at(seqno)
        }));
        let commit = |durability| round.store.commit(self.partition, &changes, durability);
        match outcome {
            TxnOutcome::Published(durability) => {
                commit(durability);
                transaction.publish(durability);
                round.paths.hit(RarePath::Transaction);
                true
            }
            TxnOutcome::Aborted => {
                transaction.abort();
                false
            }
            TxnOutcome::Dropped { committed } => {
                if committed {
                    commit(Durability::Buffered);
                }
                drop(transaction);
                partition.wait_for_recovery(2 * DEADLINE).unwrap();
                round.paths.hit(RarePath::Recovery);
                committed
            }
        }
    }
}
