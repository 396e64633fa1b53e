//! The comparisons.

use std::time::Duration;

use anyhow::Result;
use seqfeed_bench::channel;
use seqfeed_bench::feed::Feed;
use seqfeed_bench::work::Work;

/// Runs one round, and returns its rate in changes a second.
type Side = Box<dyn FnMut() -> Result<f64>>;

pub struct Contest {
    pub ours: Side,
    pub theirs: Side,
}

pub struct Row {
    pub name: &'static str,
    pub against: &'static str,
    pub set_up: fn() -> Result<Contest>,
}

pub const ROWS: &[Row] = &[
    Row {
        name: "one_vs_crossbeam",
        against: "a bounded crossbeam-channel; 1 subscriber, 1 change per publish",
        set_up: || against_crossbeam(1, 1),
    },
    Row {
        name: "eight_vs_crossbeam",
        against: "a channel each for 8 subscribers, drained by one thread",
        set_up: || against_crossbeam(1, 8),
    },
    Row {
        name: "batch_vs_crossbeam",
        against: "64 changes per message, against 64 per transaction",
        set_up: || against_crossbeam(64, 1),
    },
];

/// Eight times the default memory budget.
const CHANGES_PER_ROUND: u64 = 4 << 20;

fn rate(changes: u64, elapsed: Duration) -> f64 {
    changes as f64 / elapsed.as_secs_f64()
}

fn against_crossbeam(per_publish: u64, subscribers: usize) -> Result<Contest> {
    let work = || Work::new(CHANGES_PER_ROUND, per_publish, subscribers);
    let (feed, ours, theirs) = (Feed::open()?, work(), work());
    Ok(Contest {
        ours: Box::new(move || Ok(rate(ours.changes, feed.round(&ours)?))),
        theirs: Box::new(move || Ok(rate(theirs.changes, channel::round(&theirs)?))),
    })
}
