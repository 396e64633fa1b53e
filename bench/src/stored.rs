//! Rounds that go through a real store: backfill, and commits to redb.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Durability, Edit, Engine, Event, Request};
use tempfile::TempDir;

use crate::work::{KEY_BYTES, Tally, VALUE_BYTES};

const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
pub const KEYS_PER_COMMIT: usize = 100;

type Row = ([u8; KEY_BYTES], [u8; VALUE_BYTES]);

/// Transactions of random keys, half of which are overwrites. Every instance gives the same ones.
#[derive(Debug)]
struct Commits {
    random: fastrand::Rng,
    keys: u64,
}

impl Commits {
    fn new() -> Self {
        let random = fastrand::Rng::with_seed(1);
        Self { random, keys: 0 }
    }

    fn next(&mut self) -> [Row; KEYS_PER_COMMIT] {
        std::array::from_fn(|index| {
            self.keys += u64::from(index % 2 == 0);
            let id = if index % 2 == 0 {
                self.keys
            } else {
                self.random.u64(1..=self.keys)
            };
            let key = fastrand::Rng::with_seed(id).u128(..).to_be_bytes();
            (key, [self.random.u8(..); VALUE_BYTES])
        })
    }
}

enum Target {
    Plain(Database),
    Fed(RedbFeed),
}

/// A redb file that takes transactions of random keys, with no fsync.
pub struct RedbFile {
    target: Target,
    commits: Commits,
    folder: TempDir,
}

impl RedbFile {
    /// With a feed of so many partitions, or with none.
    pub fn create(partitions: Option<u16>) -> Result<Self> {
        Self::open(tempfile::tempdir()?, partitions, Commits::new())
    }

    fn open(folder: TempDir, partitions: Option<u16>, commits: Commits) -> Result<Self> {
        let database = Database::create(folder.path().join("bench.redb"))?;
        let target = match partitions {
            Some(partitions) => {
                let options = Options::new(Config::new().partitions(partitions)).table(TABLE);
                Target::Fed(RedbFeed::attach(database, options)?)
            }
            None => Target::Plain(database),
        };
        Ok(Self {
            target,
            commits,
            folder,
        })
    }

    pub fn commit(&mut self, transactions: u64) -> Result<Duration> {
        let start = Instant::now();
        for _ in 0..transactions {
            let rows = self.commits.next();
            match &self.target {
                Target::Plain(database) => commit_plain(database, &rows)?,
                Target::Fed(feed) => commit_fed(feed, &rows)?,
            }
        }
        Ok(start.elapsed())
    }
}

fn commit_plain(database: &Database, rows: &[Row]) -> Result<()> {
    let mut transaction = database.begin_write()?;
    transaction.set_durability(redb::Durability::None)?;
    let mut table = transaction.open_table(TABLE)?;
    for (key, value) in rows {
        table.insert(&key[..], &value[..])?;
    }
    drop(table);
    Ok(transaction.commit()?)
}

fn commit_fed(feed: &RedbFeed, rows: &[Row]) -> Result<()> {
    let mut transaction = feed.begin_write()?;
    transaction.set_durability(Durability::Buffered);
    let mut table = transaction.open_table(TABLE)?;
    for (key, value) in rows {
        table.insert(key, value)?;
    }
    drop(table);
    Ok(transaction.commit()?)
}

enum Source {
    Memory(Engine),
    Redb(Box<RedbFile>),
}

/// A store with `keys` live keys, after as many overwrites, and an engine with an empty log.
pub struct Stored {
    source: Source,
    expected: Tally,
}

impl Stored {
    pub fn in_memory(keys: u64) -> Result<Self> {
        let (store, mut commits) = (MemoryStore::new(), Commits::new());
        let engine = Engine::open(store.clone(), Config::new())?;
        while commits.keys < keys {
            let rows = commits.next();
            let edits = rows.iter().map(|(key, value)| Edit::put(key, value));
            store.write(&engine.partition(0)?, edits, Durability::Synced)?;
        }
        drop(engine);
        let mut expected = Tally::default();
        store.for_each(0, |change| expected.add(change.key(), change.value()));
        let source = Source::Memory(Engine::open(store, Config::new())?);
        Ok(Self { source, expected })
    }

    pub fn in_redb(keys: u64) -> Result<Self> {
        let mut file = RedbFile::create(Some(1))?;
        file.commit(keys * 2 / KEYS_PER_COMMIT as u64)?;
        let RedbFile {
            target,
            commits,
            folder,
        } = file;
        drop(target);
        let mut stored = Self {
            source: Source::Redb(Box::new(RedbFile::open(folder, Some(1), commits)?)),
            expected: Tally::default(),
        };
        stored.expected = stored.scan_table()?;
        ensure!(stored.expected.changes == keys, "the file lacks keys");
        Ok(stored)
    }

    fn feed(&self) -> Result<&RedbFeed> {
        if let Source::Redb(file) = &self.source
            && let Target::Fed(feed) = &file.target
        {
            return Ok(feed);
        }
        bail!("the store is not a redb file with a feed")
    }

    /// A new subscriber reads every key.
    pub fn backfill(&self) -> Result<Duration> {
        let engine = match &self.source {
            Source::Memory(engine) => engine,
            Source::Redb(_) => self.feed()?.engine(),
        };
        self.time(|| {
            let mut feed = engine.subscribe(Request::from_start().until_now())?;
            let mut tally = Tally::default();
            while let Some(Event::Batch(batch)) = feed.recv()? {
                batch
                    .changes()
                    .for_each(|change| tally.add(change.key(), change.value()));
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

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored").finish_non_exhaustive()
    }
}
