//! Bare ring buffers with a paced reader: the limit for handing bytes to another thread.
//!
//! They keep no history, so their memory stays in the caches, and their writers wait for room.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use crossbeam_utils::Backoff;
use disruptor::{BusySpin, Polling, Producer, build_single_producer};
use rtrb::RingBuffer;

use super::{LARGE, SMALL};
use crate::pacing::Pace;
use crate::workload::{KEY_BYTES, Size, Workload};

/// A ring of bytes, written in place and committed once for each publish. Its capacity is a whole
/// number of publishes, so none wraps.
///
/// A chunk is cleared before it is written. That is still the fastest form without `unsafe`: slots
/// of one fixed size, filled from an iterator, are a third slower.
pub fn rtrb(work: &Workload) -> Result<Duration> {
    let change_bytes = work.size.change_bytes();
    let (mut producer, mut consumer) =
        RingBuffer::<u8>::new(work.size.window() as usize * change_bytes);
    let write = move || {
        let bytes = work.per_publish as usize * change_bytes;
        for first in work.publishes() {
            let backoff = Backoff::new();
            while producer.cached_slots() < bytes && producer.slots() < bytes {
                ensure!(!producer.is_abandoned(), "the reader has gone");
                backoff.snooze();
            }
            let mut chunk = producer.write_chunk(bytes)?;
            for (slot, index) in
                (chunk.as_mut_slices().0.chunks_exact_mut(change_bytes)).zip(first..)
            {
                let (key, value) = work.change(index);
                slot[..KEY_BYTES].copy_from_slice(key);
                slot[KEY_BYTES..].copy_from_slice(value);
            }
            chunk.commit_all();
        }
        Ok(())
    };
    work.time(write, move |tallies| {
        let (tally, mut pace) = (&mut tallies[0], Pace::start());
        while tally.changes < work.changes {
            pace.wait();
            let (is_abandoned, bytes) = (consumer.is_abandoned(), consumer.slots());
            ensure!(bytes > 0 || !is_abandoned, "the writer has gone");
            let chunk = consumer.read_chunk(bytes)?;
            work.unpack(chunk.as_slices().0, tally);
            work.unpack(chunk.as_slices().1, tally);
            chunk.commit_all();
        }
        Ok(())
    })
}

/// A ring of slots of one fixed size, published one at a time.
pub fn disruptor(work: &Workload) -> Result<Duration> {
    match work.size {
        Size::Small => disruptor_of::<SMALL>(work),
        Size::Large => disruptor_of::<LARGE>(work),
    }
}

fn disruptor_of<const BYTES: usize>(work: &Workload) -> Result<Duration> {
    let ring = build_single_producer(work.size.window() as usize, || [0; BYTES], BusySpin);
    let (mut poller, ring) = ring.new_event_poller();
    let mut producer = ring.build();
    let write = move || {
        for index in work.publishes() {
            producer.publish(|slot| work.fill(index, slot));
        }
        Ok(())
    };
    work.time(write, move |tallies| {
        let (tally, mut pace) = (&mut tallies[0], Pace::start());
        while tally.changes < work.changes {
            pace.wait();
            match poller.poll() {
                Ok(mut slots) => (&mut slots).for_each(|slot| work.unpack(slot, tally)),
                Err(Polling::NoEvents) => {}
                Err(Polling::Shutdown) => bail!("the writer has gone"),
            }
        }
        Ok(())
    })
}
