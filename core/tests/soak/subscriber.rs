//! The subscriber threads, which join, stall and leave at random. Between them they use every
//! receive method and filter, and they drop their batches, keep them or send them to the auditor.

use std::collections::VecDeque;
use std::sync::mpsc::SyncSender;
use std::time::Duration;
use std::{fmt, thread};

use fastrand::Rng;
use futures::StreamExt;
use futures::executor::block_on;
use seqfeed::{Change, Event, RecvTimeoutError, Subscription, TryRecvError};

use crate::Round;
use crate::data::{self, KeyGroup, PARTITIONS};
use crate::held::{HeldBatch, release_all_but};
use crate::paths::RarePath;
use crate::reader::Reader;
use crate::watchdog::ThreadStatus;

const KEPT_BATCHES: usize = 24;

#[derive(Clone, Copy, Debug)]
enum RecvMethod {
    Blocking,
    Async,
    NonBlocking,
    Timed,
}

#[derive(Clone, Copy, Debug)]
enum BatchUse {
    Drop,
    Keep,
    Send,
}

pub struct Subscriber {
    method: RecvMethod,
    only: Option<KeyGroup>,
    reader: Reader,
    open: Option<OpenFeed>,
}

/// A subscriber's current subscription. It can last several rounds, and so moves between threads.
struct OpenFeed {
    feed: Subscription,
    batch_use: BatchUse,
    kept: VecDeque<HeldBatch>,
    was_in_memory: [bool; PARTITIONS as usize],
}

impl Subscriber {
    /// Any twelve consecutive indexes cover each receive method with each kind of filter.
    pub fn new(index: usize) -> Self {
        let only = [None, Some(KeyGroup::Prefixed), Some(KeyGroup::InCollection)][index % 3];
        Self {
            method: [
                RecvMethod::Blocking,
                RecvMethod::Async,
                RecvMethod::NonBlocking,
                RecvMethod::Timed,
            ][index % 4],
            only,
            reader: Reader::new(only),
            open: None,
        }
    }

    pub fn follow(
        &mut self,
        round: &Round<'_>,
        mut rng: Rng,
        to_auditor: &SyncSender<HeldBatch>,
        status: &ThreadStatus,
    ) {
        while !self.reader.has_all_of(round.number) {
            let open =
                (self.open).get_or_insert_with(|| OpenFeed::new(round, &self.reader, &mut rng));
            status.set(format_args!("waiting for an event, {}", self.reader));
            let event = self.method.recv(&mut open.feed);
            let Some(batch) = self.reader.handle(&mut open.feed, event, round.paths) else {
                continue;
            };
            let held = HeldBatch::new(batch);
            open.count_paths(&held, round);
            if rng.u8(..100) == 0 {
                status.set("stalled until the writers go on");
                let is_in_snapshot = !held.batch.is_consistent();
                (round.paths).add(RarePath::StallInSnapshot, is_in_snapshot.into());
                round.progress.stall(rng.usize(1..12));
            }
            match open.batch_use {
                BatchUse::Drop => held.release(),
                BatchUse::Keep => {
                    open.kept.push_back(held);
                    // A filtered batch is a copy, and pins nothing.
                    if self.only.is_none() && open.exceeds_pin_limit() {
                        round.paths.hit(RarePath::SubscriptionPinLimit);
                    }
                    release_all_but(&mut open.kept, KEPT_BATCHES);
                }
                BatchUse::Send => to_auditor.send(held).unwrap(),
            }
            if rng.u8(..150) == 0 {
                status.set("unsubscribing");
                self.leave();
                if rng.u8(..4) == 0 {
                    self.reader.forget_all();
                }
            }
        }
        self.reader.assert_equal_to(round.store);
    }

    /// Unsubscribes, and then checks the kept batches, which must outlive their subscription.
    pub fn leave(&mut self) {
        if let Some(OpenFeed { feed, kept, .. }) = self.open.take() {
            drop(feed);
            kept.into_iter().for_each(HeldBatch::release);
        }
    }
}

impl fmt::Display for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.only {
            None => write!(f, "{:?} subscriber", self.method),
            Some(group) => write!(f, "{:?} subscriber of {group:?}", self.method),
        }
    }
}

impl RecvMethod {
    fn recv(self, feed: &mut Subscription) -> Event {
        let event = loop {
            break match self {
                Self::Blocking => feed.recv().unwrap(),
                Self::Async => block_on(feed.next()).transpose().unwrap(),
                Self::NonBlocking => match feed.try_recv() {
                    Err(TryRecvError::Empty) => {
                        thread::yield_now();
                        continue;
                    }
                    next => next.unwrap(),
                },
                // The timeout is short enough to race with the wake-up.
                Self::Timed => match feed.recv_timeout(Duration::from_micros(200)) {
                    Err(RecvTimeoutError::Timeout) => continue,
                    next => next.unwrap(),
                },
            };
        };
        event.expect("the streams are endless")
    }
}

impl OpenFeed {
    fn new(round: &Round<'_>, reader: &Reader, rng: &mut Rng) -> Self {
        let request = match rng.u8(..4) {
            0 => reader.request().latest_only(),
            1 => reader.request().include_buffered(),
            _ => reader.request(),
        };
        round.paths.hit(RarePath::Subscription);
        Self {
            feed: round.engine.subscribe(request).unwrap(),
            batch_use: rng
                .choice([BatchUse::Drop, BatchUse::Keep, BatchUse::Send])
                .unwrap(),
            kept: VecDeque::new(),
            was_in_memory: Default::default(),
        }
    }

    fn count_paths(&mut self, held: &HeldBatch, round: &Round<'_>) {
        let was_in_memory = &mut self.was_in_memory[usize::from(held.batch.partition())];
        if held.is_from_memory {
            *was_in_memory = true;
            let is_large = |change: &Change<'_>| change.value().len() > data::SEGMENT_BYTES;
            let large = held.batch.changes().filter(is_large);
            round.paths.add(RarePath::LargeRecord, large.count() as u64);
            round.paths.hit(RarePath::BatchFromMemory);
        } else if !held.batch.is_consistent() && std::mem::take(was_in_memory) {
            round.paths.hit(RarePath::FallBack);
        }
    }

    fn exceeds_pin_limit(&self) -> bool {
        let from_memory = self.kept.iter().filter(|held| held.is_from_memory);
        from_memory.count() * data::SEGMENT_BYTES > data::PIN_LIMIT_BYTES
    }
}
