//! Tests the sources that a replica refuses, and that an incomplete copy is not treated as whole.

use std::error::Error;
use std::time::Duration;

use seqfeed::DurabilityLevel::Majority;
use seqfeed::cluster::{Peer, RoleStep};
use seqfeed::dcp::wire::{Body, StreamEndReason, StreamFlags};
use seqfeed::dcp::{Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Features};
use seqfeed::{
    AdminError, Ambiguous, Durability, Edit, Request, Role, RoleError, Seqno, Store, SubscribeError,
};

use crate::harness::*;

fn set_role(node: &Node, role: Role) {
    node.engine.set_role(0, role).unwrap();
}

/// An active copy with the chain a, b, c, and its two replicas, which have its one write.
fn three_nodes() -> [Node; 3] {
    let (a, b, c) = (
        Node::leading(["a", "b", "c"]),
        Node::replica(),
        Node::replica(),
    );
    a.put("shared", "v");
    b.copy_from(&a, "b");
    c.copy_from(&a, "c");
    [a, b, c]
}

#[test]
fn a_source_of_an_older_term_is_refused_and_stops() {
    let [a, b, c] = three_nodes();
    set_role(&b, Role::Active);
    c.copy_from(&b, "c");
    let mut bystander = Client::new(&a);
    bystander.stream(from(0, 0));
    let write = a.prepare("k", "v", Majority);
    bystander.recv();

    assert_eq!(c.refusal_of(&a), RoleError::StaleSource);
    assert_eq!(write.wait(), Err(Ambiguous::Interrupted));
    assert_eq!(bystander.recv(), "end STATE_CHANGED");
    let a = a.crashed();
    assert_eq!((a.role(), a.info().term), (Role::Dead, 1));
    let refused = a.engine.set_role(0, Role::Active).unwrap_err();
    assert!(matches!(refused, AdminError::Refused { .. }));
    assert_eq!(refused.to_string(), "cannot change partition 0");
    let cause = refused.source().unwrap().downcast_ref();
    assert_eq!(cause, Some(&RoleError::Superseded));
    a.engine.promote_accepting_loss(0).unwrap();
    assert_eq!((a.role(), a.info().term), (Role::Active, 2));
}

#[test]
fn a_later_term_stops_the_source_even_if_its_connection_closes_at_once() {
    let [a, b, c] = three_nodes();
    set_role(&b, Role::Active);
    c.copy_from(&b, "c");
    let mut relay = Relay::between(&a, &c);
    relay.add_stream(StreamFlags::empty());
    while (relay.up.waiting.back()).is_none_or(|frame| !describe(frame).starts_with("request")) {
        assert!(relay.step());
    }
    while relay.pass_up() {}
    drop(relay);
    a.work();
    assert_eq!(a.role(), Role::Dead);
}

#[test]
fn an_unrelated_source_is_refused_until_the_replica_is_emptied() {
    let (first, second, replica) = (Node::active(), Node::active(), Node::replica());
    first.put("first", "v");
    second.put("second", "v");
    replica.copy_from(&first, "b");
    assert_eq!(replica.refusal_of(&second), RoleError::Unrelated);

    replica.engine.delete_partition(0).unwrap();
    replica.engine.create_partition(0).unwrap();
    replica.copy_from(&second, "b");
    assert_eq!(replica.state(), second.state());
}

#[test]
fn an_empty_replica_follows_an_unrelated_source_and_its_term_stops_nothing() {
    let (first, second, replica) = (Node::replica(), Node::active(), Node::replica());
    set_role(&first, Role::Active);
    replica.copy_from(&first, "b");
    assert_eq!(replica.info().term, 1);
    second.put("k", "v");
    replica.copy_from(&second, "b");
    assert_eq!((replica.state(), replica.info().term), (second.state(), 0));
    assert_eq!(second.role(), Role::Active);
}

#[test]
fn a_source_that_lacks_a_write_which_may_have_been_acknowledged_is_refused() {
    for has_the_commit in [false, true] {
        let [a, b, c] = three_nodes();
        let mut relay = Relay::following(&a, &b);
        let write = a.prepare("k", "v", Majority);
        relay.run_until_down("memory 3-3");
        if has_the_commit {
            relay.release();
        }
        drop(relay);
        assert_eq!(write.wait(), Ok(Seqno(3)));
        assert_eq!(b.info().open_prepares, usize::from(!has_the_commit));

        set_role(&a, Role::Replica);
        set_role(&c, Role::Active);
        for copy in [a.crashed(), b.crashed(), a, b] {
            assert_eq!(copy.refusal_of(&c), RoleError::DurableWrites);
        }
    }
}

#[test]
fn a_snapshot_from_disk_binds_a_replica_to_a_committed_write_and_not_to_an_aborted_one() {
    for (commits, is_whole, had_the_prepare) in
        (0..8).map(|case| (case & 1 > 0, case & 2 > 0, case & 4 > 0))
    {
        let [a, b, c] = three_nodes();
        let mut relay = Relay::following(&a, &b);
        (relay.down.held, relay.up.held) = (!had_the_prepare, true);
        let write = a.prepare("k", "v", Majority);
        relay.settle();
        drop(relay);
        assert_eq!(b.info().open_prepares, usize::from(had_the_prepare));
        if commits {
            Node::replica().copy_from(&a, "c");
        } else {
            a.pass(Duration::from_secs(3600));
        }
        assert_eq!(write.wait().is_ok(), commits);
        a.put("k", "later");
        a.put("last", "v");
        a.evict();
        let config = ConsumerConfig::new("b").batch_bytes(1);
        let mut relay = Relay::open(&a, &b, config, Features::default());
        relay.add_stream(StreamFlags::empty());
        relay.run_until_down("put 5");
        if is_whole {
            relay.release();
        }
        drop(relay);
        assert_eq!(b.get("k").as_deref(), Some("later"));
        assert_eq!(b.info().is_whole(), is_whole);

        set_role(&c, Role::Active);
        if commits {
            assert_eq!(b.refusal_of(&c), RoleError::DurableWrites);
        } else {
            b.copy_from(&c, "b");
            assert_eq!((b.high(), b.get("k")), (1, None));
        }
    }
}

#[test]
fn a_former_active_refuses_a_source_that_never_knew_the_branch_of_its_last_write() {
    let (old, new) = (Node::active(), Node::replica());
    old.put("shared", "v");
    new.copy_from(&old, "b");
    let [unwritten, written] = [(); 2].map(|()| old.crashed());
    written.put("after a restart", "v");
    for (node, role) in [
        (&new, Role::Active),
        (&written, Role::Replica),
        (&unwritten, Role::Replica),
    ] {
        set_role(node, role);
    }
    assert_eq!(written.refusal_of(&new), RoleError::NotReplaced);
    unwritten.copy_from(&new, "a");
    assert_eq!(unwritten.info().failover_log, new.info().failover_log);
}

#[test]
fn a_replica_that_is_behind_is_refused_as_a_source() {
    let [a, b, c] = three_nodes();
    a.put("k", "v");
    b.copy_from(&a, "b");
    assert_eq!(b.refusal_of(&c), RoleError::SourceBehind);
}

#[test]
fn a_stock_source_cannot_roll_a_replica_back_below_a_durable_write() {
    for is_committed in [false, true] {
        let replica = Node::replica();
        let mut source = Source::streaming(&replica);
        source.send_all([memory(1, 1), mutation(1, "plain")]);
        source.send_all([memory(2, 2), prepare(2, "k")]);
        source.send(memory(3, 3));
        source.send(match is_committed {
            true => Body::Commit(resolution(2, 3, "k")),
            false => mutation(3, "plain"),
        });
        source.send(Body::StreamEnd(StreamEndReason::STATE_CHANGED));
        source.events();
        for bound in [0, 1] {
            source.add(StreamFlags::empty());
            assert_eq!(source.roll_back(bound), "ADD_STREAM ETMPFAIL");
            assert_eq!(only_refusal(&source.events()), RoleError::DurableWrites);
            assert!(replica.high() == 3 && replica.info().is_whole());
        }
        source.add(StreamFlags::empty());
        assert_eq!(source.roll_back(2), "request 2 in 2-2");
    }
}

#[test]
fn a_sealed_replica_refuses_a_stock_source() {
    let replica = Node::replica();
    Source::streaming(&replica).send_all([memory(1, 1), mutation(1, "k")]);
    replica.take_step(RoleStep::Seal(1));
    let mut source = Source::new(&replica, ConsumerConfig::new("b"));
    source.add(StreamFlags::empty());
    source.roll_back(0);
    assert_eq!(only_refusal(&source.events()), RoleError::StaleSource);
    assert!(replica.high() == 1 && replica.info().is_whole());
    source.add(StreamFlags::empty());
    source.accept(&[(0xa, 0)]);
    assert_eq!(only_refusal(&source.events()), RoleError::StaleSource);
}

#[test]
fn a_second_engine_under_one_name_is_refused_while_the_first_is_connected() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let first = Relay::following(&source, &replica);
    let clone = replica.crashed();
    let mut write = source.prepare("k", "v", Majority);
    assert_eq!(clone.refusal_of(&source), RoleError::NameInUse);
    assert_eq!(write.outcome(), None);

    let mut second = Relay::between(&source, &clone);
    second.add_stream(StreamFlags::empty());
    second.settle();
    drop(first);
    second.add_stream(StreamFlags::empty());
    second.settle();
    assert_eq!(
        second.take_replies(),
        "ADD_STREAM KEY_EEXISTS, ADD_STREAM SUCCESS"
    );
    assert_eq!(write.outcome(), Some(Ok(Seqno(2))));
}

fn between_nodes(source: &str) -> ConsumerConfig {
    let (name, address) = (source.to_owned(), "a:1".to_owned());
    ConsumerConfig::new("b")
        .noop_interval(Some(Duration::from_secs(3)))
        .idle_timeout(Duration::from_secs(12))
        .between_nodes(Peer { name, address }, None)
}

#[test]
fn an_idle_replica_keeps_its_name_and_a_silent_one_loses_it() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut first = Relay::following_as(&source, &replica, between_nodes("a"));
    let clone = replica.crashed();
    // No noop gets through, so only its heartbeats show that it is alive.
    first.down.held = true;
    for _ in 0..3 {
        first.producer.pass(Duration::from_secs(6));
        first.consumer.pass(Duration::from_secs(3));
        first.settle();
    }
    assert_eq!(clone.refusal_of(&source), RoleError::NameInUse);

    first.producer.pass(Duration::from_secs(12));
    first.settle();
    assert!(matches!(
        first.producer.disconnect,
        Some(Disconnect::Silent(_))
    ));
    drop(first);
    clone.copy_from(&source, "b");
}

#[test]
fn a_source_with_a_name_that_could_not_be_saved_is_refused() {
    for name in ["", &"a".repeat(251)] {
        assert!(Consumer::connect(&Node::replica().engine, between_nodes(name)).is_err());
    }
}

#[test]
fn a_replica_with_part_of_a_snapshot_is_not_read_to_its_end() {
    let replica = Node::replica();
    let config = ConsumerConfig::new("b").batch_bytes(1);
    let mut source = Source::streaming_as(&replica, config, StreamFlags::empty());
    source.send_all([memory(1, 1), mutation(1, "a"), disk(2, 9), mutation(2, "b")]);
    assert_not_whole(&replica);
}

#[test]
fn a_reader_that_is_ahead_of_a_replica_waits_for_it_and_rolls_back_if_it_is_promoted() {
    for is_promoted in [false, true] {
        let [a, b, _] = three_nodes();
        a.put("ahead", "v");
        let mut feed = b.subscribe(a.now());
        assert_eq!(b.transcript(&mut feed), "");
        let mut bounded = b.subscribe(Request::from(a.now()).partitions([0]).until_now());
        assert_eq!(b.transcript(&mut bounded), "end Reached");
        a.put("next", "v");
        if is_promoted {
            set_role(&b, Role::Active);
            assert_eq!(b.transcript(&mut feed), "rollback 1");
        } else {
            b.copy_from(&a, "b");
            let batch = next_batch(&mut feed, &mut b.stepper.borrow_mut());
            assert_eq!((seqnos(&batch), batch.is_compacted()), (vec![3], true));
        }
    }
}

#[test]
fn a_replica_refuses_a_key_that_its_store_cannot_hold_and_is_not_fenced() {
    let store = SpyStore::default();
    store.seen().limits = seqfeed::Limits::default().key_bytes(3);
    let replica = Node::on(store, config().role(Role::Replica));
    let mut source = Source::streaming(&replica);
    let answer = source.send_all([memory(1, 1), mutation(1, "long")]);
    assert!(answer.contains("E2BIG"), "{answer}");
    assert_eq!((replica.role(), replica.high()), (Role::Replica, 0));
}

#[test]
fn a_peer_that_changes_its_name_gives_up_the_old_one_and_must_claim_the_new() {
    let (source, b, c) = (Node::active(), Node::replica(), Node::replica());
    let _first = Relay::following(&source, &b);
    let mut client = Client::replicating(&source, "c");
    assert_eq!(client.stream(from(0, 0)), "");
    assert_eq!(
        client.send_all([Body::CloseStream, control("consumer_name", "b")]),
        "CLOSE_STREAM SUCCESS, CONTROL SUCCESS"
    );
    assert_eq!(client.stream(from(0, 0)), "STREAM_REQUEST KEY_EEXISTS");
    c.copy_from(&source, "c");
}

fn assert_not_whole(replica: &Node) {
    for node in [replica, &replica.crashed()] {
        assert!(!node.info().is_whole());
        let promoted = node.engine.set_role(0, Role::Active);
        assert!(matches!(promoted, Err(AdminError::WouldLose(0))));
        let reader = node.engine.subscribe(Request::from_start().until_now());
        assert!(matches!(reader, Err(SubscribeError::Incomplete(0))));
    }
}

#[test]
fn a_first_copy_is_not_whole_until_it_has_what_its_source_had() {
    let (source, replica) = (Node::active(), Node::replica());
    source.fill(0, 3, 1);
    assert!(replica.info().is_whole(), "it has not been told to follow");
    let mut relay = Relay::between(&source, &replica);
    relay.down.held = true;
    relay.add_stream(StreamFlags::empty());
    relay.settle();
    assert_not_whole(&replica);
    assert_eq!(
        Client::new(&replica).stream(from(0, 0)),
        "STREAM_REQUEST ETMPFAIL"
    );

    relay.run_until_down("put 3");
    assert_not_whole(&replica);
    source.put("after the stream began", "v");
    relay.run_until_down("memory 4-4");
    assert!(replica.high() == 3 && replica.crashed().info().is_whole());
    set_role(&replica, Role::Active);
}

#[test]
fn an_empty_replica_begins_its_first_copy_again_with_an_unrelated_source() {
    let (source, replica) = (Node::active(), Node::replica());
    replica.copy_from(&Node::active(), "b");
    source.fill(0, 3, 1);
    let mut relay = Relay::between(&source, &replica);
    relay.add_stream(StreamFlags::empty());
    relay.run_until_down("put 3");
    assert_not_whole(&replica);
    relay.release();
    assert!(replica.info().is_whole());
}

#[test]
fn the_first_copy_of_an_empty_source_is_whole_once_its_stream_starts() {
    let replica = Node::replica();
    replica.copy_from(&Node::active(), "b");
    set_role(&replica, Role::Active);
}

#[test]
fn a_rollback_is_announced_only_once_it_has_happened() {
    let [a, b, _] = three_nodes();
    a.put("lost", "v");
    set_role(&a, Role::Replica);
    set_role(&b, Role::Active);
    let mut relay = Relay::named(&b, &a, "a");
    relay.add_stream(StreamFlags::empty());
    let event = loop {
        assert!(relay.step());
        if let Some(event) = relay.consumer_events().pop() {
            break event;
        }
    };
    assert!(matches!(
        event,
        ConsumerEvent::RollingBack {
            bound: Seqno(1),
            ..
        }
    ));
    assert_eq!(a.get("lost"), None);
}

fn syncing(syncs_before_acknowledging: bool) -> Node {
    let node = Node::new(config().syncs_before_acknowledging(syncs_before_acknowledging));
    let topology = seqfeed::Topology::new(["a", "b"]).unwrap();
    node.engine.set_topology(0, topology).unwrap();
    node
}

#[test]
fn a_host_that_syncs_before_acknowledging_sends_only_what_is_durable() {
    for syncs in [false, true] {
        let (source, replica) = (syncing(syncs), Node::replica());
        let mut relay = Relay::following(&source, &replica);
        source.write(0, &[Edit::put(b"k", b"v")], Durability::Buffered);
        relay.settle();
        assert_eq!(replica.high(), u64::from(!syncs));

        let point = source.partition(0).sync_point();
        source.store.sync().unwrap();
        point.mark_durable();
        relay.settle();
        assert_eq!(replica.high(), 1);
        let mut write = source.prepare("durable", "v", Majority);
        relay.settle();
        assert_eq!((write.outcome(), replica.high()), (Some(Ok(Seqno(3))), 3));
    }
}

#[test]
fn only_such_a_host_knows_that_a_prepare_which_is_open_after_a_crash_was_not_acknowledged() {
    for syncs in [false, true] {
        let (old, new) = (syncing(syncs), Node::replica());
        new.copy_from(&old, "b");
        let _write = old.prepare("k", "v", Majority);
        old.work();
        let old = old.crashed();
        assert_eq!(old.info().open_prepares, 1);
        set_role(&old, Role::Replica);
        set_role(&new, Role::Active);
        if syncs {
            old.copy_from(&new, "a");
            assert_eq!((old.high(), old.info().open_prepares), (0, 0));
        } else {
            assert_eq!(old.refusal_of(&new), RoleError::DurableWrites);
        }
    }
}
