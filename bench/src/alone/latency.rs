//! From publish to delivery, at a fixed rate.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Figure;
use crate::feed::{Feed, count, next_batch};
use crate::pacing::spin_until;
use crate::wake::delays;
use crate::work::{Size, Work};

/// A change is timed from when it was due, so a writer that falls behind hides nothing.
pub fn latency(per_second: u32, seconds: u32) -> Result<Vec<Figure>> {
    let (feed, mut work) = (Feed::open(1)?, Work::new(Size::Small));
    // The log takes its memory from the system on the first lap.
    feed.write(&work)?;
    work.changes = u64::from(per_second * seconds);
    let (mut subscription, mut start) = (feed.subscribe()?, None);
    let wait = |index| {
        let since_start = Duration::from_nanos(index * 1_000_000_000 / u64::from(per_second));
        let due = *start.get_or_insert_with(Instant::now) + since_start;
        spin_until(due);
        due
    };
    let read = |tally: &mut _| next_batch(&mut subscription).map(|batch| count(&batch, tally));
    let delays = delays(&work, wait, |index| feed.publish(&work, index), read)?;
    let at = |(name, per_mille)| Figure::micros(name, delays[delays.len() * per_mille / 1000]);
    Ok([("p50_us", 500), ("p99_us", 990), ("p999_us", 999)]
        .map(at)
        .into())
}
