//! Named subscribers: their saves, and sending them to a replica.

use std::time::{Duration, Instant};

use seqfeed_loom::dcp::wire::Opcode;
use seqfeed_loom::{EndReason, Event, Request, Seqno, Store, Subscription};

use crate::support::Bound::Preemptions;
use crate::support::*;

/// Returns a subscription that has read `batches` changes, and the position after each.
fn reader(host: &Host, batches: usize) -> (Subscription, Vec<seqfeed_loom::Positions>) {
    let mut feed = host.engine.subscribe_as("a", Request::from_now()).unwrap();
    let read = |_| {
        host.publish(&[SMALL_BYTES]);
        feed.try_recv().unwrap();
        feed.positions()
    };
    let positions = (0..batches).map(read).collect();
    (feed, positions)
}

/// The second acknowledgement is in the save that the first asked for, or else asks for its own.
#[test]
fn acknowledgement_vs_save() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[]);
        let (feed, positions) = reader(&host, 2);
        feed.acknowledge(positions[0].clone()).unwrap();
        let background = std::rc::Rc::new(std::cell::RefCell::new(background));
        let work = move || {
            let (mut background, mut now) = (background.borrow_mut(), Instant::now());
            let mut stepper = background.stepper();
            while stepper.step(now) {
                now += Duration::from_secs(1);
            }
        };
        race.role(work.clone());
        race.role(move || feed.acknowledge(positions[1].clone()).unwrap());
        race.afterwards(move || {
            work();
            let saved = host.store.load_subscribers().unwrap();
            assert_eq!(host.engine.subscribers()[0].acknowledged[&0], Seqno(2));
            // The close saves whatever is left.
            host.engine.close();
            assert_eq!(host.store.load_subscribers().unwrap(), saved);
        });
    });
}

/// The deletion's own wake-up is used up, so only the save can wake the reader.
#[test]
fn discard_vs_save() {
    model(Preemptions(2), |race| {
        let (host, mut background) = Host::open(&[]);
        let (mut feed, _) = reader(&host, 1);
        host.engine.delete_partition(0).unwrap();
        assert!(feed.try_recv().is_err());
        race.role(move || work_until_idle(&mut background));
        race.role(move || {
            let event = feed.recv().unwrap();
            assert!(matches!(event, Some(Event::End(end)) if end.reason() == EndReason::Deleted));
        });
        // The engine stays open meanwhile, since its close would wake the reader too.
        race.afterwards(move || host.engine.close());
    });
}

/// No write follows the drop, so only the drop itself can wake the producer.
#[test]
fn subscriber_vs_producer() {
    model(Preemptions(2), |race| {
        let (host, _) = Host::open(&[]);
        drop(reader(&host, 0));
        let mut replica = Downstream::connect_with_reports(&host);
        replica.received.clear();
        race.role(move || host.engine.drop_subscriber("a").unwrap().wait().unwrap());
        race.role(move || {
            replica.read_through(&Message::Subscribers);
            replica.accept(Opcode::SUBSCRIBERS);
        });
    });
}

/// Returns a reader whose replica has confirmed its name, and has been sent one change since.
fn reader_with_a_replica() -> (Host, Subscription, Downstream) {
    let (host, mut background) = Host::open(&[]);
    host.set_topology(WITH_A_REPLICA);
    let mut feed = (host.engine.subscribe_as("a", Request::from_start())).unwrap();
    assert!(feed.try_recv().is_err());
    work_until_idle(&mut background);
    let mut replica = Downstream::connect_with_reports(&host);
    replica.accept(Opcode::SUBSCRIBERS);
    assert!(feed.try_recv().is_err());
    host.publish(&[SMALL_BYTES]);
    replica.read_until_idle();
    replica.received.clear();
    (host, feed, replica)
}

/// The change has been sent already, so only the reader can wake the producer.
#[test]
fn majority_vs_producer() {
    model(Preemptions(2), |race| {
        let (host, mut feed, mut replica) = reader_with_a_replica();
        race.role(move || assert!(feed.try_recv().is_err()));
        race.role(move || replica.read_through(&Message::Subscribers));
        race.afterwards(move || host.engine.close());
    });
}

/// The change's own wake-up is used up, so only the replica's answer can wake the reader.
#[test]
fn majority_vs_reader() {
    model(Preemptions(2), |race| {
        let (host, mut feed, mut replica) = reader_with_a_replica();
        assert!(feed.try_recv().is_err());
        replica.read_through(&Message::Subscribers);
        race.role(move || assert!(matches!(feed.recv(), Ok(Some(Event::Batch(_))))));
        race.role(move || replica.accept(Opcode::SUBSCRIBERS));
        race.afterwards(move || host.engine.close());
    });
}

/// The replica never answers, so only the close can end the wait for a majority.
#[test]
fn new_name_vs_close() {
    model(Preemptions(2), |race| {
        let (host, _) = Host::open(&[]);
        host.set_topology(WITH_A_REPLICA);
        let replica = Downstream::connect_with_reports(&host);
        let engine = std::rc::Rc::clone(&host.engine);
        race.role(move || assert!(engine.subscribe_as("a", Request::from_now()).is_err()));
        race.role(move || host.engine.close());
        race.afterwards(move || drop(replica));
    });
}
