//! How long a reader that has parked takes to get one change.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use crate::feed::{Feed, count, next_batch};
use crate::pacing::spin_until;
use crate::work::{Tally, Work};

/// Far longer than either reader spins before it parks.
const QUIET: Duration = Duration::from_micros(300);

pub fn of_feed(feed: &Feed, work: &Work) -> Result<Duration> {
    let mut subscription = feed.subscribe()?;
    let read = |tally: &mut _| next_batch(&mut subscription).map(|batch| count(&batch, tally));
    median(work, |index| feed.publish(work, index), read)
}

pub fn of_crossbeam(work: &Work) -> Result<Duration> {
    let (sender, receiver) = crossbeam_channel::bounded(work.size.window() as usize);
    let write =
        move |index| (sender.send(work.packed(index))).map_err(|_| anyhow!("the reader has gone"));
    median(work, write, move |tally| {
        work.unpack(&receiver.recv()?, tally);
        Ok(())
    })
}

fn median(
    work: &Work,
    write: impl FnMut(u64) -> Result<()> + Send,
    read: impl FnMut(&mut Tally) -> Result<()> + Send,
) -> Result<Duration> {
    let mut due = Instant::now();
    let quiet = move |_| {
        due = spin_until(due.max(Instant::now()) + QUIET);
        due
    };
    let delays = delays(work, quiet, write, read)?;
    Ok(delays[delays.len() / 2])
}

/// The time from when each change was due until it had been read, sorted. `wait` returns once a
/// change is due, and says when that was.
pub fn delays(
    work: &Work,
    mut wait: impl FnMut(u64) -> Instant + Send,
    mut write: impl FnMut(u64) -> Result<()> + Send,
    mut read: impl FnMut(&mut Tally) -> Result<()> + Send,
) -> Result<Vec<Duration>> {
    // Filled now, so that no page fault is timed.
    let [mut due, mut delivered] = [(); 2].map(|()| vec![Instant::now(); work.changes as usize]);
    let write_all = || {
        for (index, due) in (0..).zip(&mut due) {
            *due = wait(index);
            write(index)?;
        }
        Ok(())
    };
    work.time(write_all, |tallies| {
        let tally = &mut tallies[0];
        while tally.changes < work.changes {
            let before = tally.changes as usize;
            read(tally)?;
            ensure!(tally.changes <= work.changes, "too many changes came");
            delivered[before..tally.changes as usize].fill(Instant::now());
        }
        Ok(())
    })?;
    let mut delays = Vec::from_iter(delivered.iter().zip(due).map(|(&at, due)| at - due));
    delays.sort_unstable();
    Ok(delays)
}
