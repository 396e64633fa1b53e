//! Models of a writer against a reader that is going to sleep.

use std::task::{Context, Waker};

use seqfeed_loom::{Durability, Request};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::{Host, Race, Roles, SMALL_BYTES, block_on, model};

fn read_from_memory(race: &mut Race, host: &Host, request: Request, count: usize) {
    let (mut reader, host) = (host.subscribe(request), host.clone());
    race.role(move || {
        reader.read(count);
        assert_eq!(host.backfills(), 0);
    });
}

#[test]
fn publish_vs_sleep() {
    model(Exhaustive, |race| {
        let (host, _) = Host::open(&[]);
        read_from_memory(race, &host, Request::from_start(), 1);
        race.role(move || host.publish(&[SMALL_BYTES]));
    });
}

#[test]
fn buffered_publish_vs_sleep() {
    model(Exhaustive, |race| {
        let (host, _) = Host::open(&[]);
        read_from_memory(race, &host, Request::from_start().include_buffered(), 1);
        race.role(move || host.publish_as(Durability::Buffered, &[SMALL_BYTES]));
    });
}

#[test]
fn watermark_vs_sleep() {
    model(Exhaustive, |race| {
        let (host, _) = Host::open(&[]);
        read_from_memory(race, &host, Request::from_start(), 1);
        race.role(move || {
            host.publish_as(Durability::Buffered, &[SMALL_BYTES]);
            host.partition.sync_point().mark_durable();
        });
    });
}

/// Only the writer thread syncs what the reader waits for.
#[test]
fn until_now_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[]);
        host.publish_as(Durability::Buffered, &[SMALL_BYTES]);
        race.against_background(host, background, move |host| {
            host.subscribe(Request::from_start().until_now()).read(1);
        });
    });
}

/// The reader sets its wait flag again while the writer is clearing it, and reuses its queue slot.
#[test]
fn publish_vs_rearm() {
    model(Preemptions(3), |race| {
        let (host, _) = Host::open(&[]);
        read_from_memory(race, &host, Request::from_start(), 2);
        race.role(move || (0..2).for_each(|_| host.publish(&[SMALL_BYTES])));
    });
}

/// The writer clears a wait flag that one reader set, and that the other relies on too.
#[test]
fn publish_vs_two_sleepers() {
    model(Preemptions(2), |race| {
        let (host, _) = Host::open(&[]);
        read_from_memory(race, &host, Request::from_start(), 1);
        read_from_memory(race, &host, Request::from_start(), 1);
        race.role(move || host.publish(&[SMALL_BYTES]));
    });
}

/// The subscription has moved to another task, and a call of the old waker reaches nobody.
#[test]
fn waker_replaced() {
    model(Exhaustive, |race| {
        let (host, _) = Host::open(&[]);
        let mut reader = host.subscribe(Request::from_start());
        let mut old_task = Context::from_waker(Waker::noop());
        assert!(reader.feed.poll_recv(&mut old_task).is_pending());
        let writer = host.clone();
        race.role(move || writer.publish(&[SMALL_BYTES]));
        race.role(move || {
            let event = block_on(|new_task| reader.feed.poll_recv(new_task));
            reader.accept(event.unwrap().unwrap());
            assert_eq!((reader.count(), host.backfills()), (1, 0));
        });
    });
}
