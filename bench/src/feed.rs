//! seqfeed's side of the in-memory benchmarks: the engine alone, through its public API, with
//! default settings. A round fails if any reader needs a backfill.

use std::panic::resume_unwind;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use seqfeed::{
    Batch, BoxError, Chunk, Config, Durability, Engine, Event, Partition, PartitionId, Request,
    Scanned, Seqno, Store, Subscription, View,
};

use crate::pacing::Window;
use crate::workload::{Tally, Workload, race};

/// A store that costs nothing per write, because it keeps nothing. It cannot serve a backfill, so
/// a round in which a reader falls out of memory fails.
#[derive(Debug)]
struct NoStore;

impl Store for NoStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(Vec::new())
    }

    fn save_state(&self, _: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }

    fn view(&self, _: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(NoStore))
    }

    fn purge(&self, _: PartitionId, _: Seqno) -> Result<Seqno, BoxError> {
        Ok(Seqno::ZERO)
    }

    fn clear(&self, _: PartitionId) -> Result<(), BoxError> {
        Ok(())
    }
}

impl View for NoStore {
    fn high_seqno(&self) -> Seqno {
        Seqno::ZERO
    }

    fn purge_seqno(&self) -> Seqno {
        Seqno::ZERO
    }

    fn scan(&mut self, _: Seqno, _: &mut Chunk) -> Result<Scanned, BoxError> {
        Ok(Scanned::All)
    }
}

/// An engine, kept from round to round as a host would keep it.
#[derive(Debug)]
pub struct Feed {
    pub engine: Engine,
    partitions: Vec<Partition>,
}

impl Feed {
    /// Opens an engine. `partitions` must be a power of two.
    pub fn open(partitions: u16) -> Result<Self> {
        let engine = Engine::open(NoStore, Config::new().partitions(partitions))?;
        let partitions = (0..partitions).map(|id| engine.partition(id));
        let partitions = partitions.collect::<Result<_, _>>()?;
        Ok(Self { engine, partitions })
    }

    pub fn subscribe(&self) -> Result<Subscription> {
        Ok(self.engine.subscribe(Request::from_now())?)
    }

    /// Publishes one transaction, whose first change is number `first`. The partitions take turns
    /// in a scattered order, so that no two changes in a row are near each other in memory.
    #[inline(always)]
    pub fn publish(&self, work: &Workload, first: u64) -> Result<()> {
        let partition = (first as usize * 397) & (self.partitions.len() - 1);
        publish(&self.partitions[partition], work, first, work.per_publish)
    }

    /// Times the writer, with nobody reading.
    pub fn write(&self, work: &Workload) -> Result<Duration> {
        let (start, open) = (Instant::now(), Window::default());
        open.mark_read(u64::MAX);
        self.write_within(&open, work).map(|()| start.elapsed())
    }

    /// Returns subscribers that have each taken a batch, hold it, and read no more.
    pub fn stall(&self, work: &Workload, subscribers: usize) -> Result<Vec<(Subscription, Batch)>> {
        let stall = |_| {
            let mut feed = self.subscribe()?;
            self.publish(work, 0)?;
            let batch = next_batch(&mut feed)?;
            Ok((feed, batch))
        };
        (0..subscribers).map(stall).collect()
    }

    /// Times the writer and the subscribers of one partition.
    pub fn round(&self, work: &Workload) -> Result<Duration> {
        let feeds = (0..work.subscribers).map(|_| self.subscribe());
        let (mut feeds, window) = (feeds.collect::<Result<Vec<_>>>()?, Window::default());
        let elapsed = work.time(
            || self.write_within(&window, work),
            |tallies| window.read(|| read(work, &mut feeds, tallies, &window)),
        )?;
        self.check_no_backfill().map(|()| elapsed)
    }

    /// Times the writer and one subscriber to any number of partitions. Partitions have no order
    /// among themselves, so order is checked by seqno.
    pub fn round_by_seqno(&self, work: &Workload) -> Result<Duration> {
        let (mut feed, window, mut tally) =
            (self.subscribe()?, Window::default(), Tally::default());
        let mut seqnos = Vec::from_iter(self.partitions.iter().map(|each| each.high_seqno().0));
        let read = || {
            while tally.changes < work.changes {
                let batch = next_batch(&mut feed)?;
                let (seqno, mut sum) = (&mut seqnos[usize::from(batch.partition())], tally);
                for change in batch.changes() {
                    *seqno += 1;
                    ensure!(change.seqno().0 == *seqno, "a change is out of order");
                    sum.add(change.key(), change.value());
                }
                // Updating the window for every small batch would cost both threads more than the
                // batch.
                if sum.changes / 256 > tally.changes / 256 {
                    window.mark_read(sum.changes);
                }
                tally = sum;
            }
            Ok(())
        };
        let elapsed = race(|| self.write_within(&window, work), || window.read(read))?;
        ensure!(
            tally.has_the_changes_of(&work.expected()),
            "other changes were read"
        );
        self.check_no_backfill().map(|()| elapsed)
    }

    /// Times one writer for each partition, all at once, and their one subscriber if `work` has
    /// any. Each writes all of `work`. No thread is pinned, since there can be more than cores.
    pub fn round_of_writers(&self, work: &Workload) -> Result<Duration> {
        let (before, writers) = (self.published(), self.partitions.len());
        let mut feed = (work.subscribers > 0)
            .then(|| self.subscribe())
            .transpose()?;
        let windows = Vec::from_iter((0..writers).map(|_| Window::default()));
        let (mut tallies, barrier) = (vec![Tally::default(); writers], Barrier::new(writers));
        let write = |partition, window: &Window| {
            barrier.wait();
            let start = Instant::now();
            let written = window.write(work, |first| {
                publish(partition, work, first, work.per_publish)
            });
            written.map(|()| start).inspect_err(|_| self.engine.close())
        };
        let elapsed = thread::scope(|scope| {
            let threads = (self.partitions.iter().zip(&windows))
                .map(|(partition, window)| scope.spawn(move || write(partition, window)));
            let threads = Vec::from_iter(threads);
            let read =
                (feed.as_mut()).map(|feed| read_partitions(work, feed, &mut tallies, &windows));
            windows.iter().for_each(|window| window.mark_read(u64::MAX));
            let starts = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
            let start = starts.collect::<Result<Vec<_>>>()?.into_iter().min();
            read.transpose()?;
            anyhow::Ok(start.context("there is no partition")?.elapsed())
        })?;
        ensure!(
            self.published() - before == work.changes * writers as u64,
            "another number of changes was published"
        );
        ensure!(
            feed.is_none() || tallies == vec![work.expected(); writers],
            "other changes were read"
        );
        self.check_no_backfill().map(|()| elapsed)
    }

    /// Returns how many changes all the partitions have published.
    pub fn published(&self) -> u64 {
        self.partitions.iter().map(|each| each.high_seqno().0).sum()
    }

    fn write_within(&self, window: &Window, work: &Workload) -> Result<()> {
        // A real host with one partition and one change a commit would have no loop over either.
        let written = match (&self.partitions[..], work.per_publish) {
            ([only], 1) => window.write(
                work,
                #[inline(always)]
                |first| publish(only, work, first, 1),
            ),
            _ => window.write(
                work,
                #[inline(always)]
                |first| self.publish(work, first),
            ),
        };
        // The reader must not wait for changes that will never come.
        written.inspect_err(|_| self.engine.close())
    }

    pub fn check_no_backfill(&self) -> Result<()> {
        ensure!(self.engine.stats().backfills == 0, "a backfill ran");
        Ok(())
    }
}

#[inline(always)]
fn publish(partition: &Partition, work: &Workload, first: u64, changes: u64) -> Result<()> {
    let mut transaction = partition.begin()?;
    for index in 0..changes {
        let (key, value) = work.change(first + index);
        transaction.put(key, value)?;
    }
    transaction.publish(Durability::Synced);
    Ok(())
}

#[inline]
pub fn next_batch(feed: &mut Subscription) -> Result<Batch> {
    match feed.recv()? {
        Some(Event::Batch(batch)) => Ok(batch),
        other => bail!("the feed gave {other:?}"),
    }
}

#[inline(never)]
pub fn count(batch: &Batch, tally: &mut Tally) {
    let mut sum = *tally;
    for change in batch.changes() {
        sum.add(change.key(), change.value());
    }
    *tally = sum;
}

/// Reads all of `work` from each partition, which has a tally and a window of its own.
fn read_partitions(
    work: &Workload,
    feed: &mut Subscription,
    tallies: &mut [Tally],
    windows: &[Window],
) -> Result<()> {
    while tallies.iter().any(|tally| tally.changes < work.changes) {
        let batch = next_batch(feed)?;
        let partition = usize::from(batch.partition());
        count(&batch, &mut tallies[partition]);
        windows[partition].mark_read(tallies[partition].changes);
    }
    Ok(())
}

/// Always reads the subscriber that is furthest behind.
fn read(
    work: &Workload,
    feeds: &mut [Subscription],
    tallies: &mut [Tally],
    window: &Window,
) -> Result<()> {
    loop {
        let slowest = feeds
            .iter_mut()
            .zip(&mut *tallies)
            .min_by_key(|(_, tally)| tally.changes);
        let Some((feed, tally)) = slowest.filter(|(_, tally)| tally.changes < work.changes) else {
            return Ok(());
        };
        window.mark_read(tally.changes);
        count(&next_batch(feed)?, tally);
    }
}
