//! Tests the reports that seqfeed's ends exchange, and stock (Couchbase) peers, which have none.

use seqfeed::DurabilityLevel::Majority;
use seqfeed::cluster::RoleStep;
use seqfeed::dcp::wire::{Body, Opcode, Status, StreamFlags, StreamRequest, VbucketState};
use seqfeed::dcp::{ConsumerConfig, ConsumerEvent, Disconnect, StreamFailure};
use seqfeed::{AdminError, Role, RoleError, Topology};

use crate::harness::*;

#[test]
fn each_end_reports_before_a_stream_starts() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::between(&source, &replica);
    relay.add_stream(StreamFlags::empty());
    relay.settle();
    assert!(
        relay
            .up
            .take_log()
            .ends_with("CONTROL, REPORT, request 0 in 0-0")
    );
    assert!(
        relay
            .down
            .take_log()
            .ends_with("CONTROL SUCCESS, REPORT, STREAM_REQUEST SUCCESS")
    );
    assert_eq!(replica.crashed().info().topology, source.info().topology);
}

#[test]
fn a_stock_consumer_is_sent_no_report_and_takes_over_with_no_term() {
    let source = Node::active();
    source.put("k", "v");
    let mut client = Client::replicating(&source, "b");
    let takeover = StreamRequest {
        flags: StreamFlags::TAKEOVER,
        ..from(0, 0)
    };
    assert_eq!(
        client.send(Body::StreamRequest(takeover)),
        "STREAM_REQUEST SUCCESS, memory 0-1, put 1"
    );
    let chain = Topology::new(["a", "b"]).unwrap();
    source.engine.set_topology(0, chain).unwrap();
    let answers = [
        Opcode::SNAPSHOT_MARKER,
        Opcode::SET_VBUCKET_STATE,
        Opcode::SET_VBUCKET_STATE,
    ];
    assert_eq!(
        answers.map(|opcode| client.respond(opcode, Status::SUCCESS)),
        ["become Pending", "become Active", "end OK"]
    );
    assert_eq!((source.role(), source.info().term), (Role::Dead, 0));
}

#[test]
fn a_stock_producer_is_sent_no_report_and_can_hand_over() {
    let replica = Node::replica();
    let mut source = Source::new(&replica, ConsumerConfig::new("b"));
    assert_eq!(source.add(StreamFlags::TAKEOVER), "request 0 in 0-0");
    assert_eq!(source.accept(&[(0xa, 0)]), "ADD_STREAM SUCCESS");
    assert_eq!(source.send_all([memory(1, 1), mutation(1, "k")]), "");
    for state in [VbucketState::Pending, VbucketState::Active] {
        assert_eq!(
            source.send(Body::SetVbucketState(state)),
            "SET_VBUCKET_STATE SUCCESS"
        );
    }
    assert_eq!((replica.put("k", "new"), replica.info().term), (2, 1));
}

#[test]
fn a_report_that_was_not_agreed_on_closes_the_connection() {
    let (source, replica) = (Node::active(), Node::replica());
    let (address, report) = (b"", &source.engine.report(0).to_bytes());
    let (mut client, mut stock) = (
        Client::replicating(&source, "b"),
        Source::streaming(&replica),
    );
    client.put(Body::Report { address, report });
    stock.put(Body::Report { address, report });
    for disconnect in [client.driven.disconnect, stock.driven.disconnect] {
        assert_eq!(disconnect, Some(Disconnect::Unexpected(Opcode::REPORT)));
    }
}

#[test]
fn a_missing_or_damaged_report_closes_the_connection() {
    for (is_up, is_missing) in [(false, false), (false, true), (true, false), (true, true)] {
        let (source, replica) = (Node::active(), Node::replica());
        let mut relay = Relay::between(&source, &replica);
        relay.add_stream(StreamFlags::empty());
        loop {
            let queue = if is_up {
                &mut relay.up
            } else {
                &mut relay.down
            };
            match queue.waiting.front_mut() {
                Some(frame) if opcode_of(frame) == Opcode::REPORT => {
                    *frame.last_mut().unwrap() ^= 1;
                    queue.waiting.drain(..usize::from(is_missing));
                    break;
                }
                _ => assert!(relay.step()),
            }
        }
        relay.settle();
        let disconnect = match is_up {
            true => &relay.producer.disconnect,
            false => &relay.consumer.disconnect,
        };
        assert!(
            matches!(disconnect, Some(Disconnect::Protocol(_))),
            "{disconnect:?}"
        );
    }
}

#[test]
fn a_new_chain_reaches_the_replica_before_a_write_made_under_it() {
    for window_bytes in [1, 1 << 20] {
        let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
        let config = ConsumerConfig::new("b").window_bytes(window_bytes);
        let mut relay = Relay::following_as(&source, &replica, config);
        source.put("under the old chain", "v");
        relay.collect();
        let chain = Topology::new(["a", "b", "c"]).ok();
        source.engine.set_topology(0, chain.clone()).unwrap();
        let mut write = source.prepare("k", "v", Majority);
        while relay.step() {
            assert!(replica.high() < 2 || replica.info().topology == chain);
        }
        assert!(matches!(write.outcome(), Some(Ok(_))));
        assert_eq!(replica.crashed().info().topology, chain);

        relay.down.take_frames();
        source.engine.set_topology(0, None).unwrap();
        relay.settle();
        assert_eq!(
            (relay.down.take_log().as_str(), replica.info().topology),
            ("REPORT, SUBSCRIBERS", None)
        );
        assert!(relay.consumer_events().is_empty(), "the stream goes on");
    }
}

#[test]
fn a_new_chain_is_passed_on_to_the_replica_of_a_replica() {
    let (source, middle, last) = (Node::active(), Node::replica(), Node::replica());
    let mut first = Relay::following(&source, &middle);
    let mut second = Relay::following_as(&middle, &last, ConsumerConfig::new("c"));
    let chain = Topology::new(["a", "b"]).ok();
    source.engine.set_topology(0, chain.clone()).unwrap();
    first.settle();
    second.settle();
    assert!(last.info().topology == chain && second.consumer_events().is_empty());
}

#[test]
fn a_topology_needs_the_stores_writer() {
    let node = Node::active();
    node.store.inject(Call::Writer, Fault::Error);
    let set = node.engine.set_topology(0, Topology::new(["a"]).unwrap());
    assert!(matches!(set, Err(AdminError::Store(_))));
    assert_eq!((node.info().topology, node.role()), (None, Role::Active));
}

/// The seal comes after each number of frames in turn, which the consumer has or has not passed on.
#[test]
fn a_sealed_stream_accepts_and_credits_what_is_on_its_way_and_applies_none_of_it() {
    for (delivered, is_submitted) in (0..=8).flat_map(|count| [(count, false), (count, true)]) {
        let (source, replica) = (Node::leading(["a", "b", "c"]), Node::replica());
        let mut relay = Relay::following(&source, &replica);
        let mut other = Client::replicating(&source, "c");
        other.stream(from(0, 0));
        relay.down.held = true;
        source.put("plain", "v");
        relay.settle();
        let _committed = source.prepare("committed", "v", Majority);
        relay.settle();
        other.recv();
        other.send(Body::SeqnoAck(seqfeed::Seqno(2)));
        relay.settle();
        let mut open = source.prepare("open", "v", Majority);
        relay.settle();
        assert_eq!(
            describe_all(&relay.down.waiting),
            "memory 0-1, put 1, memory 2-2, prepare 2, memory 3-3, commit 3 of 2, memory 4-4, prepare 4"
        );

        (0..delivered).for_each(|_| assert!(relay.pass_down()));
        if is_submitted {
            relay.collect();
        }
        replica.take_step(RoleStep::Seal(1));
        let sealed = replica.engine.report(0);
        relay.release();

        assert!(relay.is_connected() && replica.engine.report(0) == sealed);
        assert_eq!((replica.high(), open.outcome()), (0, None));
        assert!(matches!(
            relay.consumer_events()[..],
            [
                ConsumerEvent::StreamFailed {
                    cause: StreamFailure::NotAReplica,
                    ..
                },
                ConsumerEvent::StreamEnded { .. }
            ]
        ));
        let credit_of = |bytes: &Bytes| with_frame(bytes, |frame| frame.credit());
        let credit: u32 = relay.down.take_frames().iter().map(credit_of).sum();
        assert_eq!(relay.credit_given(), credit);
        // The one refusal is what has the producer end the stream.
        assert_eq!(
            relay.up.take_log(),
            format!("MUTATION NOT_MY_VBUCKET, credit {credit}")
        );

        drop(relay);
        assert_eq!(replica.refusal_of(&source), RoleError::StaleSource);
    }
}

#[test]
fn a_seal_stops_a_handover_that_is_on_its_way() {
    for is_delivered in [false, true] {
        let (source, destination) = (Node::active(), Node::replica());
        let mut relay = Relay::between(&source, &destination);
        relay.add_stream(StreamFlags::TAKEOVER);
        relay.run_until_down("become Active");
        if is_delivered {
            relay.pass_down();
            relay.collect();
        }
        destination.take_step(RoleStep::Seal(1));
        relay.release();
        assert_eq!(
            [source.role(), destination.role()],
            [Role::Dead, Role::Replica]
        );
        assert!(relay.is_connected() && !relay.up.take_log().contains("KEY_ENOENT"));
    }
}
