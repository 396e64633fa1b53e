//! One writer and one reader as a user would write them: no pinning, no pacing and no forced
//! inlining, with the partition's handle taken from a `Vec`.
//!
//! Nothing holds seqfeed's writer back, so a round is short enough to fit in the log.

use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use seqfeed::{Durability, Request};

use crate::feed::Feed;
use crate::workload::{Tally, Workload};

/// Three quarters of the default memory budget, in small changes.
pub const CHANGES: u64 = 380_000;

pub fn seqfeed(feed: &Feed, work: &Workload) -> Result<Duration> {
    let partitions = [feed.engine.partition(0)?].to_vec();
    let mut subscription = feed.engine.subscribe(Request::from_now())?;
    let write = || {
        for index in 0..work.changes {
            let (key, value) = work.change(index);
            let mut transaction = partitions[usize::from(key[0]) % partitions.len()].begin()?;
            transaction.put(key, value)?;
            transaction.publish(Durability::Synced);
        }
        Ok(())
    };
    let read = || {
        let mut tally = Tally::default();
        for batch in subscription.batches() {
            for change in batch?.changes() {
                tally.add(change.key(), change.value());
            }
            if tally.changes >= work.changes {
                break;
            }
        }
        Ok(tally)
    };
    // The reader must not wait for changes that will never come.
    let write = || write().inspect_err(|_: &anyhow::Error| feed.engine.close());
    let elapsed = time(work, write, read)?;
    feed.check_no_backfill().map(|()| elapsed)
}

pub fn crossbeam(work: &Workload) -> Result<Duration> {
    let (sender, receiver) = crossbeam_channel::bounded(work.size.window() as usize);
    let write =
        move || (0..work.changes).try_for_each(|index| Ok(sender.send(work.packed(index))?));
    let read = move || {
        let mut tally = Tally::default();
        (receiver.iter()).for_each(|message| work.unpack(&message, &mut tally));
        Ok(tally)
    };
    time(work, write, read)
}

fn time(
    work: &Workload,
    write: impl FnOnce() -> Result<()>,
    read: impl FnOnce() -> Result<Tally> + Send,
) -> Result<Duration> {
    let start = Instant::now();
    let (written, tally) = thread::scope(|scope| {
        let reader = scope.spawn(read);
        let written = write();
        (written, reader.join())
    });
    let elapsed = start.elapsed();
    written?;
    let tally = tally.unwrap_or_else(|panic| resume_unwind(panic))?;
    ensure!(tally == work.expected(), "other changes were read");
    Ok(elapsed)
}
