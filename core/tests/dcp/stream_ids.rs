//! Several streams of one partition on one connection.

use std::collections::BTreeMap;

use seqfeed::dcp::Features;
use seqfeed::dcp::wire::{Body, DcpRequest, Opcode, OpenFlags, Status, StreamFlags, StreamRequest};
use seqfeed::{Config, Durability, Edit, Op, Role, Seqno};

use crate::harness::*;

const ACCEPTED: &str = "STREAM_REQUEST SUCCESS";
const END_ON_CLOSE: (&str, &str) = ("send_stream_end_on_client_close_stream", "true");

fn connect<'a>(node: &'a Node, more: &[(&str, &str)]) -> Client<'a> {
    let controls = [
        &[("enable_noop", "true"), ("enable_stream_id", "true")],
        more,
    ]
    .concat();
    Client::with(
        node,
        Features::default(),
        OpenFlags::INCLUDE_DELETE_TIMES,
        &controls,
    )
}

/// Sends a stream request, whose opaque is its stream id.
fn ask(client: &mut Client<'_>, (partition, id): (u16, u16), request: StreamRequest<'_>) {
    let filter = str::from_utf8(request.json).unwrap();
    let json = format!(r#"{{{filter}"sid":{id}}}"#);
    let body = Body::StreamRequest(StreamRequest {
        json: json.as_bytes(),
        ..request
    });
    client.driven.feed(&request_in(partition, id.into(), body));
}

fn open(client: &mut Client<'_>, id: u16, request: StreamRequest<'_>) -> String {
    ask(client, (0, id), request);
    client.recv()
}

fn close_frame(vbucket: u16, stream_id: Option<u16>) -> Bytes {
    let (mut bytes, body) = (Vec::new(), Body::CloseStream);
    let request = DcpRequest {
        vbucket,
        opaque: 0,
        stream_id,
        body,
    };
    request.encode(true, &mut bytes).unwrap();
    bytes
}

fn close(client: &mut Client<'_>, stream_id: Option<u16>) -> String {
    client.driven.feed(&close_frame(0, stream_id));
    client.recv()
}

/// Describes what each stream is sent, in the order of their ids.
fn by_stream(client: &mut Client<'_>) -> String {
    let mut frames = client.frames();
    frames.sort_by_key(|frame| opaque_of(frame));
    describe_all(&frames)
}

#[test]
fn each_stream_has_its_own_filter_position_and_end_and_its_id_on_every_message() {
    let node = Node::active();
    node.engine.create_collection(8, "orders").unwrap();
    let uuid = node.info().failover_log[0].uuid;
    let mut client = connect(&node, &[("enable_expiry_opcode", "true")]);
    let json = br#""collections":["8"],"#;
    assert_eq!(
        open(&mut client, 7, StreamRequest { json, ..from(0, 0) }),
        format!("{ACCEPTED}, 7:memory 0-1, 7:create 1 #8")
    );
    let bounded = StreamRequest {
        end: Seqno(4),
        ..from(uuid, 1)
    };
    assert_eq!(open(&mut client, 65535, bounded), ACCEPTED);
    let edits = [
        in_collection(8, Edit::put(b"a", b"v")),
        Edit::delete(b"b"),
        Edit::new(Op::Expire, b"c", b""),
    ];
    node.write(0, &edits, Durability::Synced);
    assert_eq!(
        by_stream(&mut client),
        "7:memory 2-4, 7:put 2, 7:advance 4, \
         65535:memory 1-4, 65535:put 2, 65535:delete 3, 65535:expire 4, 65535:end OK"
    );
    node.engine.drop_collection(8).unwrap();
    assert_eq!(
        client.recv(),
        "7:memory 5-5, 7:drop 5 #8, 7:end FILTER_EMPTY"
    );
}

#[test]
fn a_close_or_a_refusal_ends_one_stream_and_a_change_of_role_ends_all() {
    let node = Node::active();
    let mut client = connect(&node, &[END_ON_CLOSE]);
    (1..=4).for_each(|id| assert_eq!(open(&mut client, id, from(0, 0)), ACCEPTED));
    assert_eq!(
        close(&mut client, Some(1)),
        "CLOSE_STREAM SUCCESS, 1:end CLOSED"
    );
    assert_eq!(close(&mut client, Some(1)), "CLOSE_STREAM KEY_ENOENT");
    client.opaque = 3;
    assert_eq!(
        client.respond(Opcode::MUTATION, Status::ENOMEM),
        "3:end STATE_CHANGED"
    );
    // The id of a live stream is taken, and that of an ended one is free again.
    assert_eq!(
        open(&mut client, 4, from(0, 0)),
        "STREAM_REQUEST KEY_EEXISTS"
    );
    assert_eq!(open(&mut client, 3, from(0, 0)), ACCEPTED);
    node.put("k", "v");
    assert_eq!(
        by_stream(&mut client),
        "2:memory 0-1, 2:put 1, 3:memory 0-1, 3:put 1, 4:memory 0-1, 4:put 1"
    );
    node.engine.set_role(0, Role::Dead).unwrap();
    assert_eq!(
        by_stream(&mut client),
        "2:end STATE_CHANGED, 3:end STATE_CHANGED, 4:end STATE_CHANGED"
    );
    assert_eq!(node.engine.stats().subscriptions, 1);
}

#[test]
fn an_id_is_needed_and_does_not_go_with_replication() {
    let node = Node::active();
    let mut client = connect(&node, &[("consumer_name", "b")]);
    for (json, expected) in [
        ("", "STREAM_ID_INVALID"),
        (r#"{"uid":"0"}"#, "STREAM_ID_INVALID"),
        (r#"{"sid":0}"#, "STREAM_ID_INVALID"),
        (r#"{"sid":65537}"#, "EINVAL"),
        (r#"{"sid":-1}"#, "EINVAL"),
        (r#"{"sid":"1"}"#, "EINVAL"),
    ] {
        let request = StreamRequest {
            json: json.as_bytes(),
            ..from(0, 0)
        };
        assert_eq!(
            client.stream(request),
            format!("STREAM_REQUEST {expected}"),
            "{json}"
        );
    }
    for id in [None, Some(0)] {
        assert_eq!(close(&mut client, id), "CLOSE_STREAM STREAM_ID_INVALID");
    }
    let takeover = StreamRequest {
        flags: StreamFlags::TAKEOVER,
        ..from(0, 0)
    };
    assert_eq!(
        open(&mut client, 1, takeover),
        "STREAM_REQUEST NOT_SUPPORTED"
    );
    assert_eq!(
        client.send(control("enable_sync_writes", "true")),
        "CONTROL NOT_SUPPORTED"
    );

    let enable = control("enable_stream_id", "true");
    assert_eq!(
        Client::replicating(&node, "b").send(enable),
        "CONTROL NOT_SUPPORTED"
    );
    let mut streaming = Client::new(&node);
    streaming.stream(from(0, 0));
    assert_eq!(streaming.send(enable), "CONTROL EINVAL");
}

#[test]
fn the_streams_share_one_window_which_counts_their_ids() {
    let node = Node::active();
    node.put("k", "v");
    let mut client = connect(&node, &[("connection_buffer_size", "47")]);
    // A marker is 44 bytes and this mutation 58, and an id adds 3 to each.
    assert_eq!(
        open(&mut client, 1, from(0, 0)),
        format!("{ACCEPTED}, 1:memory 0-1")
    );
    assert_eq!(open(&mut client, 2, from(0, 0)), ACCEPTED);
    assert_eq!(client.send(Body::BufferAck { bytes: 47 }), "1:put 1");
    assert_eq!(client.send(Body::BufferAck { bytes: 14 }), "");
    let progress = Vec::from_iter(client.driven.end().progress());
    assert_eq!(progress, [(0, Seqno(0))], "the slower stream counts");
    assert_eq!(client.send(Body::BufferAck { bytes: 1 }), "2:memory 0-1");
    // A close drops what its stream has not sent.
    assert_eq!(close(&mut client, Some(2)), "CLOSE_STREAM SUCCESS");
    assert_eq!(client.send(Body::BufferAck { bytes: 93 }), "");
    assert_eq!(
        Vec::from_iter(client.driven.end().progress()),
        [(0, Seqno(1))]
    );
}

#[test]
fn a_partition_has_64_streams_and_they_count_as_the_engines_subscriptions() {
    for (subscriptions, streams, refusal) in [(100, 64, "ENOMEM"), (3, 3, "ETMPFAIL")] {
        let node = Node::new(config().max_subscriptions(subscriptions));
        let mut client = connect(&node, &[]);
        (1..=streams).for_each(|id| assert_eq!(open(&mut client, id, from(0, 0)), ACCEPTED));
        assert_eq!(
            open(&mut client, 999, from(0, 0)),
            format!("STREAM_REQUEST {refusal}")
        );
        ask(&mut client, (1, 999), from(0, 0));
        assert_eq!(client.recv(), ACCEPTED);
        close(&mut client, Some(2));
        assert_eq!(open(&mut client, 999, from(0, 0)), ACCEPTED);
        assert_eq!(node.engine.stats().subscriptions, u64::from(streams));
        drop(client);
        assert_eq!(node.engine.stats().subscriptions, 0);
    }
}

#[test]
fn a_connection_has_16384_streams_and_can_close_them_all_at_once() {
    let node = Node::new(Config::new().partitions(512));
    let mut client = connect(&node, &[END_ON_CLOSE]);
    for id in 1..=32 {
        (0..512).for_each(|partition| ask(&mut client, (partition, id), from(0, 0)));
        assert_eq!(client.recv().matches(ACCEPTED).count(), 512);
    }
    assert_eq!(open(&mut client, 33, from(0, 0)), "STREAM_REQUEST ENOMEM");
    close(&mut client, Some(1));
    assert_eq!(open(&mut client, 1, from(0, 0)), ACCEPTED);

    for id in 1..=32 {
        (0..512).for_each(|partition| client.driven.feed(&close_frame(partition, Some(id))));
    }
    assert_eq!(client.recv().matches("end CLOSED").count(), 16_384);
    assert_eq!(node.engine.stats().subscriptions, 1);
}

#[test]
fn a_refusal_replaces_an_end_that_waits_behind_another_streams_messages() {
    let node = Node::active();
    node.put("k", "v");
    let mut client = connect(&node, &[END_ON_CLOSE, ("connection_buffer_size", "1")]);
    assert_eq!(
        open(&mut client, 1, from(0, 0)),
        format!("{ACCEPTED}, 1:memory 0-1")
    );
    assert_eq!(open(&mut client, 2, from(0, 0)), ACCEPTED);
    assert_eq!(close(&mut client, Some(2)), "CLOSE_STREAM SUCCESS");
    client.opaque = 2;
    assert_eq!(client.respond(Opcode::MUTATION, Status::ENOMEM), "");
    assert_eq!(
        client.send(control("connection_buffer_size", "0")),
        "CONTROL SUCCESS, 1:put 1, 2:end STATE_CHANGED"
    );
}

#[test]
fn busy_streams_get_equal_turns_however_they_are_spread_over_the_partitions() {
    let node = Node::new(config().partitions(4));
    // The window takes one message, so that each stream has more to send when its turn comes.
    let mut client = connect(&node, &[("connection_buffer_size", "1")]);
    let streams = [(0, 1), (1, 2), (2, 3), (3, 4), (0, 5), (0, 6)];
    streams
        .into_iter()
        .for_each(|stream| ask(&mut client, stream, from(0, 0)));
    client.recv();
    let mut turns = BTreeMap::<u32, usize>::new();
    for _ in 0..120 {
        (0..4).for_each(|partition| _ = node.put_in(partition, "k", "v"));
        client.put(Body::BufferAck { bytes: u32::MAX });
        for marker in client
            .frames()
            .iter()
            .filter(|it| opcode_of(it) == Opcode::SNAPSHOT_MARKER)
        {
            *turns.entry(opaque_of(marker)).or_default() += 1;
        }
    }
    assert_eq!(turns.len(), streams.len());
    assert!(
        turns.values().all(|count| (9..=11).contains(count)),
        "{turns:?}"
    );
}

#[test]
fn after_a_cut_at_any_message_each_stream_resumes_from_its_own_place() {
    let node = Node::new(tiny(1));
    node.fill(0, 8, 100);
    let node = node.crashed();
    let uuid = node.info().failover_log[0].uuid;
    // Each stream's seqnos and last marker, from the first `limit` messages.
    let read = |held: &mut [(Vec<u64>, (u64, u64)); 2], limit: usize| {
        let mut client = connect(&node, &[]);
        for (id, (seqnos, (start, end))) in (1..).zip(&*held) {
            let request = StreamRequest {
                snapshot_start: Seqno(*start),
                snapshot_end: Seqno(*end),
                ..from(uuid, seqnos.last().copied().unwrap_or(0))
            };
            ask(&mut client, (0, id), request);
        }
        for frame in client.frames().iter().skip(2).take(limit) {
            with_frame(frame, |frame| {
                let request = DcpRequest::parse(frame, true).unwrap();
                let (seqnos, marked) = &mut held[usize::from(request.stream_id.unwrap()) - 1];
                match request.body {
                    Body::Marker(marker) => *marked = (marker.start.0, marker.end.0),
                    Body::Mutation(document) => seqnos.push(document.seqno.0),
                    other => panic!("{other:?}"),
                }
            });
        }
    };
    for cut in 0..=18 {
        let mut held = Default::default();
        read(&mut held, cut);
        read(&mut held, usize::MAX);
        let all = Vec::from_iter(1..=8);
        assert_eq!(
            held.map(|(seqnos, _)| seqnos),
            [all.clone(), all],
            "cut at {cut}"
        );
    }
}
