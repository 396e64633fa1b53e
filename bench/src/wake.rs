//! Measures how long each change takes to reach a blocking reader, in seqfeed and in crossbeam. The
//! wake and latency rows differ in the schedule of their writes.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use seqfeed::Request;

use crate::feed::{Feed, count, next_batch};
use crate::pacing::spin_until;
use crate::workload::{Tally, Workload};

/// A function that waits until the change of that number is due, and returns when it was due.
pub trait Schedule: FnMut(u64) -> Instant + Send {}

impl<T: FnMut(u64) -> Instant + Send> Schedule for T {}

/// Waits far longer than either reader spins, so that it has parked.
pub fn once_parked(_: u64) -> Instant {
    spin_until(Instant::now() + Duration::from_micros(300))
}

/// The time from when each change was due until it had been read, sorted.
#[derive(Debug)]
pub struct Delays(Vec<Duration>);

impl Delays {
    pub fn at(&self, per_mille: usize) -> Duration {
        self.0[self.0.len() * per_mille / 1000]
    }
}

pub fn of_feed(feed: &Feed, work: &Workload, schedule: impl Schedule) -> Result<Delays> {
    of_request(feed, Request::from_now(), work, schedule)
}

pub fn of_request(
    feed: &Feed,
    request: Request,
    work: &Workload,
    schedule: impl Schedule,
) -> Result<Delays> {
    let mut subscription = feed.engine.subscribe(request)?;
    let write = |index| (feed.publish(work, index)).inspect_err(|_| feed.engine.close());
    let read = |tally: &mut _| next_batch(&mut subscription).map(|batch| count(&batch, tally));
    measure(work, schedule, write, read)
}

pub fn of_crossbeam(work: &Workload, schedule: impl Schedule) -> Result<Delays> {
    let (sender, receiver) = crossbeam_channel::bounded(work.size.window() as usize);
    let write =
        move |index| (sender.send(work.packed(index))).map_err(|_| anyhow!("the reader has gone"));
    measure(work, schedule, write, move |tally| {
        work.unpack(&receiver.recv()?, tally);
        Ok(())
    })
}

fn measure(
    work: &Workload,
    mut schedule: impl Schedule,
    mut write: impl FnMut(u64) -> Result<()> + Send,
    mut read: impl FnMut(&mut Tally) -> Result<()> + Send,
) -> Result<Delays> {
    // The vectors are filled now, so that no page fault is timed.
    let [mut due, mut delivered] = [(); 2].map(|()| vec![Instant::now(); work.changes as usize]);
    let write_all = || {
        for (index, due) in (0..).zip(&mut due) {
            *due = schedule(index);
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
    Ok(Delays(delays))
}
