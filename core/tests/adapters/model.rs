//! Random work on a feed and on a map, which must agree.

use std::collections::BTreeMap;

use fastrand::Rng;
use seqfeed::{Config, Durability, Edit, Metadata, Op, Request, Seqno, partition_of};

use crate::support::adapter::Options;
use crate::support::*;

const TABLES: [Definition; 3] = [USERS, ORDERS, NOTES];

#[derive(Clone, Copy)]
pub struct Workload {
    pub attach: fn(&Place, Options) -> Attached,
    /// A small one makes small chunks, so that scans stop and go on often.
    pub memory_budget_bytes: usize,
    pub keys: u32,
    /// In the largest transactions.
    pub most_edits: usize,
}

impl Workload {
    fn attach(&self, place: &Place, partitions: u16) -> Attached {
        // No view expires, however slow the machine is.
        let config = (Config::new().partitions(partitions)).view_timeout(std::time::Duration::MAX);
        let options = Options::new(config.memory_budget_bytes(self.memory_budget_bytes));
        (self.attach)(
            place,
            TABLES
                .into_iter()
                .fold(options.verify(true).divide_sizes(8), Options::table),
        )
    }
}

#[derive(Clone)]
struct Model {
    newest: BTreeMap<(u32, Vec<u8>), Seen>,
    highs: Vec<u64>,
    collections: [u32; 3],
}

pub struct Run {
    workload: Workload,
    rng: Rng,
    noise: Vec<u8>,
    pub feed: Attached,
    place: Place,
    model: Model,
}

impl Run {
    pub fn new(workload: Workload, seed: u64, partitions: u16) -> Self {
        let (mut rng, place) = (Rng::with_seed(seed), Place::default());
        let feed = workload.attach(&place, partitions);
        let collections = TABLES.map(|table| id_of(&feed, table));
        let mut run = Self {
            noise: (0..1 << 16).map(|_| rng.u8(..)).collect(),
            rng,
            feed,
            place,
            workload,
            model: Model {
                newest: BTreeMap::new(),
                // Each partition begins with the announcements of two tables.
                highs: vec![2; partitions.into()],
                collections,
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
        let feed = self.workload.attach(&self.place, partitions);
        Self { feed, ..self }
    }

    pub fn transact(&mut self, edits: usize, commit: bool) {
        let (partitions, rng) = (self.partitions(), &mut self.rng);
        let before = (!commit).then(|| self.model.clone());
        let mut txn = self.feed.begin_write().unwrap();
        if rng.u8(..8) > 0 {
            txn.set_durability(Durability::Buffered);
        }
        let mut tables = TABLES.map(|table| txn.open_table(table).unwrap());
        for _ in 0..edits {
            let which = rng.usize(..TABLES.len());
            let (table, collection) = (&mut tables[which], self.model.collections[which]);
            let key = match rng.u32(..self.workload.keys) {
                0..4 => Vec::new(),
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
                20.. if op.is_tombstone() => rng.usize(..2) * 40,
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

            let name = (collection, key.clone());
            let held = (self.model.newest.get(&name)).filter(|seen| seen.op == Op::Put);
            assert_eq!(value_in(table, &key).as_ref(), held.map(|seen| &seen.value));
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
            metadata.collection = collection;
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
        #[allow(clippy::drop_non_drop, reason = "only redb's tables have a `Drop`")]
        drop(tables);
        match before {
            None => txn.commit().unwrap(),
            Some(before) => self.model = before,
        }
    }

    pub fn purge(&mut self) {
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

    fn drop_and_create_notes(&mut self) {
        let Model {
            newest,
            highs,
            collections: [.., notes],
        } = &mut self.model;
        self.feed.drop_table(NOTES).unwrap();
        newest.retain(|(collection, _), _| collection != notes);
        let dropped = std::mem::replace(notes, self.feed.create_table(NOTES).unwrap());
        assert_ne!(*notes, dropped);
        highs.iter_mut().for_each(|high| *high += 2);
    }

    /// What a backfill of each partition in turn must give.
    pub fn expected(&self) -> Vec<Seen> {
        let mut changes = Vec::from_iter(self.model.newest.values().cloned());
        changes.sort_by_key(|seen| (seen.partition, seen.seqno));
        changes
    }

    pub fn check(&self) {
        let (mut seen, _) = read(&self.feed, Request::from_start().include_buffered());
        // Stable, so that each partition's changes stay in the order in which they came.
        seen.sort_by_key(|seen| seen.partition);
        assert_same(&seen, &self.expected());
        for (table, collection) in TABLES.into_iter().zip(self.model.collections) {
            let mut rows = applied(&seen, collection);
            rows.retain(|key, _| TABLES_HOLD_THE_EMPTY_KEY || !key.is_empty());
            assert!(plain_rows(self.feed.database(), table) == rows);
        }
    }
}

pub fn assert_same(seen: &[Seen], expected: &[Seen]) {
    for (seen, expected) in seen.iter().zip(expected) {
        assert_eq!(seen, expected);
    }
    assert_eq!(seen.len(), expected.len());
}

pub fn compare(workload: Workload, seed: u64, partitions: u16) {
    println!("seed {seed}");
    let mut run = Run::new(workload, seed, partitions);
    for step in 1..=150 {
        match run.rng.u8(..50) {
            0 => run = run.reopen(),
            1 => run.drop_and_create_notes(),
            2..5 => run.purge(),
            5..7 => run.transact(workload.most_edits / 5, false),
            7..9 => run.transact(workload.most_edits, true),
            size => run.transact(usize::from(size) * 3, true),
        }
        if step % 10 == 0 {
            run.check();
        }
    }
    run.reopen().check();
}
