//! Random work on a feed and on a map, which must agree.

use std::collections::BTreeMap;

use fastrand::Rng;
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Durability, Edit, Event, Metadata, Op, Request, Seqno, partition_of};

use crate::disk::Disk;
use crate::support::*;

const TABLES: [(Definition, u32); 3] = [(USERS, 0), (ORDERS, 8), (NOTES, 9)];
const KEYS: u32 = 1500;

#[derive(Clone)]
struct Model {
    newest: BTreeMap<(u32, Vec<u8>), Seen>,
    highs: Vec<u64>,
}

impl Model {
    fn snapshot(&self) -> Vec<Seen> {
        let mut changes = Vec::from_iter(self.newest.values().cloned());
        changes.sort_by_key(|seen| (seen.partition, seen.seqno));
        changes
    }
}

struct Run {
    rng: Rng,
    noise: Vec<u8>,
    disk: Disk,
    feed: RedbFeed,
    model: Model,
}

fn attach(disk: &Disk, partitions: u16) -> RedbFeed {
    // A small budget makes small chunks, so scans stop and go on inside blocks.
    let config = Config::new().partitions(partitions);
    let options = Options::new(config.memory_budget_bytes(1 << 20));
    let options = options.table(USERS).table(ORDERS).table(NOTES);
    RedbFeed::attach(disk.open(), options.verify(true)).unwrap()
}

impl Run {
    fn new(seed: u64, partitions: u16) -> Self {
        let (mut rng, disk) = (Rng::with_seed(seed), Disk::default());
        let mut run = Self {
            noise: (0..1 << 16).map(|_| rng.u8(..)).collect(),
            rng,
            feed: attach(&disk, partitions),
            disk,
            model: Model {
                newest: BTreeMap::new(),
                // Each partition begins with the announcements of two tables.
                highs: vec![2; partitions.into()],
            },
        };
        // From here on the log lacks the start of every partition, so each read is a backfill.
        run.transact(50 * usize::from(partitions), true);
        run.reopen()
    }

    fn partitions(&self) -> u16 {
        self.model.highs.len() as u16
    }

    fn reopen(self) -> Self {
        let partitions = self.partitions();
        self.feed.close().unwrap();
        let feed = attach(&self.disk, partitions);
        Self { feed, ..self }
    }

    fn transact(&mut self, edits: usize, commit: bool) {
        let (partitions, rng) = (self.partitions(), &mut self.rng);
        let before = (!commit).then(|| self.model.clone());
        let mut txn = self.feed.begin_write().unwrap();
        if rng.u8(..8) > 0 {
            txn.set_durability(Durability::Buffered);
        }
        let mut tables = TABLES.map(|(table, id)| (txn.open_table(table).unwrap(), id));
        for _ in 0..edits {
            let (table, collection) = &mut tables[rng.usize(..TABLES.len())];
            let key = match rng.u32(..KEYS) {
                0 => Vec::new(),
                hot if hot % 4 == 0 => key(hot % 32),
                number => key(number),
            };
            let op = match rng.u8(..10) {
                0 => Op::Delete,
                1 => Op::Expire,
                _ => Op::Put,
            };
            let len = match rng.u8(..100) {
                0 => rng.usize(1025..40_000),
                1..10 => 0,
                _ if op.is_tombstone() => 0,
                10..20 => rng.usize(1022..1028),
                _ => rng.usize(..1000),
            };
            let value = &self.noise[rng.usize(..20_000)..][..len];
            let mut metadata = Metadata::default();
            if rng.bool() {
                (metadata.cas, metadata.revision) = (rng.u64(..), rng.u64(..));
                (metadata.flags, metadata.expiry) = (rng.u32(..), rng.u32(..));
                (metadata.datatype, metadata.collection) = (rng.u8(..), rng.u32(..));
            }

            let name = (*collection, key.clone());
            let held = (self.model.newest.get(&name)).filter(|seen| seen.op == Op::Put);
            let stored = table.get(&key).unwrap().map(|row| row.value().to_vec());
            assert_eq!(stored.as_ref(), held.map(|seen| &seen.value));
            let edit = Edit::new(op, &key, value).with_metadata(metadata);
            let seqno = table.apply(edit).unwrap();
            if op.is_tombstone() && held.is_none() {
                assert_eq!(seqno, None);
                continue;
            }
            let partition = partition_of(&key, partitions);
            let high = &mut self.model.highs[usize::from(partition)];
            *high += 1;
            assert_eq!(seqno, Some(Seqno(*high)));
            metadata.collection = *collection;
            let seen = Seen {
                partition,
                seqno: Seqno(*high),
                op,
                key,
                value: value.to_vec(),
                metadata,
            };
            self.model.newest.insert(name, seen);
        }
        drop(tables);
        match before {
            None => txn.commit().unwrap(),
            Some(before) => self.model = before,
        }
    }

    fn purge(&mut self) {
        let partition = self.rng.u16(..self.partitions());
        let through = Seqno(self.rng.u64(..=self.model.highs[usize::from(partition)]));
        self.feed.sync().unwrap();
        let purged = self.feed.engine().purge(partition, through).unwrap();
        self.model.newest.retain(|_, seen| {
            let goes = seen.partition == partition && seen.op != Op::Put && seen.seqno <= through;
            assert!(!goes || seen.seqno <= purged);
            !goes
        });
    }

    fn check(&self) {
        let (mut seen, _) = read(&self.feed, Request::from_start().include_buffered());
        // Stable, so that each partition's changes stay in the order in which they came.
        seen.sort_by_key(|seen| seen.partition);
        assert_same(&seen, &self.model.snapshot());
        for (table, collection) in TABLES {
            assert!(plain_rows(self.feed.database(), table) == applied(&seen, collection));
        }
    }
}

fn assert_same(seen: &[Seen], expected: &[Seen]) {
    for (seen, expected) in seen.iter().zip(expected) {
        assert_eq!(seen, expected);
    }
    assert_eq!(seen.len(), expected.len());
}

fn compare(seed: u64, partitions: u16) {
    println!("seed {seed}");
    let mut run = Run::new(seed, partitions);
    for step in 1..=150 {
        match run.rng.u8(..50) {
            0 => run = run.reopen(),
            1..4 => run.purge(),
            4..6 => run.transact(1000, false),
            6..8 => run.transact(5000, true),
            size => run.transact(usize::from(size) * 3, true),
        }
        if step % 10 == 0 {
            run.check();
        }
    }
    run.reopen().check();
}

#[test]
fn one_partition_agrees_with_a_map() {
    compare(1, 1);
}

#[test]
fn several_partitions_agree_with_a_map() {
    compare(2, 7);
}

#[test]
fn many_partitions_agree_with_a_map() {
    compare(6, 200);
}

#[test]
fn many_small_commits_agree_with_a_map() {
    let mut run = Run::new(3, 3);
    for _ in 0..4 {
        (0..700).for_each(|_| run.transact(2, true));
        run.check();
    }
}

#[test]
fn an_abort_undoes_a_fold_inside_its_transaction() {
    let mut run = Run::new(4, 2);
    run.transact(12_000, false);
    run.transact(100, true);
    run.check();
}

#[test]
fn a_view_stays_fixed_under_writes_folds_and_purges() {
    let mut run = Run::new(5, 1);
    run.transact(2000, true);
    let expected = run.model.snapshot();
    let request = Request::from_start().include_buffered().until_now();
    let mut subscription = run.feed.engine().subscribe(request).unwrap();
    let Some(Event::Batch(first)) = next(&mut subscription) else {
        panic!("there are changes to read");
    };
    assert!(!first.is_consistent());

    run.transact(12_000, true);
    run.purge();
    let seen = Vec::from_iter(seen_in(&first).chain(drain(&mut subscription)));
    assert_same(&seen, &expected);
    run.check();
}
