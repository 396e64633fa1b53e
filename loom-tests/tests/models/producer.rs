//! Models of a DCP producer, against a change to its partition's role or chain.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use seqfeed_loom::Role;
use seqfeed_loom::dcp::Disconnect;
use seqfeed_loom::dcp::wire::{Opcode, StreamEndReason, StreamFlags, VbucketState};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::Message::{End, Mutation, Report, SetState};
use crate::support::{Downstream, Host, Row, SMALL_BYTES, WITH_A_REPLICA, model};

/// Starts a takeover whose next poll submits the job which fences its source.
fn about_to_fence(host: &Host) -> Downstream {
    let mut destination = Downstream::connect(host, StreamFlags::TAKEOVER);
    let received = std::mem::take(&mut destination.received);
    assert_eq!(received, [SetState(VbucketState::Pending)]);
    destination.accept(Opcode::SET_VBUCKET_STATE);
    destination
}

/// The host's change is refused, or the destination has it before it becomes active.
#[test]
fn takeover_vs_transaction() {
    model(Preemptions(4), |race| {
        let (host, background) = Host::open(&[]);
        let destination = Rc::new(RefCell::new(about_to_fence(&host)));
        destination.borrow_mut().read_until_idle();
        let published = Rc::new(Cell::new(false));
        let (writer, outcome, racer) =
            (host.clone(), Rc::clone(&published), Rc::clone(&destination));
        race.role(move || outcome.set(writer.publish_unless_dead()));
        race.background_step(background);
        let set_active = SetState(VbucketState::Active);
        race.role(move || racer.borrow_mut().read_through(&set_active));
        race.afterwards(move || {
            let mut destination = destination.borrow_mut();
            destination.accept(Opcode::SET_VBUCKET_STATE);
            destination.read_until_idle();
            let rows = Vec::from_iter(published.get().then(|| Row::new(1, SMALL_BYTES)));
            assert_eq!(host.stored_rows(), rows);
            let handover = [SetState(VbucketState::Active), End(StreamEndReason::OK)];
            let expected = Vec::from_iter(rows.into_iter().map(Mutation).chain(handover));
            assert_eq!(destination.received, expected);
        });
    });
}

/// No thread will run the job, and the producer has no stream that the close could wake.
#[test]
fn job_vs_close() {
    model(Exhaustive, |race| {
        let (host, _) = Host::open(&[]);
        let mut destination = about_to_fence(&host);
        race.role(move || host.engine.close());
        race.role(move || assert_eq!(destination.read_to_disconnect(), Disconnect::EngineClosed));
    });
}

#[test]
fn role_change_vs_stream() {
    model(Preemptions(3), |race| {
        let (host, _) = Host::open(&[]);
        let mut replica = Downstream::replica(&host);
        race.role(move || host.engine.set_role(0, Role::Replica).unwrap());
        race.role(move || {
            let end = End(StreamEndReason::STATE_CHANGED);
            replica.read_through(&end);
            assert_eq!(replica.received, [end]);
        });
    });
}

/// Connects a seqfeed replica, whose stream is idle once it has received the first report.
fn reporting_replica(host: &Host) -> Downstream {
    let mut replica = Downstream::connect_with_reports(host);
    assert_eq!(std::mem::take(&mut replica.received), [Report]);
    replica
}

/// No write follows the new chain, so only the change itself can wake the producer.
#[test]
fn topology_vs_producer() {
    model(Preemptions(3), |race| {
        let (host, _) = Host::open(&[]);
        let mut replica = reporting_replica(&host);
        race.role(move || host.set_topology(WITH_A_REPLICA));
        race.role(move || {
            replica.read_through(&Report);
            assert_eq!(replica.received, [Report]);
        });
    });
}

#[test]
fn topology_then_publish() {
    model(Preemptions(2), |race| {
        let (host, _) = Host::open(&[]);
        let mut replica = reporting_replica(&host);
        race.role(move || {
            host.set_topology(WITH_A_REPLICA);
            host.publish(&[SMALL_BYTES]);
        });
        race.role(move || {
            let change = Mutation(Row::new(1, SMALL_BYTES));
            replica.read_through(&change);
            assert_eq!(replica.received, [Report, change]);
        });
    });
}
