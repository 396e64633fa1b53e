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
