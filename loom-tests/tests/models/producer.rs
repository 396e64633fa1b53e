//! Models of a DCP producer, against a publish, and a change to its partition's role or chain.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use seqfeed_loom::dcp::Disconnect;
use seqfeed_loom::dcp::wire::{Opcode, StreamEndReason, StreamFlags, VbucketState};
use seqfeed_loom::{Durability, Edit, Metadata, Role};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::Message::{End, Mutation, Report, SetState, Subscribers};
use crate::support::{Downstream, Host, Roles, Row, SMALL_BYTES, WITH_A_REPLICA, model};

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
            assert_eq!(replica.received, [Report, Subscribers]);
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
            assert_eq!(replica.received, [Report, Subscribers, change]);
        });
    });
}

/// A producer whose window is full asks for no wake-up, and must find the publishes that it has
/// missed once its credit comes back.
#[test]
fn credit_vs_publish() {
    model(Preemptions(2), |race| {
        let (host, _) = Host::open(&[]);
        let mut replica = Downstream::connect_with_tiny_window(&host);
        race.role(move || (0..2).for_each(|_| host.publish(&[SMALL_BYTES])));
        race.role(move || {
            let changes = [1, 2].map(|seqno| Mutation(Row::new(seqno, SMALL_BYTES)));
            replica.read_through(&changes[1]);
            assert_eq!(replica.received, changes);
        });
    });
}

/// The first batch has nothing for a peer without collections. If the second comes within the same
/// call, the producer yields with nothing sent, and only it can wake its task.
#[test]
fn yield_vs_publish() {
    model(Preemptions(2), |race| {
        let (host, _) = Host::open(&[]);
        let mut peer = Downstream::subscriber(&host);
        let (hidden, mut metadata) = (Row::new(1, SMALL_BYTES), Metadata::default());
        metadata.collection = 8;
        let mut txn = host.partition.begin().unwrap();
        let edit = Edit::put(&hidden.key, &hidden.value).with_metadata(metadata);
        txn.stage(edit).unwrap();
        host.store.commit(0, vec![hidden]);
        txn.publish(Durability::Synced);
        race.role(move || host.publish(&[SMALL_BYTES]));
        race.role(move || {
            let change = Mutation(Row::new(2, SMALL_BYTES));
            peer.read_through(&change);
            assert_eq!(peer.received, [change]);
        });
    });
}
