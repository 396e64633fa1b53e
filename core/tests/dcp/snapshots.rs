//! Tests the producer's markers, the messages under them, and the form of values.

use std::time::Duration;

use seqfeed::dcp::Features;
use seqfeed::dcp::wire::{
    Body, Compressor, Datatype, DcpRequest, DeletionVersion, Marker, MarkerVersion, Opcode,
    OpenFlags, StreamRequest, decompress,
};
use seqfeed::{Durability::Synced, DurabilityLevel::Majority, Edit, Metadata, Seqno};

use crate::harness::*;

#[test]
fn a_snapshot_has_each_key_once_and_the_next_starts_after_it() {
    let node = Node::active();
    node.put("a", "1");
    node.put("b", "2");
    node.put("a", "3");
    let mut client = Client::new(&node);
    assert_eq!(client.stream(from(0, 0)), "memory 0-3, put 2, put 3");
    node.delete("a");
    assert_eq!(client.recv(), "memory 4-4, delete 4");
    node.put("c", "5");
    node.evict();
    assert_eq!(client.recv(), "disk 5-5, put 5");
    node.put("d", "6");
    assert_eq!(client.recv(), "memory 6-6, put 6");
}

#[test]
fn the_steps_of_a_synchronous_write_are_snapshots_of_their_own_or_not_sent() {
    let node = Node::leading(["a"]);
    node.put("k", "1");
    node.put("k", "2");
    let _write = node.prepare("k", "3", Majority);
    node.work();
    node.put("k", "5");
    node.engine
        .set_topology(0, seqfeed::Topology::new(["a", "x"]).unwrap())
        .unwrap();
    let _open = node.prepare("k", "6", Majority);
    let expected = "memory 0-2, put 2, memory 3-3, prepare 3, memory 4-4, commit 4 of 3, memory 5-5, put 5, memory 6-6, prepare 6";
    assert_eq!(Client::replicating(&node, "b").stream(from(0, 0)), expected);
    assert_eq!(
        Client::new(&node).stream(from(0, 0)),
        "memory 0-6, put 5, advance 6"
    );
    assert_eq!(
        Client::oldest(&node).stream(from(0, 0)),
        "memory 0-5, put 5"
    );
    let through_the_commit = StreamRequest {
        end: Seqno(4),
        ..from(0, 0)
    };
    assert_eq!(
        Client::oldest(&node).stream(through_the_commit),
        "memory 0-4, put 4, end OK"
    );

    node.evict();
    assert_eq!(
        Client::replicating(&node, "b").stream(from(0, 0)),
        "disk 0-6, put 5, prepare 6"
    );
    assert_eq!(
        Client::new(&node).stream(from(0, 0)),
        "disk 0-6, put 5, advance 6"
    );
    assert_eq!(Client::oldest(&node).stream(from(0, 0)), "disk 0-5, put 5");
}

#[test]
fn a_peer_that_cannot_take_a_bare_seqno_gets_a_marker_that_ends_at_a_change() {
    let node = Node::new(tiny(1));
    node.fill(0, 2, 250);
    for index in 0..30 {
        node.write(
            0,
            &[in_collection(8, Edit::put(&[index], &[0; 250]))],
            Synced,
        );
    }
    let node = node.crashed();
    let mut client = Client::oldest(&node);
    assert_eq!(client.stream(from(0, 0)), "disk 0-2, put 1, put 2");
    assert_eq!(
        Client::oldest(&node).stream(from(node.info().failover_log[0].uuid, 2)),
        ""
    );
    node.put("k", "v");
    assert_eq!(client.recv(), "memory 33-33, put 33");
}

#[test]
fn a_dropped_view_extends_its_snapshot_with_a_second_marker() {
    let node = Node::new(tiny(1));
    node.fill(0, 8, 250);
    let (node, replica) = (node.crashed(), Node::replica());
    let mut relay = Relay::open(
        &node,
        &replica,
        seqfeed::dcp::ConsumerConfig::new("b").window_bytes(400),
        Features::default(),
    );
    relay.add_stream(Default::default());
    relay.run_until_down("disk 0-8");
    node.pass(Duration::from_secs(61));
    node.put("fill8", "moved up");
    relay.release();
    let log = relay.down.take_log();
    assert!(
        log.contains("disk 0-9") && log.ends_with("put 7, put 9"),
        "{log}"
    );
    assert_eq!((replica.high(), replica.state()), (9, node.state()));
}

#[test]
fn a_purge_between_two_views_with_one_end_reaches_the_replicas_readers() {
    let node = Node::new(tiny(1));
    node.put("gone", "v");
    let reader = node.now();
    node.fill(0, 9, 250);
    node.delete("gone");
    node.put("last", "v");
    let (node, replica) = (node.crashed(), Node::replica());
    let config = seqfeed::dcp::ConsumerConfig::new("b").window_bytes(400);
    let mut relay = Relay::open(&node, &replica, config, Features::default());
    relay.add_stream(Default::default());
    relay.run_until_down("disk 0-11");
    node.pass(Duration::from_secs(61));
    node.engine.purge(0, Seqno(10)).unwrap();
    relay.release();
    assert_eq!((replica.high(), replica.state()), (11, node.state()));
    let mut feed = replica.subscribe(seqfeed::Request::from(reader).partitions([0]));
    assert_eq!(replica.transcript(&mut feed), "rollback 0");
}

/// Asks for all of `node` as a peer without collections, and stalls after the first marker until
/// the view has been dropped and `meanwhile` has run. Returns what comes from then on.
fn read_across_views(node: &Node, meanwhile: impl Fn()) -> (Client<'_>, String) {
    let window = [("connection_buffer_size", "1")];
    let mut client = Client::with(node, Features::NONE, OpenFlags::empty(), &window);
    let first = client.stream(from(0, 0));
    node.pass(Duration::from_secs(61));
    meanwhile();
    client.put(control("connection_buffer_size", "0"));
    let rest = client.recv().replace("CONTROL SUCCESS", &first);
    (client, rest)
}

#[test]
fn a_snapshot_that_is_complete_before_its_view_is_not_extended() {
    let node = Node::new(tiny(1));
    node.fill(0, 2, 250);
    for index in 0..30 {
        let key = [index];
        node.write(0, &[in_collection(8, Edit::put(&key, &[0; 250]))], Synced);
    }
    let node = node.crashed();
    let (_, received) = read_across_views(&node, || _ = node.put("k", "v"));
    assert_eq!(received, "disk 0-2, put 1, put 2, disk 3-33, put 33");
}

#[test]
fn a_snapshot_whose_last_change_is_purged_is_extended_by_the_next() {
    let node = Node::new(tiny(1));
    node.fill(0, 8, 250);
    node.delete("gone");
    let node = node.crashed();
    let (mut client, received) = read_across_views(&node, || _ = node.engine.purge(0, Seqno(9)));
    assert!(
        received.starts_with("disk 0-9") && received.ends_with("put 8"),
        "{received}"
    );
    node.put("k", "v");
    assert_eq!(client.recv(), "memory 0-10, put 10");
}

/// Returns a node with `a` at 1 and `b` at 2, which has purged the deletion of `a` at 3.
fn with_its_last_deletion_purged(before_deleting: impl FnOnce(&Node)) -> Node {
    let node = Node::new(tiny(1));
    node.put("a", "v");
    node.put("b", "v");
    before_deleting(&node);
    node.delete("a");
    node.engine.purge(0, Seqno(3)).unwrap();
    node.crashed()
}

#[test]
fn a_first_copy_without_collections_does_not_pass_for_the_state_before_a_purged_deletion() {
    let successor = Node::replica();
    let node = with_its_last_deletion_purged(|node| drop(Relay::following(node, &successor)));
    assert_eq!(Client::oldest(&node).stream(from(0, 0)), "disk 0-3, put 2");

    let uuid = successor.info().failover_log[0].uuid;
    successor.engine.set_role(0, seqfeed::Role::Active).unwrap();
    let inside = seqfeed::dcp::wire::StreamRequest {
        snapshot_start: Seqno(0),
        snapshot_end: Seqno(3),
        ..from(uuid, 2)
    };
    assert_eq!(Client::oldest(&successor).stream(inside), "rollback 0");
}

#[test]
fn a_replica_without_collections_knows_of_a_purge_after_its_last_change() {
    let mut before = None;
    let node = with_its_last_deletion_purged(|node| {
        before = Some(node.subscribe(seqfeed::Request::from_now()).positions())
    });
    let replica = Node::replica();
    let mut relay = Relay::open(
        &node,
        &replica,
        seqfeed::dcp::ConsumerConfig::new("b"),
        Features::NONE,
    );
    relay.add_stream(seqfeed::dcp::wire::StreamFlags::empty());
    relay.settle();
    assert_eq!((replica.high(), replica.info().consistent), (3, true));
    let event = replica.subscribe(before.unwrap()).try_recv();
    assert!(
        matches!(event, Ok(Some(seqfeed::Event::Rollback(_)))),
        "{event:?}"
    );
}

fn first_marker(frames: &[Bytes]) -> Marker {
    let bytes = frames
        .iter()
        .find(|frame| opcode_of(frame) == Opcode::SNAPSHOT_MARKER)
        .unwrap();
    with_frame(bytes, |frame| {
        match DcpRequest::parse(frame, true).unwrap().body {
            Body::Marker(marker) => marker,
            _ => unreachable!(),
        }
    })
}

#[test]
fn a_marker_has_the_version_and_the_fields_that_were_agreed() {
    let node = Node::leading(["a"]);
    node.delete("gone");
    let _committed = node.prepare("a", "v", Majority);
    node.work();
    node.engine
        .set_topology(0, seqfeed::Topology::new(["a", "x"]).unwrap())
        .unwrap();
    let _open = node.prepare("b", "v", Majority);
    node.work();
    node.engine.purge(0, Seqno::MAX).unwrap();
    node.evict();
    for (replicating, latest, expected) in [
        (false, false, (MarkerVersion::V1, [0, 0, 0])),
        (true, false, (MarkerVersion::V2_0, [2, 0, 0])),
        (false, true, (MarkerVersion::V2_2, [0, 0, 1])),
        (true, true, (MarkerVersion::V2_2, [2, 4, 1])),
    ] {
        let mut client = if replicating {
            Client::replicating(&node, "b")
        } else {
            Client::new(&node)
        };
        client.send_all(latest.then(|| control("max_marker_version", "2.2")));
        client.put(Body::StreamRequest(from(0, 0)));
        let marker = first_marker(&client.frames());
        assert_eq!(
            (
                marker.version,
                [
                    marker.high_completed.0,
                    marker.high_prepared.0,
                    marker.purge.0
                ]
            ),
            expected
        );
    }
}

/// The datatype and value of each document that a client with these options is sent.
fn documents(
    node: &Node,
    features: Features,
    flags: OpenFlags,
    controls: &[(&str, &str)],
) -> Vec<(Datatype, Vec<u8>)> {
    let mut client = Client::with(
        node,
        features,
        flags,
        &[controls, &[("enable_noop", "true")]].concat(),
    );
    client.put(Body::StreamRequest(from(0, 0)));
    let frames = client
        .frames()
        .into_iter()
        .filter(|frame| opcode_of(frame) == Opcode::MUTATION);
    frames
        .map(|bytes| with_frame(&bytes, |frame| (frame.datatype, frame.value.to_vec())))
        .collect()
}

fn put_as(node: &Node, key: &str, datatype: Datatype, value: &[u8]) {
    let mut metadata = Metadata::default();
    metadata.datatype = datatype.bits();
    node.write(
        0,
        &[Edit::put(key.as_bytes(), value).with_metadata(metadata)],
        Synced,
    );
}

#[test]
fn mb_16497_a_stream_compresses_only_its_own_copy() {
    let (node, value) = (Node::active(), [b'7'; 1024]);
    put_as(&node, "k", Datatype::JSON, &value);
    let compressed = documents(
        &node,
        Features::default(),
        OpenFlags::empty(),
        &[("force_value_compression", "true")],
    );
    assert!(compressed[0].0 == Datatype::JSON | Datatype::SNAPPY && compressed[0].1.len() < 100);
    assert_eq!(
        decompress(&compressed[0].1, 1024, &mut Vec::new()).unwrap(),
        value
    );
    assert_eq!(
        documents(&node, Features::default(), OpenFlags::empty(), &[]),
        [(Datatype::JSON, value.to_vec())]
    );
    assert_eq!(node.store.data.get(0, b"k").unwrap(), value);
}

#[test]
fn a_value_is_given_in_the_form_that_the_peer_can_take() {
    let (node, xattrs) = (Node::active(), b"\0\0\0\x08\0\0\0\x04k\0v\0");
    let whole = [&xattrs[..], b"{}"].concat();
    let compressed = Compressor::new()
        .compress(&whole, &mut Vec::new())
        .unwrap()
        .to_vec();
    put_as(&node, "k", Datatype::all(), &compressed);
    let (mut no_snappy, with_xattrs) = (Features::default(), OpenFlags::INCLUDE_XATTRS);
    no_snappy.snappy = false;
    let cases = [
        (
            Features::default(),
            with_xattrs,
            Datatype::all(),
            &compressed[..],
        ),
        (
            no_snappy,
            with_xattrs,
            Datatype::JSON | Datatype::XATTR,
            &whole,
        ),
        (Features::NONE, OpenFlags::empty(), Datatype::JSON, b"{}"),
        (
            Features::default(),
            OpenFlags::NO_VALUE,
            Datatype::empty(),
            b"",
        ),
        (
            Features::default(),
            OpenFlags::NO_VALUE | with_xattrs,
            Datatype::XATTR,
            xattrs,
        ),
        (
            Features::default(),
            OpenFlags::NO_VALUE_KEEP_DATATYPE,
            Datatype::JSON,
            b"",
        ),
    ];
    for (features, flags, datatype, value) in cases {
        assert_eq!(
            documents(&node, features, flags, &[]),
            [(datatype, value.to_vec())],
            "{flags:?}"
        );
    }

    put_as(
        &node,
        "k",
        Datatype::from_bits_retain(0xff),
        b"\xff not what it says",
    );
    let sent = documents(&node, Features::default(), with_xattrs, &[]);
    assert_eq!(
        sent,
        [(Datatype::empty(), b"\xff not what it says".to_vec())]
    );
}

#[test]
fn tombstones_take_the_form_that_was_asked_for() {
    let node = Node::active();
    node.write(0, &[Edit::delete(b"a"), Edit::expire(b"b")], Synced);
    let expiry = [("enable_expiry_opcode", "true")];
    for (flags, controls, second, version) in [
        (OpenFlags::empty(), &[][..], "delete 2", DeletionVersion::V1),
        (
            OpenFlags::INCLUDE_DELETE_TIMES,
            &expiry[..],
            "expire 2",
            DeletionVersion::V2,
        ),
    ] {
        let mut client = Client::with(&node, Features::NONE, flags, controls);
        client.put(Body::StreamRequest(from(0, 0)));
        let frames = client.frames();
        assert_eq!(describe(&frames[3]), second);
        with_frame(&frames[2], |frame| {
            assert!(
                matches!(DcpRequest::parse(frame, false).unwrap().body, Body::Deletion { version: sent, .. } if sent == version)
            );
        });
    }
}

#[test]
fn java_dcp_client_41_a_cut_after_a_marker_leaves_a_position_that_resumes() {
    let (source, replica) = (Node::active(), Node::replica());
    source.fill(0, 7, 1);
    let mut relay = Relay::following(&source, &replica);
    source.put("k", "v");
    relay.run_until_down("put 8");
    drop(relay);
    let mut relay = Relay::between(&source, &replica);
    relay.add_stream(Default::default());
    relay.settle();
    assert!(relay.up.take_log().contains("request 7 in 7-7"));
    assert_eq!(replica.get("k").as_deref(), Some("v"));

    let wrong = StreamRequest {
        snapshot_start: Seqno(8),
        snapshot_end: Seqno(8),
        ..from(source.info().failover_log[0].uuid, 7)
    };
    assert_eq!(Client::new(&source).stream(wrong), "STREAM_REQUEST ERANGE");
}
