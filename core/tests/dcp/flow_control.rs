//! Tests the flow-control window at both ends.

use std::time::Duration;

use seqfeed::dcp::wire::{
    Body, DcpDocument, DeletionVersion, OpenFlags, StreamFlags, StreamRequest,
};
use seqfeed::dcp::{ConsumerConfig, Disconnect, Features};
use seqfeed::{Config, DurabilityLevel::Majority, Role};

use crate::harness::*;

#[test]
fn one_message_may_overshoot_and_a_full_window_holds_back_all_but_noops() {
    let node = Node::active();
    node.fill(0, 2, 1000);
    let controls = [("connection_buffer_size", "45"), ("enable_noop", "true")];
    let mut client = Client::with(&node, Features::NONE, OpenFlags::empty(), &controls);
    // A marker is 44 bytes, and each of these mutations 1,060.
    assert_eq!(
        client.stream(StreamRequest {
            flags: StreamFlags::TO_LATEST,
            ..from(0, 0)
        }),
        "memory 0-2, put 1"
    );
    assert_eq!(client.send(Body::BufferAck { bytes: 1059 }), "");
    assert_eq!(client.send(Body::BufferAck { bytes: 1 }), "put 2");
    client.driven.pass(Duration::from_secs(20));
    assert_eq!(client.recv(), "NOOP");
    assert_eq!(client.send(Body::BufferAck { bytes: u32::MAX }), "end OK");
}

#[test]
fn a_prepare_counts_two_bytes_more_at_both_ends() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    relay.up.held = true;
    let _write = source.prepare("k", "v", Majority);
    let given = relay.credit_given();
    assert_eq!(
        given as usize,
        relay.down.take_frames().iter().map(Vec::len).sum::<usize>() + 2
    );
}

#[test]
fn mb_72321_a_message_that_the_store_is_slow_to_take_is_credited_once() {
    let replica = Node::replica();
    let mut source = Source::streaming_as(
        &replica,
        ConsumerConfig::new("b").window_bytes(200),
        StreamFlags::empty(),
    );
    let key = "k".repeat(54);
    let deletion = Body::Deletion {
        document: DcpDocument {
            value: b"",
            ..document(1, &key)
        },
        version: DeletionVersion::V2,
    };
    assert_eq!(request_in(0, 0, deletion).len(), 100);
    source.put(memory(1, 1));
    source.put(deletion);
    for _ in 0..3 {
        source.driven.pass(Duration::from_secs(6));
        assert!(
            source.driven.output().is_empty(),
            "the store has not taken it yet"
        );
    }
    assert_eq!(source.recv(), "credit 144");
    source.driven.pass(Duration::from_secs(6));
    assert_eq!((source.recv().as_str(), replica.high()), ("", 1));
}

#[test]
fn a_slow_store_withholds_credit_and_nothing_is_dropped() {
    let (source, replica) = (Node::active(), Node::replica());
    let mut relay = Relay::following_as(
        &source,
        &replica,
        ConsumerConfig::new("b").window_bytes(4000),
    );
    source.fill(0, 1000, 500);
    while relay.collect() || relay.pass_down() || relay.pass_up() || source.step() {}
    let sent: usize = relay.down.take_frames().iter().map(Vec::len).sum();
    assert!(
        (4000..4600).contains(&sent) && relay.up.take_log().is_empty(),
        "{sent}"
    );
    relay.settle();
    assert!(relay.is_connected());
    assert_eq!(replica.state(), source.state());
}

#[test]
fn many_unfinished_snapshots_cannot_fill_the_window_between_them() {
    let config = Config::new().partitions(32).memory_budget_bytes(64 << 10);
    let source = Node::new(config.clone());
    (0..32).for_each(|id| source.fill(id, 20, 250));
    let (source, replica) = (source.crashed(), Node::new(config.role(Role::Replica)));
    let mut relay = Relay::open(
        &source,
        &replica,
        ConsumerConfig::new("b").window_bytes(1000),
        Features::default(),
    );
    (0..32).for_each(|id| relay.consumer.end().add_stream(id).unwrap());
    relay.settle();
    assert_eq!(replica.state(), source.state());
}

#[test]
fn a_producer_that_ignores_the_window_is_dropped() {
    let replica = Node::replica();
    let mut source = Source::streaming_as(
        &replica,
        ConsumerConfig::new("b").window_bytes(1000),
        StreamFlags::empty(),
    );
    source.put(memory(1, 100));
    source.mutations(1..=20);
    assert!(
        matches!(source.driven.disconnect, Some(Disconnect::Protocol(rule)) if rule.contains("window"))
    );
}
