//! The rows of `versus` that compare two rates: each row's name, target and set-up.
//! docs/performance.md lists the rows by these names.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use seqfeed_bench::feed::Feed;
use seqfeed_bench::peers::redis::Redis;
use seqfeed_bench::peers::{broadcast, crossbeam, mutex, rings};
use seqfeed_bench::plain;
use seqfeed_bench::stored::FilledStore;
use seqfeed_bench::tcp::Backlog;
use seqfeed_bench::wake::{self, once_parked};
use seqfeed_bench::workload::{Size, Workload};

use crate::comparison::{Comparison, Side};

/// A comparison, or the reason why it cannot run on this machine.
pub type SetUp = Result<Result<Comparison, &'static str>>;

/// How much data a row works on.
#[derive(Clone, Copy)]
pub struct Scale {
    pub size: Size,
    pub brief: bool,
}

impl Scale {
    fn work(self) -> Workload {
        let mut work = Workload::new(self.size);
        if self.brief {
            // This is still twice the memory budget, so the log reuses its segments.
            work.changes /= 4;
        }
        work
    }

    /// Returns how many keys to store, given the `count` for a full run of small values.
    fn stored(self, count: u64) -> u64 {
        self.size.scale(if self.brief { count / 10 } else { count })
    }
}

pub struct Row {
    pub name: &'static str,
    pub against: &'static str,
    /// The ratio that the row must reach with small values.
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
        name: "plain_vs_crossbeam",
        against: "the same, with both sides written plainly: no pinning, pacing or forced inlining",
        target: Some(3.0),
        set_up: |scale| {
            let (feed, mut work) = (Feed::open(1)?, scale.work());
            work.changes = scale.size.scale(plain::CHANGES);
            // The log allocates its memory on first use.
            feed.write(&scale.work())?;
            comparison(
                work,
                move |work| plain::seqfeed(&feed, work),
                plain::crossbeam,
            )
        },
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
        target: Some(1.2),
        set_up: |scale| against(crossbeam::round, batched(scale)),
    },
    Row {
        name: "batch_vs_ring",
        against: "rtrb copying the same bytes, paced and batched",
        target: Some(0.75),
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
        target: Some(0.6),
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
        against: "plain redb scanning the same rows, on one thread to our two; values inline",
        target: Some(0.7),
        set_up: backfill_against_scan,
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
        target: Some(0.7),
        set_up: |scale| against(rings::disruptor, scale.work()),
    },
];

fn side(changes: u64, mut round: impl FnMut() -> Result<Duration> + 'static) -> Side {
    Box::new(move || Ok(changes as f64 / round()?.as_secs_f64()))
}

/// Sets up a comparison in which both sides run the same workload.
fn comparison(
    work: Workload,
    ours: impl Fn(&Workload) -> Result<Duration> + 'static,
    theirs: impl Fn(&Workload) -> Result<Duration> + 'static,
) -> SetUp {
    let (changes, work) = (work.changes, Rc::new(work));
    let same = Rc::clone(&work);
    Ok(Ok(Comparison {
        ours: side(changes, move || ours(&work)),
        theirs: side(changes, move || theirs(&same)),
    }))
}

fn batched(scale: Scale) -> Workload {
    let mut work = scale.work();
    work.per_publish = 64;
    work
}

fn against(peer: fn(&Workload) -> Result<Duration>, work: Workload) -> SetUp {
    let feed = Feed::open(1)?;
    comparison(work, move |work| feed.round(work), peer)
}

fn stalled_against_none(scale: Scale) -> SetUp {
    let (feed, alone) = (Feed::open(1)?, Feed::open(1)?);
    let ours = move |work: &Workload| {
        let _stalled = feed.stall(work, 64)?;
        feed.write(work)
    };
    comparison(scale.work(), ours, move |work| alone.write(work))
}

fn many_against_one(scale: Scale) -> SetUp {
    let (many, one) = (Feed::open(1024)?, Feed::open(1)?);
    let ours = move |work: &Workload| many.round_by_seqno(work);
    comparison(scale.work(), ours, move |work| one.round_by_seqno(work))
}

fn wake_against_crossbeam(scale: Scale) -> SetUp {
    let work = || {
        let mut work = scale.work();
        work.changes = 500;
        work
    };
    let (feed, ours, theirs) = (Feed::open(1)?, work(), work());
    Ok(Ok(Comparison {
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
    let ours = Rc::new(FilledStore::in_redb(keys, scale.size)?);
    let theirs = Rc::clone(&ours);
    Ok(Ok(Comparison {
        ours: side(keys, move || ours.backfill()),
        theirs: side(keys, move || theirs.scan()),
    }))
}

fn backfill_against_a_tenth(scale: Scale) -> SetUp {
    let backfill = |keys| {
        let stored = FilledStore::in_redb(keys, scale.size)?;
        anyhow::Ok(side(keys, move || stored.backfill()))
    };
    let keys = scale.stored(200_000);
    Ok(Ok(Comparison {
        ours: backfill(10 * keys)?,
        theirs: backfill(keys)?,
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
    comparison(
        work,
        move |work| backlog.catch_up(work),
        move |work| redis.catch_up(work),
    )
}
