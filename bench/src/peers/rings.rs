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
use crate::work::{Size, Work};

/// Written in place, and committed once for each publish. With slots of one fixed size, nothing is
/// framed or cleared first, as a ring of bytes would need.
pub fn rtrb(work: &Work) -> Result<Duration> {
    match work.size {
        Size::Small => rtrb_of::<SMALL>(work),
        Size::Large => rtrb_of::<LARGE>(work),
    }
}

fn rtrb_of<const BYTES: usize>(work: &Work) -> Result<Duration> {
    let (mut producer, mut consumer) = RingBuffer::new(work.size.window() as usize);
    let slot_for = |index| {
        let mut slot = [0; BYTES];
        work.fill(index, &mut slot);
        slot
    };
    let write = move || {
        let slots = work.per_publish as usize;
        for first in work.publishes() {
            let backoff = Backoff::new();
            while producer.cached_slots() < slots && producer.slots() < slots {
                ensure!(!producer.is_abandoned(), "the reader has gone");
                backoff.snooze();
            }
            producer
                .write_chunk_uninit(slots)?
                .fill_from_iter((first..).map(slot_for));
        }
        Ok(())
    };
    work.time(write, move |tallies| {
        let (tally, mut pace) = (&mut tallies[0], Pace::start());
        while tally.changes < work.changes {
            pace.wait();
            let (is_abandoned, slots) = (consumer.is_abandoned(), consumer.slots());
            ensure!(slots > 0 || !is_abandoned, "the writer has gone");
            let chunk = consumer.read_chunk(slots)?;
            work.unpack(chunk.as_slices().0.as_flattened(), tally);
            work.unpack(chunk.as_slices().1.as_flattened(), tally);
            chunk.commit_all();
        }
        Ok(())
    })
}

/// The same slots, published one at a time.
pub fn disruptor(work: &Work) -> Result<Duration> {
    match work.size {
        Size::Small => disruptor_of::<SMALL>(work),
        Size::Large => disruptor_of::<LARGE>(work),
    }
}

fn disruptor_of<const BYTES: usize>(work: &Work) -> Result<Duration> {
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
