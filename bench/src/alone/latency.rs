//! From publish to delivery, at a fixed rate.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Figure;
use crate::feed::Feed;
use crate::pacing::spin_until;
use crate::wake::{self, Schedule};
use crate::work::{Size, Work};

/// A change is timed from when it was due, so a writer that falls behind hides nothing. The tail
/// is mostly the machine's, so crossbeam's is given beside it.
pub fn latency(per_second: u32, seconds: u32) -> Result<Vec<Figure>> {
    let (feed, mut work) = (Feed::open(1)?, Work::new(Size::Small));
    // The log takes its memory from the system on the first lap.
    feed.write(&work)?;
    work.changes = u64::from(per_second * seconds);
    let ours = wake::of_feed(&feed, &work, at_rate(per_second))?;
    let theirs = wake::of_crossbeam(&work, at_rate(per_second))?;
    let figures = [
        ("p50_us", &ours, 500),
        ("p99_us", &ours, 990),
        ("p999_us", &ours, 999),
        ("crossbeam_p50_us", &theirs, 500),
        ("crossbeam_p99_us", &theirs, 990),
        ("crossbeam_p999_us", &theirs, 999),
    ];
    Ok(figures
        .map(|(name, delays, per_mille)| Figure::micros(name, delays.at(per_mille)))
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
