//! Models of a stream against the backfill thread, which reads the store for it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use seqfeed_loom::{EndReason, Request};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::{CHUNK_BYTES, Host, Race, Reader, Roles, SMALL_BYTES, model};

/// The `complete_backfill` race: the scan completes just as the stream finds its queue empty.
/// The reader steps until it is idle, and steps again in `check` only if it has been notified.
fn backfill_race(race: &mut Race, request: Request, check: fn(&Host, &mut Reader)) {
    let (host, background) = Host::open(&[SMALL_BYTES]);
    let reader = Rc::new(RefCell::new(host.start_backfill(request)));
    let racer = Rc::clone(&reader);
    race.background_step(background);
    race.role(move || racer.borrow_mut().read_until_idle());
    race.afterwards(move || {
        check(&host, &mut reader.borrow_mut());
        assert_eq!(host.backfills(), 1);
    });
}

#[test]
fn backfill_race_bounded() {
    model(Exhaustive, |race| {
        backfill_race(race, Request::from_start().until_now(), |_, reader| {
            reader.read_until_idle();
            assert_eq!(reader.count(), 1);
            assert_eq!(reader.end, Some(EndReason::Reached));
        });
    });
}

/// A stream that is left in backfill never sets its wait flag, so the publish cannot wake it.
#[test]
fn backfill_race_endless() {
    model(Exhaustive, |race| {
        backfill_race(race, Request::from_start(), |host, reader| {
            host.publish(&[SMALL_BYTES]);
            reader.read_until_idle();
            assert_eq!((reader.count(), reader.end), (2, None));
        });
    });
}

/// This model and the next repeat those two races, with a reader that parks whenever it is idle.
#[test]
fn parked_bounded_stream_ends() {
    model(Preemptions(5), |race| {
        let (host, mut background) = Host::open(&[SMALL_BYTES]);
        let mut reader = host.start_backfill(Request::from_start().until_now());
        race.named_role("backfill", move || {
            assert!(background.stepper().step(Instant::now()));
        });
        race.named_role("reader", move || {
            assert_eq!(reader.read_to_end(), EndReason::Reached);
            assert_eq!((reader.count(), host.backfills()), (1, 1));
        });
    });
}

#[test]
fn parked_endless_stream_goes_on() {
    model(Preemptions(3), |race| {
        let (host, mut background) = Host::open(&[SMALL_BYTES]);
        let mut reader = host.start_backfill(Request::from_start());
        let writer = host.clone();
        race.role(move || {
            assert!(background.stepper().step(Instant::now()));
            writer.publish(&[SMALL_BYTES]);
        });
        race.role(move || {
            reader.read(2);
            assert_eq!(host.backfills(), 1);
        });
    });
}

fn backfill_on_its_thread(race: &mut Race, record_bytes: &[usize]) {
    let (host, background) = Host::open(record_bytes);
    let mut reader = host.subscribe(Request::from_start().until_now());
    let stored = record_bytes.len();
    race.against_background(host, background, move |host| {
        assert_eq!(reader.read_to_end(), EndReason::Reached);
        assert_eq!((reader.count(), host.backfills()), (stored, 1));
    });
}

#[test]
fn request_vs_idle_thread() {
    model(Preemptions(2), |race| {
        backfill_on_its_thread(race, &[SMALL_BYTES])
    });
}

/// After one chunk the stream checks again without a wake-up, just as the last chunk may arrive.
#[test]
fn last_chunk_vs_complete() {
    model(Preemptions(2), |race| {
        backfill_on_its_thread(race, &[CHUNK_BYTES; 2])
    });
}

/// The scan has one chunk more than may be in flight, so each side must wake the other.
#[test]
fn backfill_in_chunks() {
    model(Preemptions(2), |race| {
        backfill_on_its_thread(race, &[CHUNK_BYTES; 5])
    });
}

/// Requests that come while the scan is queued share one entry, and each must still be answered.
#[test]
fn scan_runs_ahead_of_reader() {
    model(Preemptions(3), |race| {
        let (host, background) = Host::open(&[CHUNK_BYTES; 2]);
        let mut reader = host.start_backfill(Request::from_start().until_now());
        race.against_background(host, background, move |host| {
            host.store.wait_for_a_scan();
            assert_eq!(reader.read_to_end(), EndReason::Reached);
            assert_eq!((reader.count(), host.backfills()), (2, 1));
        });
    });
}

/// The view may lack the commit, have it, or have it before it is published.
#[test]
fn publish_vs_backfill() {
    model(Preemptions(1), |race| {
        let (host, background) = Host::open(&[SMALL_BYTES]);
        let mut reader = host.start_backfill(Request::from_start());
        let writer = host.clone();
        race.background(background);
        race.role(move || writer.publish(&[SMALL_BYTES]));
        race.role(move || {
            reader.read(2);
            assert_eq!(host.backfills(), 1);
            host.engine.close();
        });
    });
}

#[test]
fn unsubscribe_vs_backfill() {
    model(Preemptions(3), |race| {
        let (host, background) = Host::open(&[CHUNK_BYTES; 5]);
        let mut reader = Some(host.start_backfill(Request::from_start()));
        race.against_background(host, background, move |host| {
            drop(reader.take());
            host.store.wait_for_views_to_close();
        });
    });
}
