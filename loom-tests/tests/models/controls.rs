//! Control experiments: the wake-up protocol of `ready` in miniature, and two wrong variants of it.
//! They show that loom finds the lost wake-ups. The *sender* is the thread that drains the stream.

use std::cell::Cell;
use std::rc::Rc;

use loom::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use loom::sync::atomic::{AtomicBool, AtomicUsize};

use crate::support::{Bound, Roles, model};

#[derive(Clone, Copy, Default, PartialEq)]
enum Protocol {
    /// The sender clears `items_ready` once it has found nothing.
    ClearAfterLooking,
    /// The sender does the same, but a completed backfill ignores the flag and queues the stream.
    ForcedNotify,
    /// The sender clears the flag first. This variant ships.
    #[default]
    ClearBeforeLooking,
}

#[derive(Default)]
struct Stream {
    protocol: Protocol,
    items: AtomicUsize,
    backfill_complete: AtomicBool,
    items_ready: AtomicBool,
    /// How often the stream has been put in the ready queue, and taken out.
    pushed: AtomicUsize,
    popped: Cell<usize>,
    sent_items: Cell<usize>,
    sent_end: Cell<bool>,
}

impl Stream {
    fn mutate(&self) {
        self.items.fetch_add(1, Release);
        self.notify(false);
    }

    fn complete_backfill(&self) {
        self.backfill_complete.store(true, Release);
        self.notify(self.protocol == Protocol::ForcedNotify);
    }

    fn notify(&self, forced: bool) {
        if !self.items_ready.swap(true, AcqRel) || forced {
            self.pushed.fetch_add(1, Release);
        }
    }

    /// Steps the stream until the ready queue is empty, which is when a sender would park.
    fn send(&self) {
        let clears_first = self.protocol == Protocol::ClearBeforeLooking;
        while self.popped.get() < self.pushed.load(Acquire) {
            self.popped.set(self.popped.get() + 1);
            if clears_first {
                self.items_ready.swap(false, AcqRel);
            }
            self.look();
            if !clears_first {
                self.items_ready.swap(false, AcqRel);
            }
        }
    }

    fn look(&self) {
        let complete = self.backfill_complete.load(Acquire);
        self.sent_items.set(self.items.load(Acquire));
        self.sent_end.set(complete);
    }
}

/// Races `work` against a sender that is taking the stream's first item. Afterwards the sender
/// gets every wake-up that it is owed, and must have sent `items`, and the end if `end` is set.
fn race_with_sender(protocol: Protocol, work: fn(&Stream), items: usize, end: bool) {
    model(Bound::Exhaustive, move |race| {
        let stream = Rc::new(Stream {
            protocol,
            ..Stream::default()
        });
        stream.mutate();
        let (worker, sender) = (Rc::clone(&stream), Rc::clone(&stream));
        race.role(move || work(&worker));
        race.role(move || sender.send());
        race.afterwards(move || {
            stream.send();
            let sent = (stream.sent_items.get(), stream.sent_end.get());
            let flagged = stream.items_ready.load(Acquire);
            assert!(!flagged, "the flag is set, and the stream is not queued");
            assert!(sent.0 == items, "lost wake-up: an item is never sent");
            assert!(sent.1 == end, "lost wake-up: the stream end is never sent");
        });
    });
}

fn backfill_race(protocol: Protocol) {
    race_with_sender(protocol, Stream::complete_backfill, 1, true);
}

fn mutation_race(protocol: Protocol) {
    race_with_sender(protocol, Stream::mutate, 2, false);
}

#[test]
#[should_panic(expected = "lost wake-up: the stream end is never sent")]
fn pre_fix_loses_the_stream_end() {
    backfill_race(Protocol::ClearAfterLooking);
}

#[test]
fn forced_notify_keeps_the_stream_end() {
    backfill_race(Protocol::ForcedNotify);
}

#[test]
#[should_panic(expected = "lost wake-up: an item is never sent")]
fn forced_notify_loses_a_mutation() {
    mutation_race(Protocol::ForcedNotify);
}

#[test]
fn clearing_first_keeps_the_stream_end() {
    backfill_race(Protocol::ClearBeforeLooking);
}

#[test]
fn clearing_first_keeps_a_mutation() {
    mutation_race(Protocol::ClearBeforeLooking);
}
