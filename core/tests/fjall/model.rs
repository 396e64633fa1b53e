//! Random work on a feed and on a map, which must agree.

use std::collections::BTreeMap;

use fastrand::Rng;
use fjall::KeyspaceCreateOptions;
use seqfeed::stores::fjall::{FjallFeed, Options};
use seqfeed::{Config, Durability, Edit, Metadata, Op, Request, Seqno, partition_of};

use crate::support::*;

const TABLES: [&str; 3] = [USERS, ORDERS, NOTES];

#[derive(Clone)]
struct Model {
    newest: BTreeMap<(u32, Vec<u8>), Seen>,
    highs: Vec<u64>,
    collections: [u32; 3],
}

struct Run {
    rng: Rng,
    feed: FjallFeed,
    model: Model,
    folder: Folder,
}

fn attach(folder: &Folder, partitions: u16) -> FjallFeed {
    let db = folder.open();
    // Small memtables, so that flushes and compactions run meanwhile.
    for name in [USERS, "seqfeed.records"] {
        let small = || KeyspaceCreateOptions::default().max_memtable_size(512 << 10);
        db.keyspace(name, small).unwrap();
    }
    let config = Config::new().partitions(partitions);
    let options = Options::new(config.memory_budget_bytes(256 << 10)).verify(true);
    FjallFeed::attach(db, TABLES.into_iter().fold(options, Options::table)).unwrap()
}

impl Run {
    fn new(seed: u64, partitions: u16) -> Self {
        let folder = Folder::new();
        let mut run = Self {
            rng: Rng::with_seed(seed),
            feed: attach(&folder, partitions),
            model: Model {
                newest: BTreeMap::new(),
                // Each partition begins with the announcements of two tables.
                highs: vec![2; partitions.into()],
                collections: [0, 8, 9],
            },
            folder,
        };
        // From here on the log lacks the start of every partition, so each read is a backfill.
        run.transact(30 * usize::from(partitions), true);
        run.reopen()
    }

    fn partitions(&self) -> u16 {
        self.model.highs.len() as u16
    }

    fn reopen(self) -> Self {
        let partitions = self.partitions();
        self.feed.close().unwrap();
        let feed = attach(&self.folder, partitions);
        Self { feed, ..self }
    }

    fn transact(&mut self, edits: usize, commit: bool) {
        let (partitions, rng) = (self.partitions(), &mut self.rng);
        let before = (!commit).then(|| self.model.clone());
        let mut txn = self.feed.begin_write().unwrap();
        if rng.u8(..8) > 0 {
            txn.set_durability(Durability::Buffered);
        }
        for _ in 0..edits {
            let which = rng.usize(..TABLES.len());
            let mut table = txn.open_table(TABLES[which]).unwrap();
            let key = match rng.u32(..400) {
                0..4 => Vec::new(),
                hot if hot % 4 == 0 => key(hot % 16),
                number => key(number),
            };
            let op = [Op::Delete, Op::Expire]
                .get(rng.usize(..8))
                .map_or(Op::Put, |&op| op);
            let len = [0, 1024, 1025, 9000]
                .get(rng.usize(..30))
                .map_or(40, |&len| len);
            let value = vec![rng.u8(..); len];
            let mut metadata = Metadata::default();
            if rng.bool() {
                (metadata.cas, metadata.expiry) = (rng.u64(..), rng.u32(..));
            }
            metadata.collection = self.model.collections[which];

            let name = (metadata.collection, key.clone());
            let held = (self.model.newest.get(&name)).filter(|seen| seen.op == Op::Put);
            let stored = table.get(&key).unwrap();
            assert_eq!(stored.as_deref(), held.map(|seen| &seen.value[..]));
            let edit = Edit::new(op, &key, &value).with_metadata(metadata);
            let seqno = table.apply(edit).unwrap();
            if op.is_tombstone() && held.is_none() {
                assert_eq!(seqno, None);
                continue;
            }
            let partition = partition_of(&key, partitions);
            let high = &mut self.model.highs[usize::from(partition)];
            *high += 1;
            assert_eq!(seqno, Some(Seqno(*high)));
            let seqno = Seqno(*high);
            self.model.newest.insert(
                name,
                Seen {
                    partition,
                    seqno,
                    op,
                    key,
                    value,
                    metadata,
                },
            );
        }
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

    fn drop_and_create_notes(&mut self) {
        let Model {
            newest,
            highs,
            collections: [.., notes],
        } = &mut self.model;
        self.feed.drop_table(NOTES).unwrap();
        newest.retain(|(collection, _), _| collection != notes);
        *notes += 1;
        assert_eq!(self.feed.create_table(NOTES).unwrap(), *notes);
        highs.iter_mut().for_each(|high| *high += 2);
    }

    fn check(&self) {
        let (mut seen, _) = read(&self.feed, Request::from_start().include_buffered());
        // Stable, so that each partition's changes stay in the order in which they came.
        seen.sort_by_key(|seen| seen.partition);
        let mut expected = Vec::from_iter(self.model.newest.values());
        expected.sort_by_key(|seen| (seen.partition, seen.seqno));
        assert_eq!(seen.len(), expected.len());
        seen.iter()
            .zip(expected)
            .for_each(|(seen, expected)| assert_eq!(seen, expected));
        for (table, collection) in TABLES.into_iter().zip(self.model.collections) {
            let mut rows = applied(&seen, collection);
            rows.remove(&Vec::new());
            assert!(plain_rows(self.feed.database(), table) == rows);
        }
    }
}

fn compare(seed: u64, partitions: u16) {
    println!("seed {seed}");
    let mut run = Run::new(seed, partitions);
    for step in 1..=120 {
        match run.rng.u8(..40) {
            0 => run = run.reopen(),
            1 => run.drop_and_create_notes(),
            2..5 => run.purge(),
            5..7 => run.transact(200, false),
            7 => run.transact(1500, true),
            size => run.transact(usize::from(size) * 2, true),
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
fn many_partitions_agree_with_a_map() {
    compare(2, 37);
}
