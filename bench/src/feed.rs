//! seqfeed's round: the engine alone, through its public API, with default settings.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use crossbeam_utils::{Backoff, CachePadded};
use seqfeed::{
    BoxError, Chunk, Config, Durability, Engine, Event, Partition, PartitionId, Request, Scanned,
    Seqno, Store, Subscription, View,
};

use crate::work::{Tally, WINDOW_CHANGES, Work};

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

/// An engine of one partition, kept from round to round as a host would keep it.
#[derive(Debug)]
pub struct Feed {
    engine: Engine,
    partition: Partition,
}

impl Feed {
    pub fn open() -> Result<Self> {
        let engine = Engine::open(NoStore, Config::new())?;
        let partition = engine.partition(0)?;
        Ok(Self { engine, partition })
    }

    pub fn subscribe(&self) -> Result<Subscription> {
        Ok(self.engine.subscribe(Request::from_now())?)
    }

    /// Publishes one transaction, whose first change is number `first`.
    #[inline(always)]
    pub fn publish(&self, work: &Work, first: u64) -> Result<()> {
        let mut transaction = self.partition.begin()?;
        for index in first..first + work.per_publish {
            let (key, value) = work.change(index);
            transaction.put(key, value)?;
        }
        transaction.publish(Durability::Synced);
        Ok(())
    }

    pub fn round(&self, work: &Work) -> Result<Duration> {
        let subscribe = |_| self.subscribe();
        let mut feeds = (0..work.subscribers)
            .map(subscribe)
            .collect::<Result<Vec<_>>>()?;
        let read_through = CachePadded::new(AtomicU64::new(0));
        let write = || {
            let written = self.write(work, &read_through);
            // The reader must not wait for changes that will never come.
            written.inspect_err(|_| self.engine.close())
        };
        let elapsed = work.time(write, |tallies| {
            let read = read(work, &mut feeds, tallies, &read_through);
            read_through.store(work.changes, Relaxed);
            read
        })?;
        ensure!(self.engine.stats().backfills == 0, "a backfill ran");
        Ok(elapsed)
    }

    /// The engine never holds a writer back, so the harness does, as a channel's capacity would.
    fn write(&self, work: &Work, read_through: &AtomicU64) -> Result<()> {
        let (mut written, mut allowed) = (0, WINDOW_CHANGES);
        while written < work.changes {
            if written + work.per_publish > allowed {
                let backoff = Backoff::new();
                while written + work.per_publish > allowed {
                    allowed = read_through.load(Relaxed) + WINDOW_CHANGES;
                    backoff.snooze();
                }
            }
            self.publish(work, written)?;
            written += work.per_publish;
        }
        Ok(())
    }
}

/// Always reads the subscriber that is furthest behind.
fn read(
    work: &Work,
    feeds: &mut [Subscription],
    tallies: &mut [Tally],
    read_through: &AtomicU64,
) -> Result<()> {
    loop {
        let slowest = feeds
            .iter_mut()
            .zip(&mut *tallies)
            .min_by_key(|(_, tally)| tally.changes);
        let Some((feed, tally)) = slowest.filter(|(_, tally)| tally.changes < work.changes) else {
            return Ok(());
        };
        read_through.store(tally.changes, Relaxed);
        let batch = match feed.recv()? {
            Some(Event::Batch(batch)) => batch,
            other => bail!("the feed gave {other:?}"),
        };
        let mut sum = *tally;
        for change in batch.changes() {
            sum.add(change.key(), change.value());
        }
        *tally = sum;
    }
}
