//! Tests how the producer handles each status for each opcode, and its noops.

use std::time::Duration;

use seqfeed::dcp::wire::{Body, Opcode, OpenFlags, OpenRequest, Status, StreamFlags};
use seqfeed::dcp::{ConsumerConfig, Disconnect, Features, Producer, ProducerConfig};

use crate::harness::*;

const STATUSES: [Status; 10] = [
    Status::SUCCESS,
    Status::KEY_ENOENT,
    Status::EINVAL,
    Status::KEY_EEXISTS,
    Status::NOT_MY_VBUCKET,
    Status::STREAM_NOT_FOUND,
    Status::OPAQUE_NO_MATCH,
    Status::ERANGE,
    Status::ENOMEM,
    Status::ETMPFAIL,
];

/// Returns `-` if the stream goes on, `E` if only the stream ends, or `D` if the connection closes.
fn run_case(opcode: Opcode, status: Status, stale: bool) -> char {
    let node = Node::active();
    let mut client = Client::replicating(&node, "b");
    client.stream(from(0, 0));
    client.opaque += u32::from(stale);
    let mut received = client.respond(opcode, status);
    node.put("k", "v");
    received += &client.recv();
    match (client.driven.disconnect.is_some(), received.as_str()) {
        (true, "") => 'D',
        (false, "end STATE_CHANGED") => 'E',
        (false, "memory 0-1, put 1") => '-',
        other => panic!("{opcode:?} {status:?}: {other:?}"),
    }
}

#[test]
fn every_status_for_every_opcode() {
    let table: [(&[u8], &str, &str); 5] = [
        (&[0x57, 0x58, 0x59, 0x5f, 0x64], "-EEEEEEEEE", "----------"),
        (&[0x60, 0x62, 0x63], "-DDEEEEEEE", "-DD-------"),
        (&[0x56, 0x5b], "-EEEEEEEEE", "----------"),
        (&[0x55], "----------", "----------"),
        (
            &[
                0x00, 0x50, 0x51, 0x52, 0x53, 0x54, 0x5c, 0x5d, 0x5e, 0x61, 0xfe,
            ],
            "DDDDDDDDDD",
            "DDDDDDDDDD",
        ),
    ];
    for (opcodes, live, stale) in table {
        for opcode in opcodes.iter().copied().map(Opcode) {
            let row =
                |stale| String::from_iter(STATUSES.map(|status| run_case(opcode, status, stale)));
            assert_eq!([row(false), row(true)], [live, stale], "{opcode:?}");
        }
    }
}

#[test]
fn a_refusal_drops_what_was_waiting_for_the_window_and_an_end_that_said_ok() {
    let node = Node::active();
    node.fill(0, 3, 1);
    let mut client = Client::with(
        &node,
        Features::NONE,
        OpenFlags::empty(),
        &[("connection_buffer_size", "50")],
    );
    let request = seqfeed::dcp::wire::StreamRequest {
        flags: StreamFlags::TO_LATEST,
        ..from(0, 0)
    };
    assert_eq!(client.stream(request), "memory 0-3, put 1");
    client.respond(Opcode::MUTATION, Status::ENOMEM);
    assert_eq!(
        client.send(Body::BufferAck { bytes: 1000 }),
        "end STATE_CHANGED"
    );
}

#[test]
fn one_noop_is_sent_each_interval_unless_the_last_is_unanswered() {
    let node = Node::active();
    let controls = [("set_noop_interval", "1.5"), ("enable_noop", "true")];
    let mut client = Client::with(&node, Features::NONE, OpenFlags::empty(), &controls);
    let after = |client: &mut Client<'_>, millis| {
        client.driven.pass(Duration::from_millis(millis));
        Vec::from_iter(
            client
                .frames()
                .iter()
                .map(|frame| (opcode_of(frame), opaque_of(frame))),
        )
    };
    let due = client.driven.now + Duration::from_millis(1500);
    assert_eq!(client.driven.end().deadline(), Some(due));
    assert_eq!(after(&mut client, 1499), []);
    assert_eq!(after(&mut client, 1), [(Opcode::NOOP, 10_000_001)]);
    assert_eq!(after(&mut client, 9000), []);
    client.opaque = 10_000_001;
    assert_eq!(
        client.respond(Opcode::NOOP, Status::EINVAL),
        "NOOP",
        "any status is a sign of life"
    );
    client.respond(Opcode::NOOP, Status::SUCCESS);
    assert!(matches!(
        client.driven.disconnect,
        Some(Disconnect::Protocol(_))
    ));
}

#[test]
fn a_silent_peer_is_dropped_by_either_end_and_an_idle_one_is_not() {
    let (source, replica) = (Node::active(), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    let pass = |relay: &mut Relay<'_>, seconds| {
        relay.producer.pass(Duration::from_secs(seconds));
        relay.consumer.pass(Duration::from_secs(seconds));
        relay.settle();
    };
    (0..100).for_each(|_| pass(&mut relay, 20));
    (relay.down.held, relay.up.held) = (true, true);
    pass(&mut relay, 359);
    assert!(relay.is_connected());
    pass(&mut relay, 1);
    let silent = Some(Disconnect::Silent(Duration::from_secs(360)));
    assert_eq!(
        [&relay.producer.disconnect, &relay.consumer.disconnect],
        [&silent; 2]
    );
    drop(relay);

    let mut relay = Relay::open(
        &source,
        &replica,
        ConsumerConfig::new("b").noop_interval(None),
        Features::NONE,
    );
    relay.add_stream(StreamFlags::empty());
    pass(&mut relay, 10_000);
    pass(&mut relay, 10_000);
    assert!(relay.is_connected() && relay.producer.end().deadline().is_none());
}

#[test]
fn a_peer_may_be_silent_for_the_idle_timeout_and_for_at_least_two_noop_intervals() {
    let node = Node::active();
    for (timeout, allowed) in [(50, 50), (5, 20)] {
        let config = ProducerConfig::new().idle_timeout(Duration::from_secs(timeout));
        let mut producer = Driven::new(Producer::new(&node.engine, config).unwrap());
        let open = Body::Open(OpenRequest {
            flags: OpenFlags::PRODUCER,
            name: b"client",
            json: b"",
        });
        let interval = control("set_noop_interval", "10");
        for body in [open, interval, control("enable_noop", "true")] {
            producer.feed(&request_in(0, 1, body));
        }
        producer.output();
        let mut disconnect_after = |seconds| {
            producer.pass(Duration::from_secs(seconds));
            producer.output();
            producer.disconnect.clone()
        };
        assert_eq!(disconnect_after(allowed - 1), None);
        let silent = Disconnect::Silent(Duration::from_secs(allowed));
        assert_eq!(disconnect_after(1), Some(silent));
    }
}

#[test]
fn closing_an_engine_closes_its_connections() {
    let (source, replica) = (Node::active(), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    source.engine.close();
    replica.engine.close();
    relay.collect();
    assert_eq!(
        [
            relay.producer.disconnect.clone(),
            relay.consumer.disconnect.clone()
        ],
        [const { Some(Disconnect::EngineClosed) }; 2]
    );
}
