//! The rounds that go through a real store: backfills, and commits to redb with and without a feed.
//! Both `versus` and the criterion benchmarks run them.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Durability, Edit, Engine, Event, Request};
use tempfile::TempDir;

use crate::feed::count;
use crate::workload::{KEY_BYTES, Size, Tally};

pub const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
pub const KEYS_PER_COMMIT: usize = 100;

/// A key, and the offset in `Commits::noise` at which its value starts.
type Row = ([u8; KEY_BYTES], u8);

/// Generates transactions of random keys, half of which are overwrites. The seed is fixed.
#[derive(Debug)]
struct Commits {
    random: fastrand::Rng,
    keys: u64,
    noise: Vec<u8>,
    size: Size,
}

impl Commits {
    fn new(size: Size) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let noise = (0..256 + size.value_bytes())
            .map(|_| random.u8(..))
            .collect();
        Self {
            random,
            keys: 0,
            noise,
            size,
        }
    }

    fn next(&mut self, rows: usize) -> Vec<Row> {
        let row = |index| {
            self.keys += u64::from(index % 2 == 0);
            let id = match index % 2 {
                0 => self.keys,
                _ => self.random.u64(1..=self.keys),
            };
            let key = fastrand::Rng::with_seed(id).u128(..).to_be_bytes();
            (key, self.random.u8(..))
        };
        (0..rows).map(row).collect()
    }

    fn edits<'a>(&'a self, rows: &'a [Row]) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let value = |start| &self.noise[usize::from(start)..][..self.size.value_bytes()];
        rows.iter()
            .map(move |(key, start)| (&key[..], value(*start)))
    }
}

enum CommitTarget {
    Plain(Database),
    WithFeed(RedbFeed),
}

/// A redb file that takes transactions of random keys, with no fsync.
pub struct RedbFile {
    target: CommitTarget,
    commits: Commits,
    folder: TempDir,
}

impl RedbFile {
    /// Creates a file with a feed of so many partitions, or with no feed.
    pub fn create(partitions: Option<u16>, size: Size) -> Result<Self> {
        Self::open(tempfile::tempdir()?, partitions, Commits::new(size))
    }

    fn open(folder: TempDir, partitions: Option<u16>, commits: Commits) -> Result<Self> {
        let database = Database::create(folder.path().join("bench.redb"))?;
        let target = match partitions {
            Some(partitions) => {
                let options = Options::new(Config::new().partitions(partitions)).table(TABLE);
                CommitTarget::WithFeed(RedbFeed::attach(database, options)?)
            }
            None => CommitTarget::Plain(database),
        };
        Ok(Self {
            target,
            commits,
            folder,
        })
    }

    pub fn commit(&mut self, transactions: u64, rows_each: usize) -> Result<Duration> {
        let start = Instant::now();
        for _ in 0..transactions {
            let rows = self.commits.next(rows_each);
            let rows = self.commits.edits(&rows);
            match &self.target {
                CommitTarget::Plain(database) => commit_plain(database, rows)?,
                CommitTarget::WithFeed(feed) => commit_with_feed(feed, rows)?,
            }
        }
        Ok(start.elapsed())
    }
}

fn commit_plain<'a>(
    database: &Database,
    rows: impl Iterator<Item = (&'a [u8], &'a [u8])>,
) -> Result<()> {
    let mut transaction = database.begin_write()?;
    transaction.set_durability(redb::Durability::None)?;
    let mut table = transaction.open_table(TABLE)?;
    for (key, value) in rows {
        table.insert(key, value)?;
    }
    drop(table);
    Ok(transaction.commit()?)
}

pub fn commit_with_feed<'a>(
    feed: &RedbFeed,
    rows: impl Iterator<Item = (&'a [u8], &'a [u8])>,
) -> Result<()> {
    let mut transaction = feed.begin_write()?;
    transaction.set_durability(Durability::Buffered);
    let mut table = transaction.open_table(TABLE)?;
    for (key, value) in rows {
        table.insert(key, value)?;
    }
    drop(table);
    Ok(transaction.commit()?)
}

enum BackfillSource {
    Memory(Engine),
    Redb(Box<RedbFile>),
}

/// A store with `keys` live keys, after as many overwrites, and an engine with an empty log.
pub struct FilledStore {
    source: BackfillSource,
    expected: Tally,
}

impl FilledStore {
    pub fn in_memory(keys: u64) -> Result<Self> {
        let (store, mut commits) = (MemoryStore::new(), Commits::new(Size::Small));
        let engine = Engine::open(store.clone(), Config::new())?;
        while commits.keys < keys {
            let rows = commits.next(KEYS_PER_COMMIT);
            let edits = commits
                .edits(&rows)
                .map(|(key, value)| Edit::put(key, value));
            store.write(&engine.partition(0)?, edits, Durability::Synced)?;
        }
        drop(engine);
        let mut expected = Tally::default();
        store.for_each(0, |change| expected.add(change.key(), change.value()));
        let source = BackfillSource::Memory(Engine::open(store, Config::new())?);
        Ok(Self { source, expected })
    }

    pub fn in_redb(keys: u64, size: Size) -> Result<Self> {
        const TRANSACTIONS: u64 = 100;
        let mut file = RedbFile::create(Some(1), size)?;
        file.commit(TRANSACTIONS, (2 * keys / TRANSACTIONS) as usize)?;
        let RedbFile {
            target,
            commits,
            folder,
        } = file;
        drop(target);
        let mut stored = Self {
            source: BackfillSource::Redb(Box::new(RedbFile::open(folder, Some(1), commits)?)),
            expected: Tally::default(),
        };
        stored.expected = stored.scan_table()?;
        ensure!(stored.expected.changes == keys, "the file lacks keys");
        Ok(stored)
    }

    fn feed(&self) -> Result<&RedbFeed> {
        if let BackfillSource::Redb(file) = &self.source
            && let CommitTarget::WithFeed(feed) = &file.target
        {
            return Ok(feed);
        }
        bail!("the store is not a redb file with a feed")
    }

    /// A new subscriber reads every key.
    pub fn backfill(&self) -> Result<Duration> {
        let engine = match &self.source {
            BackfillSource::Memory(engine) => engine,
            BackfillSource::Redb(_) => self.feed()?.engine(),
        };
        self.time(|| {
            let mut feed = engine.subscribe(Request::from_start().until_now())?;
            let mut tally = Tally::default();
            while let Some(Event::Batch(batch)) = feed.recv()? {
                count(&batch, &mut tally);
            }
            Ok(tally)
        })
    }

    /// Plain redb reads the same rows from the user's table.
    pub fn scan(&self) -> Result<Duration> {
        self.time(|| self.scan_table())
    }

    fn scan_table(&self) -> Result<Tally> {
        let table = self.feed()?.database().begin_read()?.open_table(TABLE)?;
        let mut tally = Tally::default();
        for row in table.iter()? {
            let (key, value) = row?;
            tally.add(key.value(), value.value());
        }
        Ok(tally)
    }

    fn time(&self, read: impl FnOnce() -> Result<Tally>) -> Result<Duration> {
        let start = Instant::now();
        let tally = read()?;
        let elapsed = start.elapsed();
        ensure!(
            tally.has_the_changes_of(&self.expected),
            "read {tally:?}, not {:?}",
            self.expected
        );
        Ok(elapsed)
    }
}

impl fmt::Debug for RedbFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedbFile").finish_non_exhaustive()
    }
}

impl fmt::Debug for FilledStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored").finish_non_exhaustive()
    }
}
