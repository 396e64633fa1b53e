//! Named subscribers: their saves, and sending them to a replica.

use std::time::{Duration, Instant};

use seqfeed_loom::dcp::wire::Opcode;
use seqfeed_loom::{Request, Seqno, Store, Subscription};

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
