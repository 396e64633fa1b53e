//! The frames that each end sends in each conversation, byte for byte.

use std::time::Duration;

use seqfeed::dcp::wire::{Datatype, Frame, Opcode, Status};
use seqfeed::net::{Condition, Content, Document, Key, Refusal, Write, Written};
use seqfeed::{DurabilityLevel, Metadata, Requirement, Seqno};

use crate::support::*;

pub const SUBSCRIBE: Opcode = Opcode(0xea);
pub const EVENT: Opcode = Opcode(0xeb);
pub const RESUME: Opcode = Opcode(0xec);
pub const STATUS: Opcode = Opcode(0xed);
pub const ADMIN: Opcode = Opcode(0xee);
pub const REPORTS: Opcode = Opcode(0xef);
pub const FEATURES: [u16; 10] = [3, 4, 6, 7, 8, 0x0a, 0x0b, 0x10, 0x11, 0x12];
/// The branch of a server that the test plays.
pub const UUID: u64 = 0x0102_0304_0506_0708;

/// One frame, with an opaque of zero.
#[derive(Clone)]
pub enum Line {
    Client(Vec<u8>),
    Server(Vec<u8>),
}

pub fn encoded(frame: Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame { opaque: 0, ..frame }.encode(&mut bytes).unwrap();
    bytes
}

pub fn versioned<'a>(opcode: Opcode, version: &'a [u8], value: &'a [u8]) -> Frame<'a> {
    Frame {
        extras: version,
        ..request(opcode, b"", value)
    }
}

pub fn ask(opcode: Opcode, value: &[u8]) -> Line {
    Line::Client(encoded(versioned(opcode, &[2], value)))
}

pub fn success(opcode: Opcode) -> Frame<'static> {
    Frame::response(opcode, Status::SUCCESS, 0)
}

pub fn json(opcode: Opcode, status: Status, json: &str) -> Line {
    Line::Server(encoded(Frame {
        datatype: Datatype::JSON,
        value: json.as_bytes(),
        ..Frame::response(opcode, status, 0)
    }))
}

pub fn event(kind: u8, key: &[u8], value: &[u8]) -> Line {
    Line::Server(encoded(Frame {
        extras: &[kind],
        ..request(EVENT, key, value)
    }))
}

/// Encodes a consistent position of partition 0, with no filter.
pub fn position(uuid: u64, seqno: u64) -> Vec<u8> {
    let fields = [uuid, seqno, seqno, seqno, 0].map(u64::to_be_bytes);
    [&[0, 0], fields.as_flattened(), &[0]].concat()
}

/// A reader from another history is rolled back, and then reads a put and a deletion.
pub fn subscription(uuid: u64) -> Vec<Line> {
    let stranger = position(9, 5);
    // These are the heartbeat interval, the flags, partition 0, its end, and no filter.
    let request: [&[u8]; 6] = [
        &30_000_u32.to_be_bytes(),
        &[16],
        &[0, 0, 0, 1, 0, 0],
        &[0, 0, 0, 1, 0, 0],
        &2_u64.to_be_bytes(),
        &[0],
    ];
    let records: [&[u8]; 6] = [
        &1_u64.to_le_bytes(),
        &[2, 0, 0, 0, 1, 0, 0, 0],
        b"kvv",
        &2_u64.to_le_bytes(),
        &[0, 0, 0, 0, 1, 0, 1, 4],
        b"d",
    ];
    vec![
        ask(SUBSCRIBE, &[request.concat(), stranger.clone()].concat()),
        Line::Server(encoded(Frame {
            value: &stranger,
            ..success(SUBSCRIBE)
        })),
        event(3, b"", &[0; 8]),
        Line::Client(encoded(versioned(RESUME, &[], &position(0, 0)))),
        event(2, &position(uuid, 2), &records.concat()),
        event(4, &position(uuid, 2), &[0]),
        event(7, b"", b""),
    ]
}

/// A subscription to no partition, with 1 s between heartbeats, and then one of them each way.
pub fn heartbeats() -> Vec<Line> {
    let request = [0, 0, 0x03, 0xe8, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    vec![
        Line::Client(encoded(versioned(SUBSCRIBE, &[2], &request))),
        Line::Server(encoded(success(SUBSCRIBE))),
        Line::Client(encoded(versioned(RESUME, &[], b""))),
        event(7, b"", b""),
        event(8, b"", b""),
    ]
}

/// The empty status request with which every client ends its connecting.
pub fn introduction() -> Vec<Line> {
    let node = r#"{"name":"a","partition_count":1}"#;
    vec![ask(STATUS, b"[]"), json(STATUS, Status::SUCCESS, node)]
}

pub fn status(uuid: u64) -> Vec<Line> {
    let partition = concat!(
        r#"{"id":0,"role":"active","unconfirmed":false,"failover_log":[[UUID,0]],"#,
        r#""high_seqno":2,"durable_seqno":2,"high_prepared_seqno":0,"open_prepares":0,"#,
        r#""consistent":true,"behind_itself":false,"topology":[["a","b",null]],"#,
        r#""moving_to":null,"collections":[],"source":null,"is_streaming":false,"#,
        r#""readers":[{"connection":0,"name":"subscriber","sent_seqno":2,"lag_seqnos":0}],"#,
        r#""term":0,"purge_seqno":0,"absent_replicas":[["b",2]]}"#,
    );
    let partition = partition.replace("UUID", &uuid.to_string());
    vec![
        ask(STATUS, b"[0]"),
        introduction().remove(1),
        json(STATUS, Status::SUCCESS, &partition),
    ]
}

/// Every admin command, and then the status. No command makes the server connect to anything.
pub fn control(uuid: u64) -> Vec<Line> {
    let run = |partitions: &str, command: &str| {
        let admin = format!(r#"{{"run":{{"partitions":{partitions},"command":{command}}}}}"#);
        ask(ADMIN, admin.as_bytes())
    };
    let mut lines = introduction();
    let none = r#"{"Ok":[]}"#;
    for (partitions, command, outcome) in [
        ("[0]", r#"{"set_role":"active"}"#, none),
        (
            "[]",
            r#"{"promote":{"others":["b:1"],"accepts_loss":false}}"#,
            none,
        ),
        (
            "[]",
            r#"{"promote":{"others":[],"accepts_loss":true}}"#,
            none,
        ),
        ("[0]", r#""confirm""#, none),
        ("[0]", r#""commit_inherited""#, r#"{"Ok":[0]}"#),
        (
            "[0]",
            r#"{"set_topology":[["a","b",null]]}"#,
            r#"{"Ok":[0]}"#,
        ),
        (
            "[]",
            r#"{"follow":{"source":"b:1","mode":"where_active"}}"#,
            none,
        ),
        (
            "[]",
            r#"{"follow":{"source":"b:1","mode":"accepting_loss"}}"#,
            none,
        ),
        (
            "[0]",
            r#"{"follow":{"source":"b:1","mode":"replicas"}}"#,
            r#"{"Err":{"partitions":[0],"cause":"NotAReplica"}}"#,
        ),
    ] {
        lines.extend([
            run(partitions, command),
            json(ADMIN, Status::SUCCESS, outcome),
        ]);
    }
    lines.extend([
        run("[0]", r#"{"take_over":{"source":"b","own_address":"a:1"}}"#),
        json(
            ADMIN,
            Status::EINVAL,
            r#"{"error":{"context":"\"b\" is not an address of the form HOST:PORT"}}"#,
        ),
    ]);
    lines.extend(status(uuid));
    lines
}

/// The report of the partition that [`control`] leaves.
pub fn reports(instance: u64, uuid: u64) -> Vec<Line> {
    let numbers = |numbers: &[u64]| Vec::from_iter(numbers.iter().flat_map(|n| n.to_be_bytes()));
    let fields: [&[u8]; 11] = [
        // The kind, the format and the flags.
        b"R\x02\x01",
        // Its instance, its source's, and its seqnos: high, sendable, and three of prepares.
        &numbers(&[instance, 0, 2, 2, 0, 0, 0]),
        // It is active, whole from seqno zero, and moving nowhere.
        &[2],
        &[0; 12],
        b"\x01\x03\0\0\0\x01a\0\0\0\x01b\0\0\0\0",
        // It wrote its branch, and has no terms, consent or promotion.
        &[1],
        &numbers(&[0; 5]),
        // It has no witness, source or peer.
        &[0],
        &[0; 5],
        // Its names have the version that the topology started at seqno 2, and were never rolled back.
        &numbers(&[0, 1, 0, 1, 2, 0]),
        &numbers(&[uuid, 0]),
    ];
    let mut report = fields.concat();
    report.extend(crc32fast::hash(&report).to_be_bytes());
    let reply = |value| {
        Line::Server(encoded(Frame {
            value,
            ..success(REPORTS)
        }))
    };
    vec![
        ask(REPORTS, b"[0]"),
        reply(br#"{"name":"a","partition_count":1}"#),
        reply(&report),
    ]
}

/// Every step that a node sends to another. They are for another process, so none is taken.
pub fn steps() -> Vec<Line> {
    let expected = r#"{"instance":0,"role":"active","term":0,"branch":1}"#;
    let steps = [
        r#"{"seal":1}"#,
        r#"{"activate":{"topology":[["a","b"]],"witnesses":["b"],"accepts_loss":false,"keeps_names":true}}"#,
        r#"{"follow":{"source":"b:1","high":2,"consent":[{"branch":1,"keeps":2},3]}}"#,
        r#"{"behind":3}"#,
        r#"{"set_role":{"role":"dead","accepts_loss":false}}"#,
        r#""commit_inherited""#,
    ];
    let refused = |step| {
        let request = format!(r#"{{"steps":[[0,{expected},{step}]]}}"#);
        [
            ask(ADMIN, request.as_bytes()),
            json(ADMIN, Status::SUCCESS, r#"[{"Err":"Changed"}]"#),
        ]
    };
    steps.into_iter().flat_map(refused).collect()
}

/// A read, the two [`writes`], the read of a missing document, and a refused read.
pub fn documents() -> Vec<Line> {
    let token = [UUID, 3].map(u64::to_be_bytes);
    let mut lines = introduction();
    lines.extend([
        Line::Client(encoded(request(Opcode::GET, b"\x08k", b""))),
        Line::Server(encoded(Frame {
            cas: 5,
            datatype: Datatype::JSON,
            extras: &[0, 0, 0, 4],
            value: b"{}",
            ..success(Opcode::GET)
        })),
        Line::Client(encoded(Frame {
            cas: 5,
            datatype: Datatype::JSON,
            framing: &[0x13, 1, 0x01, 0x00],
            extras: &[0, 0, 0, 4, 0, 0, 0, 0],
            ..request(Opcode::REPLACE, b"\x08k", b"{}")
        })),
        Line::Client(encoded(request(Opcode::DELETE, b"\0gone", b""))),
        Line::Server(encoded(Frame {
            cas: 6,
            extras: token.as_flattened(),
            ..success(Opcode::REPLACE)
        })),
        Line::Server(encoded(Frame::response(
            Opcode::DELETE,
            Status::KEY_ENOENT,
            0,
        ))),
    ]);
    for (key, status) in [
        (b"\0none", Status::KEY_ENOENT),
        (b"\0away", Status::NOT_MY_VBUCKET),
    ] {
        lines.push(Line::Client(encoded(request(Opcode::GET, key, b""))));
        lines.push(Line::Server(encoded(Frame::response(
            Opcode::GET,
            status,
            0,
        ))));
    }
    lines
}

pub fn document() -> Document {
    let mut metadata = Metadata::default();
    (metadata.cas, metadata.flags, metadata.datatype) = (5, 4, 1);
    Document::new(b"{}".to_vec(), metadata)
}

/// Returns two writes, each with its outcome.
pub fn writes() -> [(Write, Result<Written, Refusal>); 2] {
    let content: Content = document().content;
    let mut replace = Write::set(Key::new(8, "k"), content);
    replace.condition = Condition::Cas(5);
    replace.durability = Some(Requirement::new(
        DurabilityLevel::Majority,
        Some(Duration::from_millis(256)),
    ));
    [
        (replace, Ok(Written::new(6, Seqno(3), UUID))),
        (Write::delete("gone"), Err(Refusal::NotFound)),
    ]
}
