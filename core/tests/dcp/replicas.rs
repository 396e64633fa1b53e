//! Tests a replica as it follows, resumes, rolls back and serves others.

use seqfeed::dcp::wire::{Body, Opcode, Status, StreamEndReason, StreamFlags};
use seqfeed::dcp::{ConsumerConfig, ConsumerEvent, Features, StreamFailure};
use seqfeed::{Durability, Edit, Metadata, Request, Role, Seqno};

use crate::harness::*;

fn changes(node: &Node) -> Vec<String> {
    let batch = next_batch(
        &mut node.subscribe(Request::from_start()),
        &mut node.stepper.borrow_mut(),
    );
    batch
        .changes()
        .map(|change| format!("{change:?} {:?}", change.value()))
        .collect()
}

#[test]
fn a_replica_has_each_change_as_it_was_written() {
    let (source, replica) = (Node::active(), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    let mut metadata = Metadata::default();
    (
        metadata.collection,
        metadata.cas,
        metadata.revision,
        metadata.expiry,
    ) = (200, 1, 2, 3);
    let tombstones = [
        Edit::delete(b"d").with_metadata(metadata),
        Edit::expire(b"e").with_metadata(metadata),
    ];
    (metadata.flags, metadata.datatype) = (4, 1);
    let values = [
        Edit::put(b"", b""),
        Edit::put(&[0xff; 5000], b"{}").with_metadata(metadata),
    ];
    source.write(0, &[tombstones, values].concat(), Durability::Synced);
    relay.settle();
    assert_eq!(
        (changes(&replica).len(), changes(&replica)),
        (4, changes(&source))
    );
    assert_eq!(replica.info().failover_log, source.info().failover_log);
    assert_eq!(
        (replica.engine.stats().backfills, replica.crashed().state()),
        (0, source.state())
    );
    assert!(matches!(
        replica.partition(0).begin(),
        Err(seqfeed::Unavailable::NotActive {
            role: Role::Replica,
            ..
        })
    ));
}

#[test]
fn a_replica_serves_subscribers_and_a_further_replica() {
    let (source, middle, last) = (Node::active(), Node::replica(), Node::replica());
    source.fill(0, 300, 1000);
    let (mut feed, mut checker) = (last.subscribe(Request::from_start()), Checker::default());
    let mut first = Relay::following(&source, &middle);
    let mut second = Relay::following_as(&middle, &last, ConsumerConfig::new("c"));
    source.delete("fill1");
    first.settle();
    second.settle();
    assert_eq!(second.down.take_log(), "memory 301-301, delete 301");
    source.put("k", "v");
    source.evict();
    first.settle();
    second.settle();
    assert_eq!(
        second.down.take_log(),
        "disk 302-302, put 302",
        "what came from disk goes on as that"
    );
    checker.drain(&mut feed, &mut last.stepper.borrow_mut());
    assert_eq!(
        (&checker.state, last.info().failover_log),
        (&source.state(), source.info().failover_log)
    );
}

/// Both ends crash after every step in turn, and what they had synced must resume.
#[test]
fn a_cut_at_any_point_resumes_with_no_rollback() {
    let mut cuts_inside_a_snapshot = 0;
    for cut in 0.. {
        let source = Node::new(tiny(1));
        source.fill(0, 6, 250);
        source.delete("fill5");
        source.engine.purge(0, Seqno::MAX).unwrap();
        let (source, replica) = (source.crashed(), Node::replica());
        let config = ConsumerConfig::new("b").window_bytes(600);
        let mut relay = Relay::open(&source, &replica, config.clone(), Features::default());
        relay.add_stream(StreamFlags::empty());
        let finished = !(0..cut).all(|_| relay.step());
        drop(relay);

        let (source, replica) = (source.crashed(), replica.crashed());
        let had = replica.state().len();
        cuts_inside_a_snapshot += usize::from(!replica.info().consistent);
        source.put("fill6", "written meanwhile");
        let mut relay = Relay::open(&source, &replica, config, Features::default());
        relay.add_stream(StreamFlags::empty());
        relay.settle();
        let log = relay.down.take_log();
        assert!(
            !log.contains("rollback") && log.matches("put").count() <= (5 - had).max(1),
            "cut {cut}: {log}"
        );
        assert_eq!(
            (replica.info().consistent, replica.high(), replica.state()),
            (true, 8, source.state())
        );
        if finished {
            break;
        }
    }
    assert!(cuts_inside_a_snapshot > 0);
}

#[test]
fn debezium_307_a_snapshot_that_was_received_and_not_stored_comes_again() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    source.send(disk(0, 6));
    source.mutations(1..=4);
    source.put(mutation(5, "k5"));
    source.put(mutation(6, "k6"));
    source.driven.output();
    let replica = replica.crashed();
    assert_eq!(
        Source::new(&replica, ConsumerConfig::new("b")).add(StreamFlags::empty()),
        "request 4 in 0-6"
    );
}

#[test]
fn mb_16656_no_reader_of_a_replica_is_told_that_part_of_a_snapshot_is_whole() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    source.send(disk(0, 6));
    source.mutations(1..=4);
    let mut feed = replica.subscribe(Request::from_start().include_buffered());
    assert_eq!(
        (replica.state().len(), replica.info().consistent),
        (4, false)
    );
    assert_eq!(
        Client::new(&replica).stream(from(0, 0)),
        "STREAM_REQUEST ETMPFAIL"
    );
    assert_eq!(replica.transcript(&mut feed), "");
    source.mutations(5..=6);
    assert_eq!(replica.transcript(&mut feed), "1 2 3 4 5 6");

    // With a whole snapshot below it, the request is accepted, and waits.
    source.send(disk(7, 9));
    source.mutations(7..=8);
    let mut client = Client::new(&replica);
    assert_eq!(client.stream(from(0, 0)), "");
    source.mutations([9]);
    assert_eq!(
        client.recv(),
        "disk 0-9, put 1, put 2, put 3, put 4, put 5, put 6, put 7, put 8, put 9"
    );
}

#[test]
fn mb_21682_a_replicas_reader_gets_its_rollback_before_any_new_change() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    source.send(memory(1, 5));
    source.mutations(1..=5);
    source.send(memory(6, 8));
    source.mutations(6..=8);
    let (mut client, mut feed) = (
        Client::new(&replica),
        replica.subscribe(Request::from_now()),
    );
    assert!(client.stream(from(0, 0)).ends_with("put 8"));

    source.send(Body::StreamEnd(StreamEndReason::STATE_CHANGED));
    assert_eq!(source.add(StreamFlags::empty()), "request 8 in 8-8");
    assert_eq!(source.roll_back(5), "request 5 in 5-5");
    source.accept(&[(0xb, 5), (0xa, 0)]);
    source.send(memory(6, 9));
    source.mutations(6..=9);
    assert_eq!(client.recv(), "end STATE_CHANGED");
    assert_eq!(client.stream(from(0xa, 8)), "rollback 5");
    assert_eq!(replica.transcript(&mut feed), "rollback 5");
}

#[test]
fn an_old_active_rolls_back_what_the_new_one_never_had() {
    let (old, new) = (Node::active(), Node::replica());
    old.fill(0, 3, 1);
    drop(Relay::following(&old, &new));
    old.put("never replicated", "v");
    new.engine.set_role(0, Role::Active).unwrap();
    new.put("after the failover", "v");
    old.engine.set_role(0, Role::Replica).unwrap();

    let mut relay = Relay::between(&new, &old);
    relay.add_stream(StreamFlags::empty());
    relay.settle();
    assert!(matches!(
        relay.consumer_events()[0],
        ConsumerEvent::RollingBack {
            bound: Seqno(3),
            ..
        }
    ));
    assert_eq!(
        (old.state(), old.info().failover_log),
        (new.state(), new.info().failover_log)
    );
    assert!(!old.info().behind_itself);
}

#[test]
fn a_replica_passes_on_that_it_never_got_some_tombstones() {
    let (source, replica) = (Node::active(), Node::replica());
    source.put("a", "v");
    let saved = source.now();
    source.delete("a");
    source.put("b", "v");
    source.engine.purge(0, Seqno::MAX).unwrap();
    source.evict();
    drop(Relay::following(&source, &replica));
    for replica in [replica.crashed(), replica] {
        assert_eq!(
            replica.transcript(&mut replica.subscribe(saved.clone())),
            "rollback 0"
        );
    }
}

#[test]
fn a_position_from_the_source_waits_on_a_replica_that_is_behind_it() {
    let replica = Node::replica();
    let mut source = Source::new(&replica, ConsumerConfig::new("b"));
    source.add(StreamFlags::empty());
    source.accept(&[(0xb, 10), (0xa, 0)]);
    source.send(memory(1, 2));
    source.mutations(1..=2);
    let saved = replica.now();
    assert_eq!(saved.uuid(), 0xa, "the branch that it is really on");
    replica.engine.promote_accepting_loss(0).unwrap();
    replica.put("k", "v");
    assert_eq!(replica.transcript(&mut replica.subscribe(saved)), "3");
}

#[test]
fn a_store_that_fails_ends_the_stream_at_both_ends_and_nothing_is_applied_past_it() {
    for call in [Call::Writer, Call::Commit] {
        let (source, replica) = (Node::active(), Node::replica());
        let mut relay = Relay::following(&source, &replica);
        replica.store.inject(call, Fault::Panic);
        source.put("lost on the way", "v");
        while relay.collect() || relay.pass_down() {}
        source.put("behind it", "v");
        while relay.collect() || relay.pass_down() {}
        replica.work();
        replica.store.heal();
        relay.settle();
        assert!(matches!(
            relay.consumer_events()[0],
            ConsumerEvent::StreamFailed {
                cause: StreamFailure::Store(_),
                ..
            }
        ));
        assert!(
            relay.down.take_log().ends_with("end STATE_CHANGED") && replica.high() == 0,
            "{call:?}"
        );
        relay.add_stream(StreamFlags::empty());
        relay.settle();
        assert_eq!(replica.state(), source.state());
    }
}

#[test]
fn a_required_control_that_is_refused_closes_the_connection() {
    let replica = Node::replica();
    let mut source = Source::new(&replica, ConsumerConfig::new("b"));
    source.put(Body::AddStream(StreamFlags::empty()));
    source.opaque = opaque_of(&source.frames()[0]);
    source.respond(Opcode::CONTROL, Status::EINVAL);
    let refused = (Opcode::CONTROL, Status::EINVAL);
    assert_eq!(refusal(&source.driven.disconnect), Some(refused));
}

#[test]
fn a_replica_that_is_merely_behind_rolls_back_no_better_one() {
    let (source, lagging, better) = (Node::active(), Node::replica(), Node::replica());
    source.fill(0, 1, 1);
    let mut upstream = Relay::following(&source, &lagging);
    source.fill(0, 2, 1);
    drop(Relay::following_as(
        &source,
        &better,
        ConsumerConfig::new("c"),
    ));
    let mut relay = Relay::between(&lagging, &better);
    for expected in ["ADD_STREAM ETMPFAIL", "ADD_STREAM SUCCESS"] {
        relay.add_stream(StreamFlags::empty());
        relay.settle();
        assert_eq!(
            (relay.take_replies().as_str(), better.high()),
            (expected, 2)
        );
        upstream.settle();
    }
}

#[test]
fn a_first_copy_under_an_old_marker_is_taken_to_lack_every_tombstone() {
    let replica = Node::replica();
    Source::streaming(&replica).send_all([disk(0, 6), mutation(6, "k")]);
    assert_eq!(
        [5, 6].map(|start| Client::new(&replica).stream(from(0xa, start))),
        ["rollback 0", ""]
    );
}

#[test]
fn a_resumed_snapshot_may_not_end_sooner_than_it_was_to() {
    let replica = Node::replica();
    Source::streaming(&replica).send_all([disk(0, 8), mutation(4, "k")]);
    assert_eq!(
        Source::streaming(&replica).send_all([memory(5, 5), mutation(5, "j")]),
        "SNAPSHOT_MARKER ERANGE"
    );
    assert!(!replica.info().consistent);
}

#[test]
fn a_rewind_drops_a_stalled_readers_view() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    source.send(disk(0, 500));
    source.mutations(1..=500);
    let mut stalled = replica.subscribe(Request::from_start());
    next_batch(&mut stalled, &mut replica.stepper.borrow_mut());
    source.send(Body::StreamEnd(StreamEndReason::STATE_CHANGED));
    source.add(StreamFlags::empty());
    assert_eq!(replica.store.seen().open_views, 1);
    source.roll_back(0);
    assert_eq!(replica.store.seen().open_views, 0);
}

#[test]
fn an_emptied_replica_of_an_empty_source_still_rolls_back_its_own_replica() {
    let (lost, middle, last) = (Node::active(), Node::replica(), Node::replica());
    let empty = lost.crashed();
    lost.fill(0, 2, 1);
    drop(Relay::following(&lost, &middle));
    drop(Relay::following(&lost, &last));
    let _upstream = Relay::following(&empty, &middle);
    assert!(middle.info().is_whole(), "its source has no more");
    let _downstream = Relay::following(&middle, &last);
    assert_eq!((last.high(), last.state()), (0, empty.state()));
}

#[test]
fn an_emptied_replica_of_an_empty_stock_source_rolls_back_its_own_replica() {
    let middle = Node::replica();
    Source::streaming(&middle).send_all([memory(1, 2), mutation(2, "k")]);
    let mut source = Source::new(&middle, ConsumerConfig::new("b"));
    source.add(StreamFlags::empty());
    source.roll_back(0);
    source.accept(&[(0xf, 0)]);
    assert!(middle.info().behind_itself);
    assert_eq!(Client::new(&middle).stream(from(0xa, 2)), "rollback 0");
}
