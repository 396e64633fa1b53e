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

pub struct Row {
    pub name: &'static str,
    pub against: &'static str,
    /// The ratio that it must reach with small values.
    pub target: Option<f64>,
    pub set_up: fn(Size) -> SetUp,
}

pub const ROWS: &[Row] = &[
    Row {
        name: "one_vs_crossbeam",
        against: "a bounded crossbeam-channel; 1 subscriber, 1 change per publish",
        target: Some(6.0),
        set_up: |size| against(crossbeam::round, Work::new(size)),
    },
    Row {
        name: "one_vs_broadcast",
        against: "tokio's broadcast channel",
        target: Some(10.0),
        set_up: |size| against(broadcast::round, Work::new(size)),
    },
    Row {
        name: "one_vs_mutex",
        against: "a queue under a mutex and a condition variable",
        target: Some(7.0),
        set_up: |size| against(mutex::round, Work::new(size)),
    },
    Row {
        name: "eight_vs_crossbeam",
        against: "a channel each for 8 subscribers, drained by one thread",
        target: Some(2.5),
        set_up: |size| {
            let mut work = Work::new(size);
            work.subscribers = 8;
            against(crossbeam::round, work)
        },
    },
    Row {
        name: "batch_vs_crossbeam",
        against: "64 changes per message, against 64 per transaction",
        target: Some(1.0),
        set_up: |size| against(crossbeam::round, batched(size)),
    },
    Row {
        name: "batch_vs_ring",
        against: "rtrb copying the same bytes, paced and batched",
        target: Some(0.6),
        set_up: |size| against(rings::rtrb, batched(size)),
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
        set_up: |size| commit_against_plain(1, size),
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
        set_up: |size| commit_against_plain(1024, size),
    },
    Row {
        name: "one_vs_paced_crossbeam",
        against: "the bounded channel, with a reader that looks every 20 µs",
        target: None,
        set_up: |size| against(crossbeam::paced, Work::new(size)),
    },
    Row {
        name: "one_vs_fixed_size",
        against: "the bounded channel, with messages of one fixed size and no allocation",
        target: None,
        set_up: |size| against(crossbeam::fixed_size, Work::new(size)),
    },
    Row {
        name: "one_vs_swapped_mutex",
        against: "the queue under a mutex, with a reader that takes all of it at once",
        target: None,
        set_up: |size| against(mutex::swapped, Work::new(size)),
    },
    Row {
        name: "one_vs_disruptor",
        against: "a paced disruptor ring, with slots of one fixed size",
        target: None,
        set_up: |size| against(rings::disruptor, Work::new(size)),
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

fn batched(size: Size) -> Work {
    let mut work = Work::new(size);
    work.per_publish = 64;
    work
}

fn against(peer: fn(&Work) -> Result<Duration>, work: Work) -> SetUp {
    let feed = Feed::open(1)?;
    contest(work, move |work| feed.round(work), peer)
}

fn stalled_against_none(size: Size) -> SetUp {
    let (feed, alone) = (Feed::open(1)?, Feed::open(1)?);
    let ours = move |work: &Work| {
        let _stalled = feed.stall(work, 64)?;
        feed.write(work)
    };
    contest(Work::new(size), ours, move |work| alone.write(work))
}

fn many_against_one(size: Size) -> SetUp {
    let (many, one) = (Feed::open(1024)?, Feed::open(1)?);
    let ours = move |work: &Work| many.round_by_seqno(work);
    contest(Work::new(size), ours, move |work| one.round_by_seqno(work))
}

fn wake_against_crossbeam(size: Size) -> SetUp {
    let work = || {
        let mut work = Work::new(size);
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

fn backfill_against_scan(size: Size) -> SetUp {
    let keys = size.scale(320_000);
    let ours = Rc::new(Stored::in_redb(keys, size)?);
    let theirs = Rc::clone(&ours);
    Ok(Ok(Contest {
        ours: side(keys, move || ours.backfill()),
        theirs: side(keys, move || theirs.scan()),
    }))
}

fn backfill_against_a_tenth(size: Size) -> SetUp {
    let backfill = |keys| {
        let stored = Stored::in_redb(keys, size)?;
        anyhow::Ok(side(keys, move || stored.backfill()))
    };
    let keys = size.scale(200_000);
    Ok(Ok(Contest {
        ours: backfill(10 * keys)?,
        theirs: backfill(keys)?,
    }))
}

fn commit_against_plain(partitions: u16, size: Size) -> SetUp {
    // Enough that every round pays for several folds of the journal.
    let transactions = size.scale(1000);
    let commit = |mut file: RedbFile| {
        let changes = transactions * KEYS_PER_COMMIT as u64;
        side(changes, move || file.commit(transactions, KEYS_PER_COMMIT))
    };
    Ok(Ok(Contest {
        ours: commit(RedbFile::create(Some(partitions), size)?),
        theirs: commit(RedbFile::create(None, size)?),
    }))
}

fn tcp_against_redis(size: Size) -> SetUp {
    let mut work = Work::new(size);
    // Most of the default memory budget.
    work.changes = size.scale(400_000);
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
