//! The comparisons.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use seqfeed_bench::channel;
use seqfeed_bench::feed::Feed;
use seqfeed_bench::stored::{KEYS_PER_COMMIT, RedbFile, Stored};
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
        set_up: || against(channel::round, 1, 1),
    },
    Row {
        name: "one_vs_fixed_size",
        against: "the same channel with messages of one fixed size, and no allocation",
        set_up: || against(channel::round_inline, 1, 1),
    },
    Row {
        name: "eight_vs_crossbeam",
        against: "a channel each for 8 subscribers, drained by one thread",
        set_up: || against(channel::round, 1, 8),
    },
    Row {
        name: "batch_vs_crossbeam",
        against: "64 changes per message, against 64 per transaction",
        set_up: || against(channel::round, 64, 1),
    },
    Row {
        name: "backfill_vs_scan",
        against: "plain redb scanning the same rows, on one thread to our two",
        set_up: backfill_against_scan,
    },
    Row {
        name: "commit_vs_plain",
        against: "plain redb; 100 random keys per transaction, half overwrites, no fsync",
        set_up: || commit_against_plain(1),
    },
    Row {
        name: "commit_1024_vs_plain",
        against: "the same, with 1,024 partitions",
        set_up: || commit_against_plain(1024),
    },
];

/// Eight times the default memory budget.
const CHANGES_PER_ROUND: u64 = 4 << 20;

fn rate(changes: u64, elapsed: Duration) -> f64 {
    changes as f64 / elapsed.as_secs_f64()
}

fn against(
    peer: fn(&Work) -> Result<Duration>,
    per_publish: u64,
    subscribers: usize,
) -> Result<Contest> {
    let work = || Work::new(CHANGES_PER_ROUND, per_publish, subscribers);
    let (feed, ours, theirs) = (Feed::open()?, work(), work());
    Ok(Contest {
        ours: Box::new(move || Ok(rate(ours.changes, feed.round(&ours)?))),
        theirs: Box::new(move || Ok(rate(theirs.changes, peer(&theirs)?))),
    })
}

fn backfill_against_scan() -> Result<Contest> {
    const KEYS: u64 = 300_000;
    let ours = Rc::new(Stored::in_redb(KEYS)?);
    let theirs = Rc::clone(&ours);
    Ok(Contest {
        ours: Box::new(move || Ok(rate(KEYS, ours.backfill()?))),
        theirs: Box::new(move || Ok(rate(KEYS, theirs.scan()?))),
    })
}

fn commit_against_plain(partitions: u16) -> Result<Contest> {
    /// Enough that every round pays for several folds of the journal.
    const TRANSACTIONS: u64 = 1000;
    let side = |mut file: RedbFile| -> Side {
        let changes = TRANSACTIONS * KEYS_PER_COMMIT as u64;
        Box::new(move || Ok(rate(changes, file.commit(TRANSACTIONS)?)))
    };
    Ok(Contest {
        ours: side(RedbFile::create(Some(partitions))?),
        theirs: side(RedbFile::create(None)?),
    })
}
