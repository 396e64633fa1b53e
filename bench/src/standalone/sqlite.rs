//! What a feed costs a SQLite application: the same transactions, on a database with a feed and on a
//! plain one. Both are in WAL mode.

use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use rusqlite::{Connection, params};
use seqfeed::stores::sqlite::{Options, SqliteFeed};
use seqfeed::{Config, Request, Seqno, Subscription};
use tempfile::TempDir;

use super::Measurement;
use crate::databases::disk_bytes;

/// Each side does its work in this many turns, so that a slow spell of the machine hits both.
const TURNS: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub struct SqliteWork {
    pub name: &'static str,
    /// Whether keys are random text, of which every second is an overwrite. Otherwise each is the next
    /// `INTEGER PRIMARY KEY`.
    is_random: bool,
    rows_per_commit: u64,
    commits: u64,
    synchronous: &'static str,
}

const RANDOM: SqliteWork = SqliteWork {
    name: "feed_cost_sqlite_random",
    is_random: true,
    rows_per_commit: 100,
    commits: 4000,
    synchronous: "NORMAL",
};

pub const SQLITE_WORKS: [SqliteWork; 4] = [
    RANDOM,
    SqliteWork {
        name: "feed_cost_sqlite_ascending",
        is_random: false,
        rows_per_commit: 1000,
        commits: 1000,
        ..RANDOM
    },
    SqliteWork {
        name: "feed_cost_sqlite_one_key",
        rows_per_commit: 1,
        commits: 100_000,
        ..RANDOM
    },
    SqliteWork {
        name: "feed_cost_sqlite_synced",
        rows_per_commit: 1,
        commits: 2000,
        synchronous: "FULL",
        ..RANDOM
    },
];

struct Application {
    connection: Connection,
    random: fastrand::Rng,
    writes: u64,
    keys: u64,
    /// The time of its own transactions, and that until the feed had nothing left to do.
    own: Duration,
    drained: Duration,
    /// The CPU time of all threads meanwhile.
    cpu: Duration,
    folder: TempDir,
}

impl Application {
    fn create(work: &SqliteWork) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let connection = Connection::open(folder.path().join("app.db"))?;
        let key_type = if work.is_random { "TEXT" } else { "INTEGER" };
        connection.execute_batch(&format!(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = {};
             CREATE TABLE items (key {key_type} PRIMARY KEY, value TEXT)",
            work.synchronous
        ))?;
        Ok(Self {
            connection,
            random: fastrand::Rng::with_seed(1),
            writes: 0,
            keys: 0,
            own: Duration::ZERO,
            drained: Duration::ZERO,
            cpu: Duration::ZERO,
            folder,
        })
    }

    fn commit(&mut self, work: &SqliteWork) -> Result<()> {
        let sql =
            "INSERT INTO items VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value";
        (self.connection.prepare_cached("BEGIN IMMEDIATE")?).execute([])?;
        let mut upsert = self.connection.prepare_cached(sql)?;
        for _ in 0..work.rows_per_commit {
            self.writes += 1;
            let is_new = !work.is_random || self.writes % 2 == 1;
            self.keys += u64::from(is_new);
            let id = match is_new {
                true => self.keys,
                false => self.random.u64(1..=self.keys),
            };
            let value = format!("{:010}", self.writes).repeat(10);
            if work.is_random {
                let key = format!("{:016x}", fastrand::Rng::with_seed(id).u64(..));
                upsert.execute(params![key, value])?;
            } else {
                upsert.execute(params![id as i64, value])?;
            }
        }
        self.connection.prepare_cached("COMMIT")?.execute([])?;
        Ok(())
    }

    fn take_turn(&mut self, work: &SqliteWork, drain: impl FnOnce() -> Result<()>) -> Result<()> {
        let (start, cpu) = (Instant::now(), ProcessTime::now());
        (0..work.commits / TURNS).try_for_each(|_| self.commit(work))?;
        self.own += start.elapsed();
        drain()?;
        (self.drained, self.cpu) = (self.drained + start.elapsed(), self.cpu + cpu.elapsed());
        Ok(())
    }

    fn disk_bytes(self) -> Result<f64> {
        drop(self.connection);
        Ok(disk_bytes(self.folder.path())? as f64)
    }
}

/// After each batch, reports its seqno and the number of the newest write so far.
fn read_live(mut subscription: Subscription, reached: &Sender<(Seqno, u64)>) -> Result<()> {
    let mut newest = 0;
    while let Some(event) = subscription.recv()? {
        let seqfeed::Event::Batch(batch) = event else {
            continue;
        };
        for change in &batch {
            let digits = (change.value().strip_suffix(b"\"}")).and_then(<[u8]>::last_chunk::<10>);
            newest = newest.max(str::from_utf8(digits.context("a row is cut")?)?.parse()?);
        }
        reached.send((batch.position().seqno(), newest))?;
    }
    Ok(())
}

fn run_once(work: &SqliteWork) -> Result<Vec<Measurement>> {
    let (mut plain, mut fed) = (Application::create(work)?, Application::create(work)?);
    let feed = SqliteFeed::attach(
        fed.folder.path().join("app.db"),
        Options::new(Config::new()),
    )?;
    let (subscription, (sender, reached)) =
        (feed.engine().subscribe(Request::from_start())?, channel());
    let reader = std::thread::spawn(move || read_live(subscription, &sender));
    for _ in 0..TURNS {
        plain.take_turn(work, || Ok(()))?;
        fed.take_turn(work, || {
            feed.catch_up()?;
            feed.compact()?;
            let high = feed.engine().partition(0)?.high_seqno();
            let last = reached.iter().find(|(seqno, _)| *seqno >= high);
            let (_, newest) = last.context("the subscriber has failed")?;
            ensure!(
                newest == plain.writes,
                "the subscriber lacks the last write"
            );
            Ok(())
        })?;
    }
    feed.close()?;
    (reader.join().ok()).context("the subscriber has panicked")??;
    let thousands_a_second = plain.writes as f64 / plain.own.as_secs_f64() / 1e3;
    Ok(Measurement::all([
        ("own_time_ratio", fed.own.div_duration_f64(plain.own)),
        (
            "drained_time_ratio",
            fed.drained.div_duration_f64(plain.own),
        ),
        ("cpu_ratio", fed.cpu.div_duration_f64(plain.cpu)),
        ("plain_thousands_a_second", thousands_a_second),
        ("disk_ratio", fed.disk_bytes()? / plain.disk_bytes()?),
    ]))
}

/// Returns the median of each figure over `runs` runs, each on new files.
pub fn sqlite_feed_cost(mut work: SqliteWork, runs: u16, brief: bool) -> Result<Vec<Measurement>> {
    if brief {
        work.commits = work.commits.min(4000) / 25;
    }
    let runs: Vec<_> = (0..runs).map(|_| run_once(&work)).collect::<Result<_>>()?;
    Ok(Measurement::medians(&runs))
}
