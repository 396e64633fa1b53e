//! What a feed costs its host: the same commits, to a store with a feed and to a plain one.

use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cpu_time::ThreadTime;
use seqfeed::{Durability, Request, Subscription};
use tempfile::TempDir;

use super::Measurement;
use crate::commits::{Commits, KeyOrder};
use crate::databases::{Database, DatabaseKind, FeedSettings, disk_bytes};
use crate::feed::count;
use crate::stored::FilledStore;
use crate::workload::{Size, Tally};

/// Each side does its work in this many turns, so that a slow spell of the machine hits both.
const TURNS: u64 = 4;
/// A backfill and a scan each take the best of this many.
const READS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct CommitWork {
    pub name: &'static str,
    order: KeyOrder,
    size: Size,
    keys_per_commit: u64,
    commits: u64,
    durability: Durability,
    feed: FeedSettings,
}

const RANDOM: CommitWork = CommitWork {
    name: "random",
    order: KeyOrder::Random,
    size: Size::Small,
    keys_per_commit: 100,
    commits: 4000,
    durability: Durability::Buffered,
    feed: FeedSettings::DEFAULT,
};

const SYNCED: CommitWork = CommitWork {
    name: "synced",
    keys_per_commit: 1,
    commits: 2000,
    durability: Durability::Synced,
    ..RANDOM
};

const COMMIT_WORKS: [CommitWork; 9] = [
    RANDOM,
    CommitWork {
        name: "inline",
        feed: FeedSettings::INLINE,
        ..RANDOM
    },
    CommitWork {
        name: "partitions_64",
        feed: FeedSettings {
            partitions: 64,
            ..RANDOM.feed
        },
        ..RANDOM
    },
    CommitWork {
        name: "1k",
        size: Size::Large,
        ..RANDOM
    },
    CommitWork {
        name: "ascending",
        order: KeyOrder::Ascending,
        keys_per_commit: 1000,
        commits: 1000,
        ..RANDOM
    },
    CommitWork {
        name: "one_key",
        keys_per_commit: 1,
        commits: 100_000,
        ..RANDOM
    },
    SYNCED,
    CommitWork {
        name: "quick_repair",
        feed: FeedSettings {
            has_quick_repair: true,
            ..RANDOM.feed
        },
        ..SYNCED
    },
    CommitWork {
        name: "tenfold",
        commits: 40_000,
        ..RANDOM
    },
];

/// The rows that a store of this kind has.
pub fn commit_works(kind: DatabaseKind) -> impl Iterator<Item = CommitWork> {
    COMMIT_WORKS
        .into_iter()
        .filter(move |work| kind == DatabaseKind::Redb || !work.feed.has_quick_repair)
}

struct CommitSide {
    database: Database,
    commits: Commits,
    elapsed: Duration,
    cpu: Duration,
    commit_times: Vec<Duration>,
    folder: TempDir,
}

impl CommitSide {
    fn create(kind: DatabaseKind, work: &CommitWork, feed: Option<FeedSettings>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        Ok(Self {
            database: Database::open(folder.path(), kind, feed)?,
            commits: Commits::new(work.order, work.size),
            elapsed: Duration::ZERO,
            cpu: Duration::ZERO,
            commit_times: Vec::with_capacity(work.commits as usize),
            folder,
        })
    }

    /// A turn ends once all compaction is done, and `wait_for_reader` has returned.
    fn take_turn(
        &mut self,
        work: &CommitWork,
        wait_for_reader: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (start, cpu) = (Instant::now(), ThreadTime::now());
        for _ in 0..work.commits / TURNS {
            let rows = self.commits.next(work.keys_per_commit as usize);
            let start = Instant::now();
            self.database
                .commit(self.commits.edits(&rows), work.durability)?;
            self.commit_times.push(start.elapsed());
        }
        self.database
            .feed()
            .map(|feed| feed.compact())
            .transpose()?;
        wait_for_reader()?;
        (self.elapsed, self.cpu) = (self.elapsed + start.elapsed(), self.cpu + cpu.elapsed());
        Ok(())
    }

    fn p999_ms(&mut self) -> f64 {
        self.commit_times.sort_unstable();
        self.commit_times[self.commit_times.len() * 999 / 1000].as_secs_f64() * 1e3
    }

    /// Closes the database. Returns its size, and the time that a read of all its rows takes.
    fn disk_and_read(self, kind: DatabaseKind, feed: Option<FeedSettings>) -> Result<(f64, f64)> {
        drop(self.database);
        let bytes = disk_bytes(self.folder.path())?;
        let store = FilledStore::reopen(self.folder, kind, feed)?;
        let read = |_| {
            if feed.is_some() {
                store.backfill()
            } else {
                store.scan()
            }
        };
        let times: Vec<Duration> = (0..READS).map(read).collect::<Result<_>>()?;
        Ok((
            bytes as f64,
            times
                .iter()
                .min()
                .context("nothing was read")?
                .as_secs_f64(),
        ))
    }
}

/// Checksums every change, and reports each time that it has reached the end of a turn.
fn read_live(
    mut subscription: Subscription,
    work: &CommitWork,
    turn_ends: &Sender<()>,
) -> Result<()> {
    let per_turn = work.commits / TURNS * work.keys_per_commit;
    let (mut tally, mut seqnos, mut reached) =
        (Tally::default(), vec![0; work.feed.partitions.into()], 0);
    for batch in subscription.batches() {
        let batch = batch?;
        count(&batch, &mut tally);
        let seqno = batch.position().seqno().0;
        reached += seqno - std::mem::replace(&mut seqnos[usize::from(batch.partition())], seqno);
        if reached > 0 && reached % per_turn == 0 {
            turn_ends.send(())?;
        }
        if reached == per_turn * TURNS {
            break;
        }
    }
    std::hint::black_box(tally);
    Ok(())
}

fn run_once(kind: DatabaseKind, work: &CommitWork) -> Result<Vec<Measurement>> {
    let mut plain = CommitSide::create(kind, work, None)?;
    let mut fed = CommitSide::create(kind, work, Some(work.feed))?;
    let engine = fed
        .database
        .feed()
        .context("the store has no feed")?
        .engine();
    let (subscription, (turn_ends, ended)) = (
        engine.subscribe(Request::from_start().include_buffered())?,
        channel(),
    );
    let reader = std::thread::spawn({
        let work = *work;
        move || read_live(subscription, &work, &turn_ends)
    });
    for _ in 0..TURNS {
        plain.take_turn(work, || Ok(()))?;
        fed.take_turn(work, || ended.recv().context("the subscriber has failed"))?;
    }
    reader
        .join()
        .ok()
        .context("the subscriber has panicked")??;
    let changes = (work.commits * work.keys_per_commit) as f64;
    let timings = [
        ("ratio", plain.elapsed.div_duration_f64(fed.elapsed)),
        ("writer_cpu_ratio", plain.cpu.div_duration_f64(fed.cpu)),
        (
            "plain_thousands_a_second",
            changes / plain.elapsed.as_secs_f64() / 1e3,
        ),
        ("p999_ms", fed.p999_ms()),
        ("plain_p999_ms", plain.p999_ms()),
    ];
    let (plain_bytes, scan) = plain.disk_and_read(kind, None)?;
    let (bytes, backfill) = fed.disk_and_read(kind, Some(work.feed))?;
    let stored = [
        ("disk_ratio", bytes / plain_bytes),
        ("backfill_ratio", scan / backfill),
    ];
    Ok(Vec::from_iter(
        timings
            .into_iter()
            .chain(stored)
            .map(|(name, value)| Measurement::new(name, value)),
    ))
}

/// Returns the median of each figure over `runs` runs, each on new files.
pub fn feed_cost(
    kind: DatabaseKind,
    mut work: CommitWork,
    runs: u16,
    brief: bool,
) -> Result<Vec<Measurement>> {
    if brief {
        work.commits = work.commits.min(4000) / 10;
    }
    let runs: Vec<_> = (0..runs)
        .map(|_| run_once(kind, &work))
        .collect::<Result<_>>()?;
    Ok(Measurement::medians(&runs))
}
