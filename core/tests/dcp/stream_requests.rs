//! Open, controls, and the checks of a stream request.

use seqfeed::dcp::wire::{
    Body, DcpRequest, DcpResponse, Opcode, OpenFlags, OpenRequest, ResponseBody, StreamFlags,
    StreamRequest, VbucketState,
};
use seqfeed::dcp::{Disconnect, Features};
use seqfeed::{Durability, Edit, Role, Seqno};

use crate::harness::*;

fn uuid(node: &Node) -> u64 {
    node.info().failover_log[0].uuid
}

#[test]
fn nothing_is_served_before_one_good_open() {
    let node = Node::active();
    let mut client = Client::unopened(&node, Features::NONE);
    let open = |flags| {
        Body::Open(OpenRequest {
            flags,
            name: b"name",
            json: b"",
        })
    };
    assert_eq!(client.stream(from(0, 0)), "STREAM_REQUEST EINVAL");
    assert_eq!(
        client.send(control("enable_noop", "true")),
        "CONTROL EINVAL"
    );
    for (flags, expected) in [
        (OpenFlags::empty(), "EINVAL"),
        (OpenFlags::PRODUCER | OpenFlags::INCLUDE_XATTRS, "EINVAL"),
        (
            OpenFlags::PRODUCER | OpenFlags::SKIP_BACKFILL_DELETIONS,
            "NOT_SUPPORTED",
        ),
        (OpenFlags::PRODUCER, "SUCCESS"),
        (OpenFlags::PRODUCER, "EINVAL"),
    ] {
        assert_eq!(client.send(open(flags)), format!("OPEN {expected}"));
    }
    client.send(Body::AddStream(StreamFlags::empty()));
    assert_eq!(
        client.driven.disconnect,
        Some(Disconnect::Unexpected(Opcode::ADD_STREAM))
    );
    assert_eq!(client.send(Body::FailoverLog), "", "a disconnect is final");
}

#[test]
fn a_control_that_is_not_implemented_is_refused() {
    let node = Node::active();
    let cases = [
        (
            "NOT_SUPPORTED",
            "stream_buffer_size=1 supports_cursor_dropping=false max_marker_version=2.2",
        ),
        (
            "NOT_SUPPORTED",
            "flatbuffers_system_events=true change_streams=true cache_transfer=true",
        ),
        (
            "EINVAL",
            "enable_stream_id=false change_streams=1 enable_out_of_order_snapshots=yes backfill_order=random",
        ),
        (
            "SUCCESS",
            "backfill_order=sequential enable_stream_id=true enable_out_of_order_snapshots=true",
        ),
        (
            "SUCCESS",
            "enable_out_of_order_snapshots=true_with_seqno_advanced",
        ),
        (
            "EINVAL",
            "enable_ext_metadata=true set_priority=urgent connection_buffer_size=-1 consumer_name=",
        ),
        (
            "EINVAL",
            "set_noop_interval=0.05 set_noop_interval=NaN set_noop_interval=1e99 max_marker_version=3",
        ),
        (
            "EINVAL",
            "force_value_compression=true include_deleted_user_xattrs=true enable_sync_writes=false",
        ),
        (
            "SUCCESS",
            "set_priority=low backfill_order=round-robin supports_cursor_dropping_vulcan=true",
        ),
        (
            "SUCCESS",
            "supports_hifi_MFU=true send_stream_end_on_client_close_stream=true",
        ),
    ];
    for (expected, controls) in cases {
        for (name, setting) in controls
            .split(' ')
            .filter_map(|control| control.split_once('='))
        {
            assert_eq!(
                Client::oldest(&node).send(control(name, setting)),
                format!("CONTROL {expected}"),
                "{name}={setting}"
            );
        }
    }
    let mut client = Client::oldest(&node);
    client.stream(from(0, 0));
    assert_eq!(
        client.send(control("enable_sync_writes", "true")),
        "CONTROL EINVAL"
    );
}

#[test]
fn priority_sets_how_much_is_sent_in_one_turn() {
    let node = Node::new(seqfeed::Config::new());
    node.fill(0, 2000, 1000);
    for (priority, kib) in [("low", 64), ("medium", 256), ("high", 1024)] {
        let mut client = Client::with(
            &node,
            Features::NONE,
            OpenFlags::empty(),
            &[("set_priority", priority)],
        );
        client.put(Body::StreamRequest(from(0, 0)));
        let (mut out, now) = (Vec::new(), client.driven.now);
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(
            client
                .driven
                .end()
                .poll_transmit(&mut context, now, &mut out)
                .is_ready()
        );
        assert!(
            (kib..kib + 2).contains(&(out.len() >> 10)),
            "{priority}: {}",
            out.len()
        );
    }
}

#[test]
fn each_check_of_a_stream_request() {
    let node = Node::active();
    node.engine.create_collection(8, "orders").unwrap();
    node.fill(0, 10, 1);
    let at = |start| from(uuid(&node), start);
    let json = |json: &'static str| StreamRequest {
        json: json.as_bytes(),
        ..at(10)
    };
    let cases = [
        (
            StreamRequest {
                flags: StreamFlags::CACHE_TRANSFER,
                ..at(10)
            },
            "STREAM_REQUEST NOT_SUPPORTED",
        ),
        (
            StreamRequest {
                end: Seqno(4),
                ..at(5)
            },
            "STREAM_REQUEST ERANGE",
        ),
        (json("{"), "STREAM_REQUEST EINVAL"),
        (json(r#"{"unknown":1}"#), "STREAM_REQUEST EINVAL"),
        (json(r#"{"collections":[8]}"#), "STREAM_REQUEST EINVAL"),
        (
            json(r#"{"collections":["9"]}"#),
            "STREAM_REQUEST UNKNOWN_COLLECTION",
        ),
        (json(r#"{"sid":1}"#), "STREAM_REQUEST STREAM_ID_INVALID"),
        (json(r#"{"scope":"0"}"#), ""),
        (json(r#"{"scope":"8"}"#), "STREAM_REQUEST UNKNOWN_SCOPE"),
        (json(r#"{"scope":0}"#), "STREAM_REQUEST EINVAL"),
        (
            json(r#"{"scope":"0","collections":["8"]}"#),
            "STREAM_REQUEST EINVAL",
        ),
        (json(r#"{"cts":{}}"#), "STREAM_REQUEST NOT_SUPPORTED"),
        (
            json(r#"{"uid":"a","collections":["0","8"],"unknown":1}"#),
            "",
        ),
        (
            StreamRequest {
                flags: StreamFlags::TAKEOVER,
                ..at(10)
            },
            "STREAM_REQUEST NOT_SUPPORTED",
        ),
        (at(11), "rollback 10"),
        (from(0xbad, 5), "rollback 0"),
        (
            StreamRequest {
                flags: StreamFlags::STRICT_UUID,
                ..from(0xbad, 0)
            },
            "rollback 0",
        ),
        (
            StreamRequest {
                flags: StreamFlags::FROM_LATEST,
                ..from(0, 0)
            },
            "",
        ),
        (
            StreamRequest {
                end: Seqno(0),
                ..from(0xbad, 0)
            },
            "end OK",
        ),
        (
            StreamRequest {
                end: Seqno(9),
                ..at(8)
            },
            "memory 8-9, put 9, end OK",
        ),
        (
            StreamRequest {
                flags: StreamFlags::TO_LATEST,
                ..at(9)
            },
            "memory 9-10, put 10, end OK",
        ),
    ];
    for (request, expected) in cases {
        assert_eq!(Client::new(&node).stream(request), expected, "{request:?}");
    }
    assert_eq!(node.engine.stats().rollbacks, 3);
    let filtered = json(r#"{"collections":["8"]}"#);
    assert_eq!(
        Client::replicating(&node, "b").stream(filtered),
        "STREAM_REQUEST NOT_SUPPORTED"
    );
    let mut no_noops = Client::with(&node, Features::default(), OpenFlags::empty(), &[]);
    assert_eq!(no_noops.stream(at(10)), "STREAM_REQUEST NOT_SUPPORTED");

    let mut client = Client::new(&node);
    assert_eq!(
        [client.stream(at(10)), client.stream(at(10))],
        ["", "STREAM_REQUEST KEY_EEXISTS"]
    );
    client
        .driven
        .feed(&request_in(2, 1, Body::StreamRequest(at(0))));
    assert_eq!(client.recv(), "STREAM_REQUEST NOT_MY_VBUCKET");
    let mut with_an_id = Vec::new();
    DcpRequest {
        vbucket: 0,
        opaque: 1,
        stream_id: Some(1),
        body: Body::CloseStream,
    }
    .encode(true, &mut with_an_id)
    .unwrap();
    client.driven.feed(&with_an_id);
    assert_eq!(client.recv(), "CLOSE_STREAM STREAM_ID_INVALID");
}

#[test]
fn only_an_active_or_a_replica_serves_a_stream() {
    let refused = "STREAM_REQUEST NOT_MY_VBUCKET";
    let rows = [
        (Role::Active, ["", "", "become Pending"]),
        (Role::Replica, ["", refused, refused]),
        (Role::Pending, [refused; 3]),
        (Role::Dead, [refused; 3]),
    ];
    for (role, expected) in rows {
        let node = Node::new(config().role(role));
        let ask = |flags| {
            Client::replicating(&node, "b").stream(StreamRequest {
                flags,
                ..from(0, 0)
            })
        };
        assert_eq!(
            [
                StreamFlags::empty(),
                StreamFlags::ACTIVE_ONLY,
                StreamFlags::TAKEOVER
            ]
            .map(ask),
            expected,
            "{role}"
        );
    }
}

#[test]
fn a_stream_sees_all_that_is_published_unless_it_is_disk_only() {
    let node = Node::active();
    node.put("a", "v");
    node.write(0, &[Edit::put(b"b", b"v")], Durability::Buffered);
    assert_eq!(
        Client::new(&node).stream(from(0, 0)),
        "memory 0-2, put 1, put 2"
    );
    let disk_only = StreamRequest {
        flags: StreamFlags::DISK_ONLY,
        ..from(0, 0)
    };
    assert_eq!(
        Client::new(&node).stream(disk_only),
        "memory 0-1, put 1, end OK"
    );
}

#[test]
fn a_purge_means_a_rollback_unless_the_peer_waives_it() {
    let node = Node::active();
    node.put("a", "v");
    node.delete("a");
    node.put("b", "v");
    let node = node.crashed();
    let mut accepted = Client::new(&node);
    accepted.put(Body::StreamRequest(from(uuid(&node), 1)));
    node.engine.purge(0, Seqno::MAX).unwrap();
    assert_eq!(accepted.recv(), "STREAM_REQUEST SUCCESS, end STATE_CHANGED");

    let behind = from(uuid(&node), 1);
    for (request, expected) in [
        (behind, "rollback 0"),
        (
            StreamRequest {
                json: br#"{"purge_seqno":"1"}"#,
                ..behind
            },
            "rollback 0",
        ),
        (
            StreamRequest {
                json: br#"{"purge_seqno":"2"}"#,
                ..behind
            },
            "disk 1-3, put 3",
        ),
        (
            StreamRequest {
                flags: StreamFlags::IGNORE_PURGED_TOMBSTONES,
                ..behind
            },
            "disk 1-3, put 3",
        ),
    ] {
        assert_eq!(Client::new(&node).stream(request), expected);
    }
}

#[test]
fn a_close_is_followed_by_an_end_only_if_that_was_asked_for() {
    let node = Node::active();
    let asked = [
        ("send_stream_end_on_client_close_stream", "true"),
        ("v7_dcp_status_codes", "true"),
    ];
    for (controls, first, second) in [
        (&[][..], "", "KEY_ENOENT"),
        (&asked[..], ", end CLOSED", "STREAM_NOT_FOUND"),
    ] {
        let mut client = Client::with(&node, Features::NONE, OpenFlags::empty(), controls);
        client.stream(StreamRequest {
            flags: StreamFlags::FROM_LATEST,
            ..from(0, 0)
        });
        node.put("k", "v");
        assert_eq!(
            client.send(Body::CloseStream),
            format!("CLOSE_STREAM SUCCESS{first}")
        );
        assert_eq!(
            client.send(Body::CloseStream),
            format!("CLOSE_STREAM {second}")
        );
    }
}

#[test]
fn the_failover_log_and_all_seqnos_are_served() {
    let node = Node::new(config().partitions(4));
    node.fill(0, 2, 1);
    node.fill(1, 5, 1);
    let node = node.crashed();
    node.engine.set_role(1, Role::Replica).unwrap();
    node.engine.set_role(2, Role::Dead).unwrap();
    node.engine.delete_partition(3).unwrap();
    let mut client = Client::new(&node);
    let mut ask = |body| {
        client.put(body);
        with_frame(&client.frames()[0], |frame| {
            match DcpResponse::parse(frame).unwrap().body {
                ResponseBody::FailoverLog(log) => {
                    Vec::from_iter(log.iter().map(|branch| (branch.uuid, branch.start.0)))
                }
                ResponseBody::AllSeqnos(all) => Vec::from_iter(
                    all.iter()
                        .map(|entry| (entry.vbucket.into(), entry.seqno.0)),
                ),
                other => panic!("{other:?}"),
            }
        })
    };
    let log = node.info().failover_log;
    assert_eq!(ask(Body::FailoverLog), [(log[0].uuid, 2), (log[1].uuid, 0)]);
    assert_eq!(
        ask(Body::GetAllSeqnos {
            state: None,
            collection: None
        }),
        [(0, 2), (1, 5)]
    );
    assert_eq!(
        ask(Body::GetAllSeqnos {
            state: Some(VbucketState::Dead),
            collection: None
        }),
        [(2, 0)]
    );
    let of_collection = |id| Body::GetAllSeqnos {
        state: None,
        collection: Some(id),
    };
    assert_eq!(ask(of_collection(0)), [(0, 2), (1, 5)]);
    assert_eq!(ask(of_collection(8)), []);
    node.engine.create_collection(8, "orders").unwrap();
    assert_eq!(
        ask(of_collection(8)),
        [(0, 3)],
        "the replica does not have it yet"
    );
    client.driven.feed(&request_in(3, 1, Body::FailoverLog));
    assert_eq!(client.recv(), "FAILOVER_LOG NOT_MY_VBUCKET");
}

#[test]
fn a_stream_ends_when_its_partition_changes_under_it() {
    type Change = fn(&Node);
    let changes: [(Change, &str); 4] = [
        (
            |node| node.engine.set_role(0, Role::Dead).unwrap(),
            "end STATE_CHANGED",
        ),
        (
            |node| node.engine.delete_partition(0).unwrap(),
            "end STATE_CHANGED",
        ),
        // The peer would otherwise never learn of the new branch.
        (
            |node| _ = node.partition(0).begin().unwrap().put(b"dropped", b"v"),
            "end STATE_CHANGED",
        ),
        (
            |node| {
                node.store.inject(Call::Scan, Fault::Error);
                node.put("a hole", vec![0; 200_000]);
            },
            "end BACKFILL_FAILED",
        ),
    ];
    for (change, expected) in changes {
        let node = Node::active();
        let mut client = Client::new(&node);
        client.stream(from(0, 0));
        change(&node);
        assert_eq!(client.recv(), expected);
    }
}
