//! Models of a DCP consumer that is going to sleep, against everything that must wake it.

use std::convert::Infallible;

use seqfeed_loom::dcp::{ConsumerEvent, Disconnect, StreamFailure};
use seqfeed_loom::{Background, DurabilityLevel, Role};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::{
    Host, Race, Roles, Row, SMALL_BYTES, Upstream, config, model, work_until_idle,
};

fn open_replica() -> (Host, Background) {
    Host::open_with(config().role(Role::Replica), &[])
}

/// The consumer asks for its stream only once the writer thread has read the replica's position.
#[test]
fn job_vs_idle_thread() {
    model(Preemptions(2), |race| {
        let (host, background) = open_replica();
        let mut active = Upstream::connect(&host);
        race.against_background(host, background, move |_| {
            active.wait_for(|active| active.stream).unwrap();
        });
    });
}

/// The engine takes one step, and so never syncs. At this level the ack must not wait for that.
#[test]
fn seqno_ack_vs_apply() {
    model(Preemptions(3), |race| {
        let (host, mut background) = open_replica();
        let mut active = Upstream::streaming(&host, &mut background);
        let row = Row::new(1, SMALL_BYTES);
        active.send_prepare(&row, DurabilityLevel::Majority);
        race.background_step(background);
        race.role(move || {
            assert_eq!(active.wait_for(|active| active.acked), Ok(row.seqno));
            assert!(host.synced_seqno() < row.seqno);
        });
    });
}

#[test]
fn seqno_ack_vs_sync() {
    model(Preemptions(3), |race| {
        let (host, mut background) = open_replica();
        let mut active = Upstream::streaming(&host, &mut background);
        let row = Row::new(1, SMALL_BYTES);
        active.send_prepare(&row, DurabilityLevel::PersistOnMajority);
        race.role(move || work_until_idle(&mut background));
        race.role(move || {
            assert_eq!(active.wait_for(|active| active.acked), Ok(row.seqno));
            assert_eq!(host.synced_seqno(), row.seqno);
        });
    });
}

/// A message's credit goes back once the store has the message, and no sooner. No other message
/// follows, so only the writer thread can wake the consumer to send it.
#[test]
fn credit_vs_apply() {
    model(Preemptions(3), |race| {
        let (host, mut background) = open_replica();
        let mut active = Upstream::streaming(&host, &mut background);
        let row = Row::new(1, SMALL_BYTES);
        active.send_prepare(&row, DurabilityLevel::PersistOnMajority);
        race.background_step(background);
        race.role(move || {
            let all_returned = |active: &Upstream| (active.unacked_bytes == 0).then_some(());
            active.wait_for(all_returned).unwrap();
            assert_eq!(host.stored_seqno(), row.seqno);
        });
    });
}

/// An idle stream must fail when `remove_replica` has run.
fn consumer_loses_replica(race: &mut Race, remove_replica: fn(&Host)) {
    let (host, mut background) = open_replica();
    let mut active = Upstream::streaming(&host, &mut background);
    race.role(move || remove_replica(&host));
    race.role(move || {
        let event = active.wait_for(|active| active.event.clone());
        let Ok(ConsumerEvent::StreamFailed { cause, .. }) = &event else {
            panic!("the stream did not fail: {event:?}");
        };
        assert!(matches!(cause, StreamFailure::NotAReplica), "{cause:?}");
    });
}

#[test]
fn promotion_vs_consumer() {
    model(Exhaustive, |race| {
        consumer_loses_replica(race, |host| host.engine.set_role(0, Role::Active).unwrap());
    });
}

#[test]
fn delete_vs_consumer() {
    model(Exhaustive, |race| {
        consumer_loses_replica(race, |host| host.engine.delete_partition(0).unwrap());
    });
}

#[test]
fn close_vs_consumer() {
    model(Exhaustive, |race| {
        let (host, mut background) = open_replica();
        let mut active = Upstream::streaming(&host, &mut background);
        race.role(move || host.engine.close());
        race.role(move || {
            let Err(reason) = active.wait_for(|_| None::<Infallible>);
            assert_eq!(reason, Disconnect::EngineClosed);
        });
    });
}
