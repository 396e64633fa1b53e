//! The `latency_*` rows: the time from publish to delivery, at a fixed rate of writes.

use std::time::{Duration, Instant};

use anyhow::Result;
use seqfeed::Request;

use super::Measurement;
use crate::feed::Feed;
use crate::pacing::spin_until;
use crate::wake::{self, Schedule};
use crate::workload::{Size, Workload};

/// A change is timed from when it was due, so a writer that falls behind hides no delay. The tail
/// is mostly due to the machine, so crossbeam's latency is reported too.
pub fn latency(per_second: u32, seconds: u32) -> Result<Vec<Measurement>> {
    let (feed, mut work) = (Feed::open(1)?, Workload::new(Size::Small));
    // Write a full round first, because the log allocates its memory on first use.
    feed.write(&work)?;
    work.changes = u64::from(per_second * seconds);
    let ours = wake::of_feed(&feed, &work, at_rate(per_second))?;
    let request = Request::from_now().low_latency();
    let low = wake::of_request(&feed, request, &work, at_rate(per_second))?;
    let theirs = wake::of_crossbeam(&work, at_rate(per_second))?;
    let measurements = [
        ("p50_us", &ours, 500),
        ("p99_us", &ours, 990),
        ("p999_us", &ours, 999),
        ("low_latency_p50_us", &low, 500),
        ("low_latency_p99_us", &low, 990),
        ("crossbeam_p50_us", &theirs, 500),
        ("crossbeam_p99_us", &theirs, 990),
        ("crossbeam_p999_us", &theirs, 999),
    ];
    Ok(measurements
        .map(|(name, delays, per_mille)| Measurement::micros(name, delays.at(per_mille)))
        .into())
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
