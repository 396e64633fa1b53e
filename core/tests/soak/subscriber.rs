//! Subscribers that come, stall and go, and that keep their batches or send them away.

use std::collections::VecDeque;
use std::sync::mpsc::SyncSender;
use std::time::Duration;
use std::{fmt, thread};

use fastrand::Rng;
use futures::StreamExt;
use futures::executor::block_on;
use seqfeed::{Event, RecvTimeoutError, Subscription, TryRecvError};

use crate::Round;
use crate::data::{self, Family, PARTITIONS};
use crate::held::{Held, release_all_but};
use crate::paths::Path;
use crate::reader::Reader;
use crate::watchdog::Status;

const HOARDED_BATCHES: usize = 24;

#[derive(Clone, Copy, Debug)]
enum Face {
    Blocking,
    Async,
    NonBlocking,
    Timed,
}

#[derive(Clone, Copy, Debug)]
enum Habit {
    Drop,
    Hoard,
    Send,
}

pub struct Subscriber {
    face: Face,
    only: Option<Family>,
    reader: Reader,
    visit: Option<Visit>,
}

/// One subscription. It can last for several rounds, and so moves between threads.
struct Visit {
    feed: Subscription,
    habit: Habit,
    hoard: VecDeque<Held>,
    was_in_memory: [bool; PARTITIONS as usize],
}

impl Subscriber {
    /// Any twelve in a row have each face with each kind of filter.
    pub fn new(index: usize) -> Self {
        let only = [None, Some(Family::Prefixed), Some(Family::Collected)][index % 3];
        Self {
            face: [Face::Blocking, Face::Async, Face::NonBlocking, Face::Timed][index % 4],
            only,
            reader: Reader::new(only),
            visit: None,
        }
    }

    pub fn follow(
        &mut self,
        round: &Round<'_>,
        mut rng: Rng,
        to_auditor: &SyncSender<Held>,
        status: &Status,
    ) {
        while !self.reader.has_all_of(round.number) {
            let visit =
                (self.visit).get_or_insert_with(|| Visit::new(round, &self.reader, &mut rng));
            status.set(format_args!("waiting for an event, {}", self.reader));
            let event = self.face.recv(&mut visit.feed);
            let Some(batch) = self.reader.take(&mut visit.feed, event, round.paths) else {
                continue;
            };
            let held = Held::new(batch);
            visit.note(&held, round);
            if rng.u8(..100) == 0 {
                status.set("stalled until the writers go on");
                let is_in_snapshot = !held.batch.is_consistent();
                (round.paths).add(Path::StallInSnapshot, is_in_snapshot.into());
                round.progress.stall(rng.usize(1..12));
            }
            match visit.habit {
                Habit::Drop => held.release(),
                Habit::Hoard => {
                    visit.hoard.push_back(held);
                    // What has been through a filter is a copy anyway.
                    if self.only.is_none() && visit.hoards_more_than_it_may_pin() {
                        round.paths.take(Path::SubscriptionPinLimit);
                    }
                    release_all_but(&mut visit.hoard, HOARDED_BATCHES);
                }
                Habit::Send => to_auditor.send(held).unwrap(),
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

    /// The batches outlive their subscription.
    pub fn leave(&mut self) {
        if let Some(Visit { feed, hoard, .. }) = self.visit.take() {
            drop(feed);
            hoard.into_iter().for_each(Held::release);
        }
    }
}

impl fmt::Display for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.only {
            None => write!(f, "{:?} subscriber", self.face),
            Some(family) => write!(f, "{:?} subscriber of {family:?}", self.face),
        }
    }
}

impl Face {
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
                // Short enough for the timeout to race with the wake-up.
                Self::Timed => match feed.recv_timeout(Duration::from_micros(200)) {
                    Err(RecvTimeoutError::Timeout) => continue,
                    next => next.unwrap(),
                },
            };
        };
        event.expect("the streams are endless")
    }
}

impl Visit {
    fn new(round: &Round<'_>, reader: &Reader, rng: &mut Rng) -> Self {
        let request = match rng.u8(..4) {
            0 => reader.request().latest_only(),
            1 => reader.request().include_buffered(),
            _ => reader.request(),
        };
        round.paths.take(Path::Subscription);
        Self {
            feed: round.engine.subscribe(request).unwrap(),
            habit: rng
                .choice([Habit::Drop, Habit::Hoard, Habit::Send])
                .unwrap(),
            hoard: VecDeque::new(),
            was_in_memory: Default::default(),
        }
    }

    fn note(&mut self, held: &Held, round: &Round<'_>) {
        let was_in_memory = &mut self.was_in_memory[usize::from(held.batch.partition())];
        if held.is_from_memory {
            *was_in_memory = true;
            let is_large = |value: &[u8]| value.len() > data::SEGMENT_BYTES;
            let large = held
                .batch
                .changes()
                .filter(|change| is_large(change.value()));
            round.paths.add(Path::LargeRecord, large.count() as u64);
            round.paths.take(Path::BatchFromMemory);
        } else if !held.batch.is_consistent() && std::mem::take(was_in_memory) {
            round.paths.take(Path::FallBack);
        }
    }

    fn hoards_more_than_it_may_pin(&self) -> bool {
        let from_memory = self.hoard.iter().filter(|held| held.is_from_memory);
        from_memory.count() * data::SEGMENT_BYTES > data::PIN_LIMIT_BYTES
    }
}
