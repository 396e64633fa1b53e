//! The `replica_apply` and `takeover_pause` rows: two engines on redb, linked by DCP over loopback.

use std::future::poll_fn;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use redb::{Database, ReadableTableMetadata};
use seqfeed::net::{Follower, FollowerConfig};
use seqfeed::stores::redb::{Options, RedbFeed, WriteError};
use seqfeed::{Config, Durability, Request, Role, Seqno};
use tempfile::TempDir;

use super::{Measurement, median_of};
use crate::databases::{self, DatabaseKind, TABLE, commit_with_feed};
use crate::tcp::{LoopbackServer, runtime};
use crate::workload::{KEY_BYTES, Size};

const VALUE: &[u8] = &[7; Size::Small.value_bytes()];
const TIMEOUT: Duration = Duration::from_secs(120);

fn key(id: u64) -> [u8; KEY_BYTES] {
    fastrand::Rng::with_seed(id).u128(..).to_be_bytes()
}

struct Node {
    feed: RedbFeed,
    _folder: TempDir,
}

impl Node {
    fn open(role: Role) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let database = Database::create(folder.path().join("node.redb"))?;
        let options = Options::new(Config::new().role(role)).table(TABLE);
        let feed = RedbFeed::attach(database, options)?;
        Ok(Self {
            feed,
            _folder: folder,
        })
    }

    /// Commits one transaction, with a random key for each id.
    fn put(&self, ids: std::ops::Range<u64>) -> Result<()> {
        let keys = Vec::from_iter(ids.map(key));
        commit_with_feed(
            &self.feed,
            keys.iter().map(|key| (&key[..], VALUE)),
            Durability::Buffered,
        )
    }

    /// Commits one key. Returns `false` if the partition is not active here.
    fn try_put(&self, id: u64) -> Result<bool> {
        match self.put(id..id + 1) {
            Err(error) if matches!(error.downcast_ref(), Some(WriteError::Unavailable(_))) => {
                Ok(false)
            }
            other => other.map(|()| true),
        }
    }

    /// Returns once `seqno` is durable here.
    async fn wait_until_durable(&self, seqno: u64) -> Result<()> {
        let engine = self.feed.engine();
        let mut feed = engine.subscribe(Request::from_now().until(0, Seqno(seqno)))?;
        let read = async {
            while poll_fn(|context| feed.poll_recv(context)).await?.is_some() {}
            anyhow::Ok(())
        };
        tokio::time::timeout(TIMEOUT, read).await??;
        ensure!(
            engine.partition(0)?.durable_seqno().0 >= seqno,
            "the replica fell short"
        );
        Ok(())
    }

    fn check_rows(&self, expected: u64) -> Result<()> {
        let transaction = self.feed.database().begin_read()?;
        let rows = transaction.open_table(TABLE)?.len()?;
        ensure!(rows == expected, "the copy has {rows} rows, not {expected}");
        Ok(())
    }
}

fn median<T: Ord + Copy>(mut all: Vec<T>) -> T {
    all.sort_unstable();
    all[all.len() / 2]
}

/// An empty replica copies random keys from its source's memory, until they are durable.
///
/// It takes turns with plain redb, which makes the source's commits and then syncs once. The replica
/// sorts larger commits, so the ratio to plain redb's best is reported too: one commit, sorted.
pub fn replica_apply(rounds: u16) -> Result<Vec<Measurement>> {
    const KEYS: u64 = 300_000;
    const COMMIT_KEYS: usize = 1000;
    let source = Node::open(Role::Active)?;
    for first in (0..KEYS).step_by(COMMIT_KEYS) {
        source.put(first..first + COMMIT_KEYS as u64)?;
    }
    let server = LoopbackServer::start(source.feed.engine())?;
    let keys = Vec::from_iter((0..KEYS).map(key));
    let round = |_| {
        let replica = Node::open(Role::Replica)?;
        let start = Instant::now();
        runtime()?.block_on(async {
            let follower = Follower::new(replica.feed.engine(), FollowerConfig::new("replica"))?;
            follower.follow(&server.address, [0]).await?;
            replica.wait_until_durable(KEYS).await
        })?;
        let elapsed = start.elapsed();
        replica.check_rows(KEYS)?;
        drop(replica);
        let times = [
            elapsed,
            load_plain(keys.clone(), COMMIT_KEYS, false)?,
            load_plain(keys.clone(), keys.len(), true)?,
        ];
        Ok(times.map(|time| KEYS as f64 / time.as_secs_f64()))
    };
    let rates = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    let backfills = source.feed.engine().stats().backfills;
    ensure!(backfills == 0, "a backfill ran");
    let median = |figure: fn(&[f64; 3]) -> f64| median_of(rates.iter().map(figure));
    Ok(Measurement::all([
        ("changes_per_second", median(|rates| rates[0])),
        ("plain_per_second", median(|rates| rates[1])),
        ("ratio", median(|rates| rates[0] / rates[1])),
        ("ratio_to_sorted", median(|rates| rates[0] / rates[2])),
    ]))
}

/// Returns how long plain redb takes to commit `keys`. Only the last commit is synced.
fn load_plain(mut keys: Vec<[u8; KEY_BYTES]>, commit_keys: usize, sorts: bool) -> Result<Duration> {
    let folder = tempfile::tempdir()?;
    let database = databases::Database::open(folder.path(), DatabaseKind::Redb, None)?;
    let (mut commits, start) = (keys.chunks_mut(commit_keys), Instant::now());
    while let Some(keys) = commits.next() {
        if sorts {
            keys.sort_unstable();
        }
        let durability = match commits.len() {
            0 => Durability::Synced,
            _ => Durability::Buffered,
        };
        database.commit(keys.iter().map(|key| (&key[..], VALUE)), durability)?;
    }
    Ok(start.elapsed())
}

/// A writer commits one key after another, while its partition moves to a replica.
pub fn takeover_pause(rounds: u16) -> Result<Vec<Measurement>> {
    let pauses = (0..rounds)
        .map(|_| move_under_writes())
        .collect::<Result<Vec<_>>>()?;
    let longest = pauses.iter().copied().max().unwrap_or_default();
    Ok(vec![
        Measurement::micros("median_us", median(pauses)),
        Measurement::micros("longest_us", longest),
    ])
}

fn move_under_writes() -> Result<Duration> {
    let (source, destination) = (Node::open(Role::Active)?, Node::open(Role::Replica)?);
    let server = LoopbackServer::start(source.feed.engine())?;
    let (written, pause) = thread::scope(|scope| {
        let writer = scope.spawn(|| write_across(&source, &destination));
        let moved = runtime().and_then(|runtime| {
            runtime.block_on(async {
                let config = FollowerConfig::new("destination");
                let follower = Follower::new(destination.feed.engine(), config)?;
                follower.follow(&server.address, [0]).await?;
                destination.wait_until_durable(5000).await?;
                anyhow::Ok(follower.take_over(&server.address, [0], None).await?)
            })
        });
        let moved = moved.inspect_err(|_| source.feed.engine().close());
        moved.and(writer.join().map_err(|_| anyhow!("the writer panicked"))?)
    })?;
    destination.check_rows(written).map(|()| pause)
}

/// Returns how many keys were written, and the time from the last commit on the source to the first
/// on the destination.
fn write_across(source: &Node, destination: &Node) -> Result<(u64, Duration)> {
    let (mut written, mut last_commit) = (0, Instant::now());
    while source.try_put(written)? {
        (written, last_commit) = (written + 1, Instant::now());
    }
    while !destination.try_put(written)? {
        if last_commit.elapsed() > TIMEOUT {
            bail!("the destination did not become active");
        }
        // Back off as a client would. Spinning would take a core and the store's lock from the
        // move.
        thread::sleep(Duration::from_micros(50));
    }
    Ok((written + 1, last_commit.elapsed()))
}
