//! Tests the consumer's reply to each message, in each state of its stream.

use seqfeed::dcp::wire::{
    Body, DcpDocument, DeletionVersion, ManifestChange, Opcode, Status, StreamEndReason,
    StreamFlags, SystemEvent, VbucketState,
};
use seqfeed::dcp::{Consumer, ConsumerConfig, ConsumerEvent, StreamFailure};
use seqfeed::{Role, Seqno};

use crate::harness::*;

/// Returns messages that are valid after prepare 1 and the marker 2-2. The last three need no
/// marker.
fn messages() -> [Body<'static>; 11] {
    let tombstone = DcpDocument {
        value: b"",
        ..document(2, "k")
    };
    let change = ManifestChange::BeginCollection {
        manifest_uid: 1,
        scope: 0,
        collection: 8,
        name: b"c",
        max_ttl: None,
    };
    [
        mutation(2, "k"),
        Body::Deletion {
            document: tombstone,
            version: DeletionVersion::V2,
        },
        Body::Expiration(tombstone),
        Body::SystemEvent(SystemEvent {
            seqno: Seqno(2),
            change,
        }),
        prepare(2, "k"),
        Body::Commit(resolution(1, 2, "p")),
        Body::Abort(resolution(1, 2, "p")),
        Body::SeqnoAdvanced(Seqno(2)),
        memory(2, 2),
        Body::SetVbucketState(VbucketState::Pending),
        Body::StreamEnd(StreamEndReason::OK),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum StreamMatch {
    NoStream,
    OtherOpaque,
    Dead,
    Live,
}

/// Returns the reply, whether the replica changed, and whether the consumer still has a stream.
fn run_case(matched: StreamMatch, index: usize, v7: bool) -> (String, bool, bool) {
    let (replica, message) = (Node::replica(), messages()[index]);
    let mut source = Source::streaming_as(
        &replica,
        ConsumerConfig::new("b").v7_statuses(v7),
        StreamFlags::TAKEOVER,
    );
    source.send_all([memory(1, 1), prepare(1, "p")]);
    if index < 8 {
        source.send(memory(2, 2));
    }
    let (opaque, before) = (source.opaque, replica.info());
    match matched {
        StreamMatch::NoStream => drop(source.send(Body::StreamEnd(StreamEndReason::OK))),
        StreamMatch::OtherOpaque => source.opaque += 100,
        StreamMatch::Dead => drop(source.send(Body::CloseStream)),
        StreamMatch::Live => {}
    }
    let reply = source.send(message);
    source.opaque = opaque;
    if index == 8 {
        source.send(Body::SeqnoAdvanced(Seqno(2)));
    }
    let changed = replica.info() != before;
    (
        reply,
        changed,
        source.send(Body::StreamEnd(StreamEndReason::OK)).is_empty(),
    )
}

#[test]
fn every_message_in_every_stream_state() {
    for (v7, missing, stale) in [
        (false, "KEY_ENOENT", "KEY_EEXISTS"),
        (true, "STREAM_NOT_FOUND", "OPAQUE_NO_MATCH"),
    ] {
        for (index, opcode) in messages()
            .map(|message| message.opcode())
            .into_iter()
            .enumerate()
        {
            let reply = |status| format!("{opcode:?} {status}");
            let (is_end, is_state) = (
                opcode == Opcode::STREAM_END,
                opcode == Opcode::SET_VBUCKET_STATE,
            );
            let accepted = if is_state {
                reply("SUCCESS")
            } else {
                String::new()
            };
            let applied = if opcode == Opcode::PREPARE {
                "ack 2".to_owned()
            } else {
                accepted.clone()
            };
            let row = [
                (StreamMatch::NoStream, (reply(missing), false, false)),
                (
                    StreamMatch::OtherOpaque,
                    (
                        if is_end { String::new() } else { reply(stale) },
                        false,
                        true,
                    ),
                ),
                (StreamMatch::Dead, (accepted, false, !is_end)),
                (StreamMatch::Live, (applied, !is_end, !is_end)),
            ];
            for (matched, expected) in row {
                assert_eq!(
                    run_case(matched, index, v7),
                    expected,
                    "{opcode:?}, {matched:?}, v7 {v7}"
                );
            }
        }
    }
}

#[test]
fn a_live_message_that_is_out_of_order_is_refused_and_nothing_after_it_is_applied() {
    let cases: [(&[Body<'_>], &str); 13] = [
        (&[mutation(3, "k")], "MUTATION ERANGE"),
        (&[memory(1, 2)], "SNAPSHOT_MARKER ERANGE"),
        (&[memory(2, 5), mutation(2, "k")], "MUTATION ERANGE"),
        (&[memory(4, 5), mutation(3, "k")], "MUTATION ERANGE"),
        (&[memory(3, 5), prepare(6, "k")], "PREPARE ERANGE"),
        (
            &[memory(3, 5), mutation(3, "k"), memory(6, 6)],
            "SNAPSHOT_MARKER ERANGE",
        ),
        (&[memory(3, 5), memory(3, 4)], "SNAPSHOT_MARKER ERANGE"),
        (&[memory(3, u64::MAX)], "SNAPSHOT_MARKER ERANGE"),
        (&[memory(5, 3)], "SNAPSHOT_MARKER EINVAL"),
        (&[memory(3, 3), mutation(0, "k")], "MUTATION EINVAL"),
        (
            &[memory(3, 3), mutation(3, "p")],
            "MUTATION SYNC_WRITE_IN_PROGRESS",
        ),
        (
            &[memory(3, 3), prepare(3, "p")],
            "PREPARE SYNC_WRITE_IN_PROGRESS",
        ),
        (
            &[Body::SetVbucketState(VbucketState::Active)],
            "SET_VBUCKET_STATE EINVAL",
        ),
    ];
    for (messages, expected) in cases {
        let replica = Node::replica();
        let mut source =
            Source::streaming_as(&replica, ConsumerConfig::new("b"), StreamFlags::empty());
        source.send_all([memory(1, 2), mutation(1, "a"), prepare(2, "p")]);
        assert_eq!(source.send_all(messages.iter().copied()), expected);
        assert_eq!(
            source.send_all([memory(3, 9), mutation(9, "later")]),
            "",
            "{expected}"
        );
        assert_eq!(
            (replica.high(), replica.state().len(), replica.role()),
            (2, 1, Role::Replica),
            "{expected}"
        );
        let mut events = std::iter::from_fn(|| source.driven.end().next_event());
        assert!(events.any(|event| matches!(
            event,
            ConsumerEvent::StreamFailed {
                cause: StreamFailure::BadMessage { .. },
                ..
            }
        )));
    }
}

#[test]
fn a_resolution_needs_the_prepare_of_its_own_key_and_seqno() {
    let cases = [
        (
            memory(2, 2),
            Body::Commit(resolution(1, 2, "other")),
            "COMMIT KEY_ENOENT",
        ),
        (
            disk(2, 2),
            Body::Commit(resolution(9, 2, "p")),
            "COMMIT KEY_ENOENT",
        ),
        (
            memory(2, 2),
            Body::Abort(resolution(1, 2, "other")),
            "ABORT EINVAL",
        ),
        (disk(2, 2), Body::Abort(resolution(1, 2, "other")), "ack 2"),
    ];
    for (marker, message, expected) in cases {
        let replica = Node::replica();
        let mut source = Source::streaming(&replica);
        source.send_all([memory(1, 1), prepare(1, "p")]);
        assert_eq!(source.send_all([marker, message]), expected);
        assert!(replica.state().is_empty());
    }
}

#[test]
fn add_stream_is_refused_as_the_protocol_says() {
    let replica = Node::new(config().partitions(2).role(Role::Replica));
    replica.engine.set_role(1, Role::Active).unwrap();
    let _first = Source::streaming(&replica);
    let mut second = Source::new(&replica, ConsumerConfig::new("c"));
    for (partition, flags, expected) in [
        (0, StreamFlags::empty(), "KEY_EEXISTS"),
        (1, StreamFlags::empty(), "NOT_MY_VBUCKET"),
        (2, StreamFlags::empty(), "NOT_MY_VBUCKET"),
        (0, StreamFlags::FROM_LATEST, "NOT_SUPPORTED"),
    ] {
        second
            .driven
            .feed(&request_in(partition, 1, Body::AddStream(flags)));
        assert_eq!(second.recv(), format!("ADD_STREAM {expected}"));
    }
    assert_eq!(second.send(Body::CloseStream), "CLOSE_STREAM KEY_ENOENT");
    drop(_first);
    assert_eq!(second.add(StreamFlags::empty()), "request 0 in 0-0");
    assert_eq!(
        second.respond(Opcode::STREAM_REQUEST, Status::ETMPFAIL),
        "ADD_STREAM ETMPFAIL"
    );
    assert_eq!(second.add(StreamFlags::empty()), "request 0 in 0-0");
    assert_eq!(
        second.roll_back(0),
        "ADD_STREAM ROLLBACK",
        "it must not ask for ever"
    );
}

#[test]
fn a_stream_may_be_closed_and_replaced_before_its_reply_comes() {
    let replica = Node::replica();
    let mut source = Source::new(&replica, ConsumerConfig::new("b"));
    source.add(StreamFlags::empty());
    let old = source.opaque;
    assert_eq!(
        source.send(Body::CloseStream),
        "ADD_STREAM KEY_ENOENT, CLOSE_STREAM SUCCESS"
    );
    source.add(StreamFlags::empty());
    let new = std::mem::replace(&mut source.opaque, old);
    assert_eq!(source.accept(&[(0xdead, 0)]), "");
    source.opaque = new;
    assert_eq!(source.accept(&[(0xa, 0)]), "ADD_STREAM SUCCESS");
    assert_eq!(replica.info().failover_log[0].uuid, 0xa);
}

/// The writer thread finishes just as the consumer goes idle, and no more input comes.
#[test]
fn mb_59350_a_stream_request_goes_out_with_no_further_input() {
    let replica = Node::replica();
    let mut source = Source::streaming(&replica);
    source.send(Body::StreamEnd(StreamEndReason::OK));
    source.put(Body::AddStream(StreamFlags::empty()));
    assert!(source.driven.output().is_empty());
    replica.work();
    assert_eq!(describe_all(&source.driven.output()), "request 0 in 0-0");
}

#[test]
fn a_consumer_that_its_controller_has_not_opened_starts_no_stream() {
    let replica = Node::replica();
    let mut consumer = Consumer::for_controller(&replica.engine, ConsumerConfig::new("b")).unwrap();
    assert!(matches!(
        consumer.add_stream(0),
        Err(StreamFailure::NotOpen)
    ));
    assert!(!consumer.has_stream(0));
}
