//! The `log` target, which drives the log's unsafe code through the public API, under a budget of a
//! few segments. Transactions on several partitions overlap, abort and are dropped, while readers
//! lag and hold batches. Each batch must agree with a plain list of what was published, and must
//! not change while it is held. There is one thread: the loom models cover the races.

mod reader;

use std::sync::LazyLock;
use std::time::Instant;

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Change, Config, Durability, Edit, Engine, Metadata, Op, Partition, Seqno, Stepper, Store,
    Transaction,
};

use self::reader::{HeldBatch, Reader};
use crate::node::{self, KEYS, MAX_STEPS};
use crate::{Choices, Milestones};

const PARTITIONS: u16 = 3;
/// The size of a segment, under each of the budgets here.
const SEGMENT_BYTES: usize = 1024;
const MAX_READERS: usize = 4;
const MAX_HELD_BATCHES: usize = 32;

/// Each value is a slice of this, so that bytes from another record show.
static VALUES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 16 << 10];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// What has been published in one partition.
#[derive(Default)]
struct Published {
    changes: Vec<Change<'static>>,
    /// The last seqno of each transaction.
    ends: Vec<Seqno>,
}

struct OpenTransaction<'a> {
    transaction: Transaction<'a>,
    changes: Vec<Change<'static>>,
}

struct LogRun<'a> {
    store: &'a MemoryStore,
    engine: &'a Engine,
    partitions: &'a [Partition],
    stepper: Stepper<'a>,
    now: Instant,
    open: [Option<OpenTransaction<'a>>; PARTITIONS as usize],
    published: [Published; PARTITIONS as usize],
    /// How many changes have been staged.
    staged: usize,
    readers: Vec<Reader>,
    held: Vec<HeldBatch>,
    reached: Milestones,
}

pub fn run(input: &[u8]) -> Milestones {
    let (mut choices, store) = (Choices::new(input), MemoryStore::new());
    let budget_bytes = SEGMENT_BYTES * choices.pick(&[6, 8, 16, 64]);
    let config = Config::new()
        .partitions(PARTITIONS)
        .memory_budget_bytes(budget_bytes)
        .seed(1);
    let (engine, mut background) = Engine::open_unthreaded(store.clone(), config).unwrap();
    let partitions = Vec::from_iter((0..PARTITIONS).map(|id| engine.partition(id).unwrap()));
    let mut run = LogRun {
        store: &store,
        engine: &engine,
        partitions: &partitions,
        stepper: background.stepper(),
        now: Instant::now(),
        open: Default::default(),
        published: Default::default(),
        staged: 0,
        readers: vec![Reader::new(&engine, false, false, &Default::default())],
        held: Vec::new(),
        reached: Milestones::new(),
    };
    while !choices.is_exhausted() {
        run.act(&mut choices);
        assert!(engine.stats().log_bytes <= budget_bytes as u64);
    }
    let (held, mut reached) = run.finish();
    let stats = engine.stats();
    assert!(!held.is_empty() || stats.pinned_bytes == 0);
    reached.extend((stats.holes > 0).then_some("hole"));
    reached.extend((stats.holes == 0 && stats.backfills > 0).then_some("eviction"));
    reached.extend((stats.pinned_bytes > 0).then_some("pin that outlives the engine"));
    drop((partitions, background, engine));
    held.iter().for_each(HeldBatch::check);
    reached
}

impl LogRun<'_> {
    fn act(&mut self, choices: &mut Choices<'_>) {
        let action = choices.below(64);
        let id = choices.pick(&[0, 0, 1, 2]);
        match action {
            ..18 => self.stage(choices, id),
            18..26 => self.publish(id, Durability::Synced),
            26..30 => self.publish(id, Durability::Buffered),
            30..33 => self.abort(id),
            33..49 => {
                let index = choices.below(self.readers.len());
                self.read(index, choices.one_in(2));
            }
            49..53 => _ = self.stepper.step(self.now),
            53..58 if !self.held.is_empty() => {
                let index = choices.below(self.held.len());
                self.held.swap_remove(index).check();
            }
            58 | 59 => self.sync(id),
            60 | 61 => self.subscribe(choices),
            62 => self.drop_transaction(id, choices.one_in(2)),
            63 if choices.one_in(4) => self.delete(id),
            _ => {}
        }
    }

    fn stage(&mut self, choices: &mut Choices<'_>, id: usize) {
        let partition = &self.partitions[id];
        let open = self.open[id].get_or_insert_with(|| OpenTransaction {
            transaction: partition.begin().unwrap(),
            changes: Vec::new(),
        });
        let len = match choices.below(32) {
            ..16 => choices.below(64),
            16..28 => choices.below(256) * 2,
            // These records about fill a segment.
            28..31 => SEGMENT_BYTES - choices.below(64),
            _ => choices.below(32) * 256,
        };
        self.staged += 1;
        let value = &VALUES[self.staged % 4096..][..len];
        let mut metadata = Metadata::default();
        metadata.cas = choices.pick(&[0, 0, self.staged as u64]);
        let op = choices.pick(&[Op::Put, Op::Put, Op::Delete, Op::Expire]);
        let edit = Edit::new(op, choices.pick(&KEYS), value).with_metadata(metadata);
        let seqno = Seqno(open.transaction.last_seqno().0 + choices.pick(&[1, 1, 1, 3]));
        open.transaction.stage_at(seqno, edit).unwrap();
        open.changes.push(edit.at(seqno));
    }

    fn commit(&mut self, id: usize, changes: Vec<Change<'static>>, durability: Durability) {
        self.store.commit(id as u16, &changes, durability);
        let published = &mut self.published[id];
        published.ends.extend(changes.last().map(Change::seqno));
        published.changes.extend(changes);
    }

    fn publish(&mut self, id: usize, durability: Durability) {
        if let Some(open) = self.open[id].take() {
            self.commit(id, open.changes, durability);
            open.transaction.publish(durability);
        }
    }

    fn abort(&mut self, id: usize) {
        if let Some(open) = self.open[id].take() {
            let bytes: usize = open.changes.iter().map(|change| change.value().len()).sum();
            open.transaction.abort();
            self.reached.insert(match bytes > SEGMENT_BYTES {
                true => "abort across segments",
                false => "abort",
            });
        }
    }

    /// Drops a transaction unresolved, as a host does whose commit is in doubt.
    fn drop_transaction(&mut self, id: usize, is_committed: bool) {
        if let Some(open) = self.open[id].take() {
            if is_committed {
                self.commit(id, open.changes, Durability::Synced);
            }
            drop(open.transaction);
            node::run_until_idle(&mut self.stepper, self.now);
            self.reached.insert("recovery");
        }
    }

    fn sync(&self, id: usize) {
        let point = self.partitions[id].sync_point();
        self.store.sync().unwrap();
        point.mark_durable();
    }

    /// Deletes a partition and creates it again. The readers start over, but batches stay held.
    fn delete(&mut self, id: usize) {
        self.abort(id);
        self.engine.delete_partition(id as u16).unwrap();
        self.engine.create_partition(id as u16).unwrap();
        self.published[id] = Published::default();
        self.readers = vec![Reader::new(self.engine, false, false, &self.published)];
        self.reached.insert("deletion");
    }

    fn subscribe(&mut self, choices: &mut Choices<'_>) {
        if self.readers.len() == MAX_READERS {
            self.readers.swap_remove(choices.below(MAX_READERS));
        }
        let (is_from_now, sees_buffered) = (choices.one_in(2), choices.one_in(2));
        let reader = Reader::new(self.engine, is_from_now, sees_buffered, &self.published);
        self.readers.push(reader);
    }

    /// Returns whether the reader got a batch.
    fn read(&mut self, index: usize, holds: bool) -> bool {
        let Some(batch) = self.readers[index].next(self.partitions, &self.published) else {
            return false;
        };
        self.reached.insert(batch.milestone());
        if holds && self.held.len() < MAX_HELD_BATCHES {
            self.held.push(batch);
        }
        true
    }

    /// Has every reader catch up. Returns the batches that are still held.
    fn finish(mut self) -> (Vec<HeldBatch>, Milestones) {
        for id in 0..PARTITIONS.into() {
            self.publish(id, Durability::Buffered);
            self.sync(id);
        }
        for index in 0..self.readers.len() {
            let is_idle =
                (0..MAX_STEPS).any(|_| !self.read(index, false) && !self.stepper.step(self.now));
            assert!(is_idle, "a reader's batches never end");
            self.readers[index].assert_caught_up(&self.published);
        }
        (self.held, self.reached)
    }
}
