//! Reading and writing documents, with the tools and on the wire.

use seqfeed::dcp::wire::{Compressor, Datatype, Frame, Opcode, Status};

use crate::support::*;

const TOKENS_ERRORS_SNAPPY_JSON: [u16; 4] = [0x04, 0x07, 0x0a, 0x0b];
const MAJORITY: &[u8] = &[0x11, 1];

fn write<'a>(opcode: Opcode, key: &'a str, value: &'a str) -> Frame<'a> {
    Frame {
        extras: &[0, 0, 0, 42, 0, 0, 0, 0],
        ..request(opcode, key.as_bytes(), value.as_bytes())
    }
}

fn set<'a>(key: &'a str, value: &'a str) -> Frame<'a> {
    write(Opcode::SET, key, value)
}

fn bare(opcode: Opcode, key: &str) -> Frame<'_> {
    request(opcode, key.as_bytes(), b"")
}

fn connect(node: &Node) -> Raw {
    Raw::connect(&node.address).hello(&TOKENS_ERRORS_SNAPPY_JSON)
}

#[test]
fn the_tools_put_get_and_delete_any_bytes_in_any_collection() {
    let node = Node::with(&["--partitions", "4", "--collection", "orders"]);
    let (at, value) = (&*node.address, b"\0\xff\x1b[2J\r\n");
    let receipt = json_lines(&printed(with_input(&["put", at, "-1", "-"], value))).remove(0);
    assert_eq!(with_input(&["get", at, "-1"], b"").stdout, value);
    let cas = receipt["cas"].as_str().unwrap();
    assert_eq!(ok(&["get", at, "-1", "--cas"]).trim(), cas);
    ok(&["put", at, "-1", "other", "--collection", "orders"]);
    fails(&["delete", at, "-1", "--cas", "1"], "has changed");
    ok(&["delete", at, "-1", "--cas", cas]);
    fails(&["get", at, "-1"], "no such document");
    fails(
        &["delete", at, "\x1b"],
        "seqfeed: \\u{1b}: there is no such document",
    );
    assert_eq!(ok(&["get", at, "-1", "--collection", "orders"]), "other");
    fails(
        &["get", at, "-1", "--collection", "other"],
        "no such collection",
    );
    fails(&["put", at, "", "v"], "the key is empty");
    fails(
        &["put", at, "k", "v", "--durability", "majority"],
        "no topology",
    );
}

#[test]
fn requests_that_share_a_commit_take_effect_in_order() {
    let node = Node::single();
    let mut client = connect(&node);
    let first = client.ask(set("k", "1"));
    assert_eq!(first.extras[8..], 1_u64.to_be_bytes());
    let with_cas = |frame| Frame {
        cas: first.cas,
        ..frame
    };
    let script = [
        (write(Opcode::ADD, "k", "no"), Status::KEY_EEXISTS),
        (with_cas(set("k", "2")), Status::SUCCESS),
        (with_cas(set("k", "no")), Status::KEY_EEXISTS),
        (with_cas(bare(Opcode::DELETE, "k")), Status::KEY_EEXISTS),
        (bare(Opcode::DELETE, "k"), Status::SUCCESS),
        (write(Opcode::REPLACE, "k", "no"), Status::KEY_ENOENT),
        (with_cas(set("k", "no")), Status::KEY_ENOENT),
        (bare(Opcode::GET, "k"), Status::KEY_ENOENT),
        (write(Opcode::ADD, "k", "3"), Status::SUCCESS),
        (bare(Opcode::PING, ""), Status::SUCCESS),
        (write(Opcode::REPLACE, "k", "4"), Status::SUCCESS),
    ];
    client.send(script.map(|(frame, _)| frame));
    let replies = script.map(|_| client.receive().unwrap());
    assert_eq!(
        replies.each_ref().map(ReceivedFrame::status),
        script.map(|(_, status)| status)
    );
    let read = client.ask(bare(Opcode::GET, "k"));
    assert_eq!(
        (&*read.value, &*read.extras, read.cas),
        (&b"4"[..], &[0, 0, 0, 42][..], replies[10].cas)
    );
}

#[test]
fn what_is_not_implemented_is_refused_and_writes_nothing() {
    let node = Node::with(&["--partitions", "1"]);
    let (mut client, too_long) = (connect(&node), "v".repeat((20 << 20) + 1));
    let plain = set("k", "v");
    for (frame, status) in [
        (
            Frame {
                extras: &[0, 0, 0, 0, 0, 0, 0, 60],
                ..plain
            },
            Status::NOT_SUPPORTED,
        ),
        (
            Frame {
                datatype: Datatype::XATTR,
                ..plain
            },
            Status::NOT_SUPPORTED,
        ),
        (
            Frame {
                datatype: Datatype::SNAPPY,
                value: b"\x05x",
                ..plain
            },
            Status::EINVAL,
        ),
        (
            Frame {
                extras: &[],
                ..plain
            },
            Status::EINVAL,
        ),
        (
            Frame {
                framing: &[0x40],
                ..plain
            },
            Status::UNKNOWN_FRAME_INFO,
        ),
        (
            Frame {
                framing: &[0xf0, 0xe1],
                ..plain
            },
            Status::EINVAL,
        ),
        (
            Frame {
                framing: &[0x11, 3, 0xf1, 0xe1, 0],
                ..plain
            },
            Status::EINVAL,
        ),
        (
            Frame {
                framing: &[0x11, 4],
                ..plain
            },
            Status::DURABILITY_INVALID_LEVEL,
        ),
        (
            Frame {
                framing: MAJORITY,
                ..plain
            },
            Status::DURABILITY_IMPOSSIBLE,
        ),
        (
            Frame {
                kind: Frame::request(Opcode::SET, 1, 0).kind,
                ..plain
            },
            Status::NOT_MY_VBUCKET,
        ),
        (set("k", &too_long), Status::E2BIG),
        (write(Opcode(0x0e), "k", "append"), Status::UNKNOWN_COMMAND),
    ] {
        assert_eq!(client.status_of(frame), status, "{frame:?}");
    }
    let mut with_collections = Raw::connect(&node.address).hello(&[0x12]);
    assert_eq!(
        with_collections.status_of(set("\x09k", "v")),
        Status::UNKNOWN_COLLECTION
    );
    assert!(node.all_are("high_seqno", 0));

    let mut scratch = Vec::new();
    let value = Compressor::new()
        .compress(&[b'7'; 1000], &mut scratch)
        .unwrap();
    assert_eq!(
        client.status_of(Frame {
            datatype: Datatype::SNAPPY,
            value,
            ..plain
        }),
        Status::SUCCESS
    );
    assert_eq!(ok(&["get", &node.address, "k"]), "7".repeat(1000));
}

#[test]
fn of_many_connections_that_race_with_one_cas_exactly_one_wins() {
    let node = Node::single();
    ok(&["topology", &node.address, "a"]);
    node.put("counter", "0");
    std::thread::scope(|scope| {
        for framing in [&[][..], &[], MAJORITY, MAJORITY] {
            let mut client = connect(&node);
            scope.spawn(move || {
                for _ in 0..25 {
                    until(|| {
                        let read = client.ask(bare(Opcode::GET, "counter"));
                        let next = (read.json().as_u64().unwrap() + 1).to_string();
                        client.status_of(Frame {
                            cas: read.cas,
                            framing,
                            ..set("counter", &next)
                        }) == Status::SUCCESS
                    });
                }
            });
        }
    });
    assert_eq!(ok(&["get", &node.address, "counter"]), "100");
}

#[test]
fn a_durable_write_waits_for_its_replica_and_holds_up_only_what_follows_on_its_key() {
    let (a, b) = Node::pair("1");
    a.put_plainly("k", "old");
    b.until_caught_up_with(&a);
    b.pause();
    let (mut writer, mut other) = (connect(&a), connect(&a));
    assert_eq!(
        writer.status_of(Frame {
            framing: &[0x13, 1, 0, 1],
            ..set("k", "timed out")
        }),
        Status::SYNC_WRITE_AMBIGUOUS
    );
    writer.send([
        Frame {
            framing: MAJORITY,
            ..set("k", "new")
        },
        set("other", "v"),
        bare(Opcode::GET, "k"),
    ]);
    until(|| other.status_of(bare(Opcode::GET, "other")) == Status::SUCCESS);
    assert_eq!(other.ask(bare(Opcode::GET, "k")).value, b"old");
    assert_eq!(
        other.status_of(set("k", "no")),
        Status::SYNC_WRITE_IN_PROGRESS
    );
    assert_eq!(
        Raw::connect(&a.address).status_of(set("k", "no")),
        Status::ETMPFAIL
    );
    assert!(
        a.http_get("/metrics")
            .1
            .contains("\nseqfeed_open_prepares 1\n")
    );

    b.process().signal("CONT");
    let [durable, _, read] = [0; 3].map(|_| writer.receive().unwrap());
    assert_eq!(
        (durable.status(), &durable.extras[8..]),
        (Status::SUCCESS, &6_u64.to_be_bytes()[..])
    );
    assert_eq!((&*read.value, read.cas), (&b"new"[..], durable.cas));
    assert!(a.all_are("durable_seqno", 6));
    fails(
        &["get", &b.address, "k"],
        &format!("is a replica of {}", a.address),
    );
}
