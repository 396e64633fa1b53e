//! The comparisons.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use seqfeed_bench::feed::Feed;
use seqfeed_bench::peers::redis::Redis;
use seqfeed_bench::peers::{broadcast, crossbeam, mutex, rings};
use seqfeed_bench::stored::{KEYS_PER_COMMIT, RedbFile, Stored};
use seqfeed_bench::tcp::Backlog;
use seqfeed_bench::wake::{self, once_parked};
use seqfeed_bench::work::{Size, Work};

use crate::contest::{Contest, Side};

/// A contest, or why there can be none on this machine.
pub type SetUp = Result<Result<Contest, &'static str>>;

/// How much data a row works on.
#[derive(Clone, Copy)]
pub struct Scale {
    pub size: Size,
    pub brief: bool,
}

impl Scale {
    fn work(self) -> Work {
        let mut work = Work::new(self.size);
        if self.brief {
            // This is still twice the memory budget, so the log reuses its segments.
            work.changes /= 4;
        }
        work
    }

    /// How many keys fill a file, where a full run of small values has `count`.
    fn stored(self, count: u64) -> u64 {
        self.size.scale(if self.brief { count / 10 } else { count })
    }
}

pub struct Row {
    pub name: &'static str,
    pub against: &'static str,
    /// The ratio that it must reach with small values.
    pub target: Option<f64>,
    pub set_up: fn(Scale) -> SetUp,
}

pub const ROWS: &[Row] = &[
    Row {
        name: "one_vs_crossbeam",
        against: "a bounded crossbeam-channel; 1 subscriber, 1 change per publish",
        target: Some(6.0),
        set_up: |scale| against(crossbeam::round, scale.work()),
    },
    Row {
        name: "one_vs_broadcast",
        against: "tokio's broadcast channel",
        target: Some(10.0),
        set_up: |scale| against(broadcast::round, scale.work()),
    },
    Row {
        name: "one_vs_mutex",
        against: "a queue under a mutex and a condition variable",
        target: Some(7.0),
        set_up: |scale| against(mutex::round, scale.work()),
    },
    Row {
        name: "eight_vs_crossbeam",
        against: "a channel each for 8 subscribers, drained by one thread",
        target: Some(2.5),
        set_up: |scale| {
            let mut work = scale.work();
            work.subscribers = 8;
            against(crossbeam::round, work)
        },
    },
    Row {
        name: "batch_vs_crossbeam",
        against: "64 changes per message, against 64 per transaction",
        target: Some(1.0),
        set_up: |scale| against(crossbeam::round, batched(scale)),
    },
    Row {
        name: "batch_vs_ring",
        against: "rtrb copying the same bytes, paced and batched",
        target: Some(0.6),
        set_up: |scale| against(rings::rtrb, batched(scale)),
    },
    Row {
        name: "writer_with_64_stalled",
        against: "its own writer with no subscriber",
        target: Some(0.9),
        set_up: stalled_against_none,
    },
    Row {
        name: "partitions_1024",
        against: "itself with one partition",
        target: Some(0.4),
        set_up: many_against_one,
    },
    Row {
        name: "wake_vs_crossbeam",
        against: "crossbeam's parked reader; a rate is one over the median wake",
        target: Some(0.85),
        set_up: wake_against_crossbeam,
    },
    Row {
        name: "backfill_vs_scan",
        against: "plain redb scanning the same rows, on one thread to our two",
        target: Some(0.7),
        set_up: backfill_against_scan,
    },
    Row {
        name: "commit_vs_plain",
        against: "plain redb; 100 random keys per transaction, half overwrites, no fsync",
        target: Some(0.6),
        set_up: |scale| commit_against_plain(1, scale),
    },
    Row {
        name: "tcp_vs_redis",
        against: "Redis Streams' XRANGE over loopback; 1,000 at a time, two in flight",
        target: Some(5.0),
        set_up: tcp_against_redis,
    },
    Row {
        name: "backfill_tenfold",
        against: "its own backfill of a tenth of the data",
        target: Some(10.0 / 12.0),
        set_up: backfill_against_a_tenth,
    },
    Row {
        name: "commit_1024_vs_plain",
        against: "plain redb, when the feed has 1,024 partitions",
        target: None,
        set_up: |scale| commit_against_plain(1024, scale),
    },
    Row {
        name: "one_vs_paced_crossbeam",
        against: "the bounded channel, with a reader that looks every 20 µs",
        target: None,
        set_up: |scale| against(crossbeam::paced, scale.work()),
    },
    Row {
        name: "one_vs_fixed_size",
        against: "the bounded channel, with messages of one fixed size and no allocation",
        target: None,
        set_up: |scale| against(crossbeam::fixed_size, scale.work()),
    },
    Row {
        name: "one_vs_swapped_mutex",
        against: "the queue under a mutex, with a reader that takes all of it at once",
        target: None,
        set_up: |scale| against(mutex::swapped, scale.work()),
    },
    Row {
        name: "one_vs_disruptor",
        against: "a paced disruptor ring, with slots of one fixed size",
        target: None,
        set_up: |scale| against(rings::disruptor, scale.work()),
    },
];

fn side(changes: u64, mut round: impl FnMut() -> Result<Duration> + 'static) -> Side {
    Box::new(move || Ok(changes as f64 / round()?.as_secs_f64()))
}

/// Both sides do the same work.
fn contest(
    work: Work,
    ours: impl Fn(&Work) -> Result<Duration> + 'static,
    theirs: impl Fn(&Work) -> Result<Duration> + 'static,
) -> SetUp {
    let (changes, work) = (work.changes, Rc::new(work));
    let same = Rc::clone(&work);
    Ok(Ok(Contest {
        ours: side(changes, move || ours(&work)),
        theirs: side(changes, move || theirs(&same)),
    }))
}

fn batched(scale: Scale) -> Work {
    let mut work = scale.work();
    work.per_publish = 64;
    work
}

fn against(peer: fn(&Work) -> Result<Duration>, work: Work) -> SetUp {
    let feed = Feed::open(1)?;
    contest(work, move |work| feed.round(work), peer)
}

fn stalled_against_none(scale: Scale) -> SetUp {
    let (feed, alone) = (Feed::open(1)?, Feed::open(1)?);
    let ours = move |work: &Work| {
        let _stalled = feed.stall(work, 64)?;
        feed.write(work)
    };
    contest(scale.work(), ours, move |work| alone.write(work))
}

fn many_against_one(scale: Scale) -> SetUp {
    let (many, one) = (Feed::open(1024)?, Feed::open(1)?);
    let ours = move |work: &Work| many.round_by_seqno(work);
    contest(scale.work(), ours, move |work| one.round_by_seqno(work))
}

fn wake_against_crossbeam(scale: Scale) -> SetUp {
    let work = || {
        let mut work = scale.work();
        work.changes = 500;
        work
    };
    let (feed, ours, theirs) = (Feed::open(1)?, work(), work());
    Ok(Ok(Contest {
        ours: side(1, move || {
            Ok(wake::of_feed(&feed, &ours, once_parked)?.at(500))
        }),
        theirs: side(1, move || {
            Ok(wake::of_crossbeam(&theirs, once_parked)?.at(500))
        }),
    }))
}

fn backfill_against_scan(scale: Scale) -> SetUp {
    let keys = scale.stored(320_000);
    let ours = Rc::new(Stored::in_redb(keys, scale.size)?);
    let theirs = Rc::clone(&ours);
    Ok(Ok(Contest {
        ours: side(keys, move || ours.backfill()),
        theirs: side(keys, move || theirs.scan()),
    }))
}

fn backfill_against_a_tenth(scale: Scale) -> SetUp {
    let backfill = |keys| {
        let stored = Stored::in_redb(keys, scale.size)?;
        anyhow::Ok(side(keys, move || stored.backfill()))
    };
    let keys = scale.stored(200_000);
    Ok(Ok(Contest {
        ours: backfill(10 * keys)?,
        theirs: backfill(keys)?,
    }))
}

fn commit_against_plain(partitions: u16, scale: Scale) -> SetUp {
    // Enough that every round pays for several folds of the journal, or for one if it is brief.
    let transactions = scale.size.scale(if scale.brief { 500 } else { 1000 });
    let commit = |mut file: RedbFile| {
        let changes = transactions * KEYS_PER_COMMIT as u64;
        side(changes, move || file.commit(transactions, KEYS_PER_COMMIT))
    };
    Ok(Ok(Contest {
        ours: commit(RedbFile::create(Some(partitions), scale.size)?),
        theirs: commit(RedbFile::create(None, scale.size)?),
    }))
}

fn tcp_against_redis(scale: Scale) -> SetUp {
    let mut work = scale.work();
    // Most of the default memory budget.
    work.changes = scale.size.scale(400_000);
    let Some(redis) = Redis::start(&work)? else {
        return Ok(Err("redis-server is not installed"));
    };
    let backlog = Backlog::start(&work)?;
    contest(
        work,
        move |work| backlog.catch_up(work),
        move |work| redis.catch_up(work),
    )
}
