//! Backfills from a real store. Both `versus` and the criterion benchmarks run them.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Durability, Edit, Engine, Request};
use tempfile::TempDir;

use crate::commits::{Commits, KeyOrder};
use crate::databases::{Database, DatabaseKind, FeedSettings};
use crate::feed::count;
use crate::workload::{Size, Tally};

enum BackfillSource {
    Memory(Engine),
    OnDisk {
        database: Box<Database>,
        _folder: TempDir,
    },
}

/// A store with many keys, and an engine with an empty log.
#[allow(missing_debug_implementations, reason = "fjall's types have none")]
pub struct FilledStore {
    source: BackfillSource,
    expected: Tally,
}

impl FilledStore {
    /// The store has `keys` live keys, after as many overwrites.
    pub fn in_memory(keys: u64) -> Result<Self> {
        let (store, mut commits) = (
            MemoryStore::new(),
            Commits::new(KeyOrder::Random, Size::Small),
        );
        let engine = Engine::open(store.clone(), Config::new())?;
        while commits.keys < keys {
            let rows = commits.next(100);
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

    /// The store has `keys` live keys, after as many overwrites. Its history has the values too.
    pub fn in_redb(keys: u64, size: Size) -> Result<Self> {
        const TRANSACTIONS: u64 = 100;
        let (folder, feed) = (tempfile::tempdir()?, FeedSettings::INLINE);
        let database = Database::open(folder.path(), DatabaseKind::Redb, Some(feed))?;
        let mut commits = Commits::new(KeyOrder::Random, size);
        for _ in 0..TRANSACTIONS {
            let rows = commits.next((2 * keys / TRANSACTIONS) as usize);
            database.commit(commits.edits(&rows), Durability::Buffered)?;
        }
        drop(database);
        let stored = Self::reopen(folder, DatabaseKind::Redb, Some(feed))?;
        ensure!(stored.expected.changes == keys, "the file lacks keys");
        Ok(stored)
    }

    /// Opens a database that has been filled and closed. Its background work is over on return.
    pub fn reopen(folder: TempDir, kind: DatabaseKind, feed: Option<FeedSettings>) -> Result<Self> {
        let database = Box::new(Database::open(folder.path(), kind, feed)?);
        let expected = database.scan()?;
        let source = BackfillSource::OnDisk {
            database,
            _folder: folder,
        };
        Ok(Self { source, expected })
    }

    /// A new subscriber reads every key.
    pub fn backfill(&self) -> Result<Duration> {
        let engine = match &self.source {
            BackfillSource::Memory(engine) => Some(engine),
            BackfillSource::OnDisk { database, .. } => database.feed().map(|feed| feed.engine()),
        };
        let Some(engine) = engine else {
            bail!("the store has no feed");
        };
        self.time(|| {
            let mut tally = Tally::default();
            for batch in engine
                .subscribe(Request::from_start().until_now())?
                .batches()
            {
                count(&batch?, &mut tally);
            }
            Ok(tally)
        })
    }

    /// The plain database reads the same rows from the user's table.
    pub fn scan(&self) -> Result<Duration> {
        match &self.source {
            BackfillSource::OnDisk { database, .. } => self.time(|| database.scan()),
            BackfillSource::Memory(_) => bail!("the store has no table"),
        }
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
