//! The `latency_*` rows: the time from publish to delivery, at a fixed rate of writes.

use std::time::{Duration, Instant};

use anyhow::Result;
use seqfeed::Request;

use super::Measurement;
use crate::feed::Feed;
use crate::pacing::spin_until;
use crate::wake::{self, Delays, Schedule};
use crate::workload::{Size, Workload};

/// The distance between the cores changes, so the sides take turns in rounds this short.
const ROUNDS_PER_SECOND: u32 = 10;

/// A change is timed from when it was due, so a writer that falls behind hides no delay. The tail
/// is mostly due to the machine, so crossbeam's latency is reported too. Each figure is the median of the rounds.
pub fn latency(per_second: u32, seconds: u32) -> Result<Vec<Measurement>> {
    let (feed, mut work) = (Feed::open(1)?, Workload::new(Size::Small));
    // Write a full round first, because the log allocates its memory on first use.
    feed.write(&work)?;
    work.changes = u64::from(per_second / ROUNDS_PER_SECOND);
    let round = |_| {
        let ours = wake::of_feed(&feed, &work, at_rate(per_second))?;
        let request = Request::from_now().low_latency();
        let low = wake::of_request(&feed, request, &work, at_rate(per_second))?;
        let theirs = wake::of_crossbeam(&work, at_rate(per_second))?;
        let micros = |delays: &Delays, per_mille| delays.at(per_mille).as_secs_f64() * 1e6;
        Ok(Measurement::all([
            ("p50_us", micros(&ours, 500)),
            ("p99_us", micros(&ours, 990)),
            ("low_latency_p50_us", micros(&low, 500)),
            ("low_latency_p99_us", micros(&low, 990)),
            ("crossbeam_p50_us", micros(&theirs, 500)),
            ("crossbeam_p99_us", micros(&theirs, 990)),
            (
                "low_latency_p50_ratio",
                micros(&low, 500) / micros(&theirs, 500),
            ),
        ]))
    };
    let rounds = (0..seconds * ROUNDS_PER_SECOND).map(round);
    Ok(Measurement::medians(&rounds.collect::<Result<Vec<_>>>()?))
}

fn at_rate(per_second: u32) -> impl Schedule {
    let mut start = None;
    move |index: u64| {
        let since_start = Duration::from_nanos(index * 1_000_000_000 / u64::from(per_second));
        let due = *start.get_or_insert_with(Instant::now) + since_start;
        spin_until(due);
        due
    }
}
