//! Rounds of commits to a real store, with a feed or without, for the criterion benchmarks.
//!
//! Every round makes the same commits to a new store. So the stores that are compared hold the
//! same rows at each commit, however many rounds criterion gives to each.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use seqfeed::Durability::Buffered;
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Edit, Engine, Request, Seqno, Subscription};

use crate::commits::{Commits, KeyOrder};
use crate::databases::{Database, DatabaseKind, FeedSettings};
use crate::feed::next_batch;
use crate::workload::{Size, Tally};

type KeyAndValue<'a> = (&'a [u8], &'a [u8]);

#[derive(Clone, Copy, Debug)]
pub enum Host {
    OnDisk(DatabaseKind),
    Memory,
}

impl Host {
    pub const ALL: [(&str, Self); 3] = [
        ("redb", Self::OnDisk(DatabaseKind::Redb)),
        ("fjall", Self::OnDisk(DatabaseKind::Fjall)),
        ("memory", Self::Memory),
    ];
}

/// Buffered commits of random keys, of which half are overwrites.
#[derive(Clone, Copy, Debug)]
pub struct CommitRound {
    pub host: Host,
    pub has_feed: bool,
    pub commits: u64,
    pub keys_per_commit: u64,
}

impl CommitRound {
    pub fn changes(&self) -> u64 {
        self.commits * self.keys_per_commit
    }

    /// Times the commits, a feed's compaction and its live subscriber. Opening the store, checking
    /// its rows and closing it are not timed.
    pub fn run(&self) -> Result<Duration> {
        let mut commits = Commits::new(KeyOrder::Random, Size::Small);
        let rows = commits.next(self.changes() as usize);
        let rows = Vec::from_iter(commits.edits(&rows));
        let (elapsed, stored) = match self.host {
            Host::OnDisk(kind) => self.on_disk(kind, &rows)?,
            Host::Memory => self.in_memory(&rows)?,
        };
        let (mut latest, mut expected) = (BTreeMap::new(), Tally::default());
        latest.extend(rows);
        (latest.iter()).for_each(|(key, value)| expected.add(key, value));
        ensure!(
            stored == expected,
            "the store has {stored:?}, not {expected:?}"
        );
        Ok(elapsed)
    }

    fn transactions<'a>(
        &self,
        rows: &'a [KeyAndValue<'a>],
    ) -> impl Iterator<Item = &'a [KeyAndValue<'a>]> {
        rows.chunks(self.keys_per_commit as usize)
    }

    fn on_disk(&self, kind: DatabaseKind, rows: &[KeyAndValue<'_>]) -> Result<(Duration, Tally)> {
        let (folder, settings) = (
            tempfile::tempdir()?,
            self.has_feed.then_some(FeedSettings::DEFAULT),
        );
        let database = Database::open(folder.path(), kind, settings)?;
        let feed = database.feed();
        let elapsed = time(feed.map(|feed| feed.engine()), rows, || {
            for rows in self.transactions(rows) {
                database.commit(rows.iter().copied(), Buffered)?;
            }
            Ok(feed.map_or(Ok(()), |feed| feed.compact())?)
        })?;
        Ok((elapsed, database.scan()?))
    }

    /// The memory store always keeps its index by seqno, so a feed adds only the engine's work.
    fn in_memory(&self, rows: &[KeyAndValue<'_>]) -> Result<(Duration, Tally)> {
        let store = MemoryStore::new();
        let open = || Engine::open(store.clone(), Config::new());
        let engine = self.has_feed.then(open).transpose()?;
        let partition = engine
            .as_ref()
            .map(|engine| engine.partition(0))
            .transpose()?;
        let elapsed = time(engine.as_ref(), rows, || {
            let mut seqnos = (1..).map(Seqno);
            for rows in self.transactions(rows) {
                let edits = rows.iter().map(|(key, value)| Edit::put(key, value));
                if let Some(partition) = &partition {
                    store.write(partition, edits, Buffered)?;
                } else {
                    let changes = edits.zip(&mut seqnos).map(|(edit, seqno)| edit.at(seqno));
                    store.commit(0, &Vec::from_iter(changes), Buffered);
                }
            }
            Ok(())
        })?;
        let mut stored = Tally::default();
        store.for_each(0, |change| stored.add(change.key(), change.value()));
        Ok((elapsed, stored))
    }
}

/// Times `write`, and then waits for a subscriber of `engine` to have read `rows`.
fn time(
    engine: Option<&Engine>,
    rows: &[KeyAndValue<'_>],
    write: impl FnOnce() -> Result<()>,
) -> Result<Duration> {
    let subscribe = |engine: &Engine| engine.subscribe(Request::from_start().include_buffered());
    let subscription = engine.map(subscribe).transpose()?;
    thread::scope(|scope| {
        let reader = subscription.map(|subscription| scope.spawn(|| read(subscription, rows)));
        let start = Instant::now();
        // The reader must not wait for changes that will never come.
        write().inspect_err(|_| engine.into_iter().for_each(Engine::close))?;
        if let Some(reader) = reader {
            reader.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        }
        Ok(start.elapsed())
    })
}

/// Compares the changes with `rows`, byte for byte. A round must fit in the log, since a backfill
/// leaves out the versions that have been replaced.
fn read(mut subscription: Subscription, rows: &[KeyAndValue<'_>]) -> Result<()> {
    let mut unread = rows.iter();
    while unread.len() > 0 {
        for change in next_batch(&mut subscription)?.changes() {
            let is_next = unread.next() == Some(&(change.key(), change.value()));
            ensure!(is_next, "seqno {} is not the next row", change.seqno());
        }
    }
    Ok(())
}
