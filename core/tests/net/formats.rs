//! Each version of our own requests, and the documents' requests, byte for byte.
//!
//! Other releases are at the other end, so each conversation is played to a real server and to a
//! real client. Never change one: a later version gets its own, and the server still plays these.
//! There are two exceptions. A status may gain fields, and an order of version 1 is refused.

use std::io::Write as _;
use std::time::Duration;

use seqfeed::dcp::wire::{Datatype, Frame, Kind, Opcode, Status};
use seqfeed::net::{
    Answer, Client, ClientConfig, Condition, Content, Document, Documents, Error, Key, Refusal,
    RemoteSubscription, Write, Written,
};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Config, Durability, DurabilityLevel, Edit, EndReason, Event, Metadata, Op, Position, Positions,
    RecvError, Request, Requirement, Role, RoleError, Seqno, Topology,
};

use crate::support::*;

const SUBSCRIBE: Opcode = Opcode(0xea);
const EVENT: Opcode = Opcode(0xeb);
const RESUME: Opcode = Opcode(0xec);
const STATUS: Opcode = Opcode(0xed);
const ORDER: Opcode = Opcode(0xee);
const REPORTS: Opcode = Opcode(0xef);
const FEATURES: [u16; 10] = [3, 4, 6, 7, 8, 0x0a, 0x0b, 0x10, 0x11, 0x12];
/// The branch of a server that the test plays.
const UUID: u64 = 0x0102_0304_0506_0708;

/// One frame, with an opaque of zero.
#[derive(Clone)]
enum Line {
    Client(Vec<u8>),
    Server(Vec<u8>),
}

fn encoded(frame: Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame { opaque: 0, ..frame }.encode(&mut bytes).unwrap();
    bytes
}

fn versioned<'a>(opcode: Opcode, version: &'a [u8], value: &'a [u8]) -> Frame<'a> {
    Frame {
        extras: version,
        ..request(opcode, b"", value)
    }
}

fn ask(opcode: Opcode, value: &[u8]) -> Line {
    Line::Client(encoded(versioned(opcode, &[1], value)))
}

fn ask_in_version_2(opcode: Opcode, value: &str) -> Line {
    Line::Client(encoded(versioned(opcode, &[2], value.as_bytes())))
}

fn success(opcode: Opcode) -> Frame<'static> {
    Frame::response(opcode, Status::SUCCESS, 0)
}

fn json(opcode: Opcode, status: Status, json: &str) -> Line {
    Line::Server(encoded(Frame {
        datatype: Datatype::JSON,
        value: json.as_bytes(),
        ..Frame::response(opcode, status, 0)
    }))
}

fn event(kind: u8, key: &[u8], value: &[u8]) -> Line {
    Line::Server(encoded(Frame {
        extras: &[kind],
        ..request(EVENT, key, value)
    }))
}

/// A consistent one, of partition 0, with no filter.
fn position(uuid: u64, seqno: u64) -> Vec<u8> {
    let fields = [uuid, seqno, seqno, seqno, 0].map(u64::to_be_bytes);
    [&[0, 0], fields.as_flattened(), &[0]].concat()
}

/// A reader from another history is sent back, and then reads a put and a deletion.
fn subscription(uuid: u64) -> Vec<Line> {
    let stranger = position(9, 5);
    // The flags, partition 0, its end, and no filter.
    let request: [&[u8]; 5] = [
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
        event(6, b"", &[0; 8]),
        Line::Client(encoded(versioned(RESUME, &[], &position(0, 0)))),
        event(2, &position(uuid, 2), &records.concat()),
        event(4, &position(uuid, 2), &[0]),
        event(7, b"", b""),
    ]
}

/// The server's release, by the format that it stores.
#[derive(Clone, Copy)]
enum Release {
    First,
    Second,
}

impl Release {
    /// The answer to a status of version 1, which ends with `added` from the second release on.
    fn status(self, fields: &str, added: &str) -> Line {
        let object = match self {
            Self::First => format!("{{{fields}}}"),
            Self::Second => format!("{{{fields},{added}}}"),
        };
        json(STATUS, Status::SUCCESS, &object)
    }
}

fn introduction(release: Release) -> Vec<Line> {
    vec![
        ask(STATUS, b"[]"),
        release.status(r#""name":"a","partition_count":1"#, r#""orders":2"#),
    ]
}

fn status(release: Release, uuid: u64) -> Vec<Line> {
    let partition = concat!(
        r#""id":0,"role":"active","unconfirmed":false,"failover_log":[[UUID,0]],"#,
        r#""high_seqno":2,"durable_seqno":2,"high_prepared_seqno":0,"open_prepares":0,"#,
        r#""consistent":true,"behind_itself":false,"topology":[["a","b",null]],"#,
        r#""moving_to":null,"collections":[],"source":null,"is_streaming":false,"#,
        r#""readers":[{"connection":0,"name":"subscriber","sent_seqno":2,"lag_seqnos":0}]"#,
    );
    vec![
        ask(STATUS, b"[0]"),
        introduction(release).remove(1),
        release.status(
            &partition.replace("UUID", &uuid.to_string()),
            r#""term":0,"absent_replicas":[["b",2]]"#,
        ),
    ]
}

/// Every order of version 1.
fn first_orders() -> Vec<Line> {
    let refusal = concat!(
        r#"{"error":{"context":"the request is from an older release of seqfeed, whose changes "#,
        r#"of role are not safe; upgrade the tool or node that sent it"}}"#,
    );
    let orders = [
        r#"{"partitions":[0],"command":{"set_role":"active"}}"#,
        r#"{"partitions":[],"command":"promote_accepting_loss"}"#,
        r#"{"partitions":[0],"command":"commit_inherited"}"#,
        r#"{"partitions":[0],"command":{"set_topology":[["a","b",null]]}}"#,
        r#"{"partitions":[],"command":{"follow":{"source":"b:1"}}}"#,
        r#"{"partitions":[],"command":{"follow_afresh":{"source":"b:1"}}}"#,
        r#"{"partitions":[0],"command":{"take_over":{"source":"b","own_address":"a:1"}}}"#,
    ];
    let refused = |order: &str| {
        [
            ask(ORDER, order.as_bytes()),
            json(ORDER, Status::NOT_SUPPORTED, refusal),
        ]
    };
    orders.into_iter().flat_map(refused).collect()
}

/// Every command of version 2, and then the status. None of them has the server dial anything.
fn control(uuid: u64) -> Vec<Line> {
    let run = |partitions: &str, command: &str| {
        let order = format!(r#"{{"run":{{"partitions":{partitions},"command":{command}}}}}"#);
        ask_in_version_2(ORDER, &order)
    };
    let mut lines = introduction(Release::Second);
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
            json(ORDER, Status::SUCCESS, outcome),
        ]);
    }
    lines.extend([
        run("[0]", r#"{"take_over":{"source":"b","own_address":"a:1"}}"#),
        json(
            ORDER,
            Status::EINVAL,
            r#"{"error":{"context":"\"b\" is not an address of the form HOST:PORT"}}"#,
        ),
    ]);
    lines.extend(status(Release::Second, uuid));
    lines
}

/// The report of the partition that [`control`] leaves.
fn reports(instance: u64, uuid: u64) -> Vec<Line> {
    let numbers = |numbers: &[u64]| Vec::from_iter(numbers.iter().flat_map(|it| it.to_be_bytes()));
    let fields: [&[u8]; 10] = [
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
        ask_in_version_2(REPORTS, "[0]"),
        reply(br#"{"name":"a","partition_count":1,"orders":2}"#),
        reply(&report),
    ]
}

/// Every step that a node sends to another. They are for another process, so none is taken.
fn steps() -> Vec<Line> {
    let expected = r#"{"instance":0,"role":"active","term":0,"branch":1}"#;
    let steps = [
        r#"{"seal":1}"#,
        r#"{"activate":{"topology":[["a","b"]],"witnesses":["b"],"accepts_loss":false}}"#,
        r#"{"follow":{"source":"b:1","high":2,"consent":[{"branch":1,"keeps":2},3]}}"#,
        r#"{"behind":3}"#,
        r#"{"set_role":{"role":"dead","accepts_loss":false}}"#,
        r#""commit_inherited""#,
    ];
    let refused = |step| {
        [
            ask_in_version_2(ORDER, &format!(r#"{{"steps":[[0,{expected},{step}]]}}"#)),
            json(ORDER, Status::SUCCESS, r#"[{"Err":"Changed"}]"#),
        ]
    };
    steps.into_iter().flat_map(refused).collect()
}

/// A read, and then the two of [`writes`].
fn documents(release: Release) -> Vec<Line> {
    let token = [UUID, 3].map(u64::to_be_bytes);
    let mut lines = introduction(release);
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
    lines
}

fn document() -> Document {
    let mut metadata = Metadata::default();
    (metadata.cas, metadata.flags, metadata.datatype) = (5, 4, 1);
    Document::new(b"{}".to_vec(), metadata)
}

/// Each with its outcome.
fn writes() -> [(Write, Result<Written, Refusal>); 2] {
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

struct Host;

impl Documents for Host {
    fn get(&self, key: Key) -> Answer<Document> {
        assert_eq!(key, Key::new(8, "k"));
        Box::pin(async { Ok(document()) })
    }

    fn write(&self, write: Write) -> Answer<Written> {
        let known = writes().into_iter().find(|(known, _)| *known == write);
        Box::pin(async { known.unwrap().1 })
    }
}

/// Returns the frame's opaque.
fn expect(peer: &mut Raw, expected: &[u8]) -> u32 {
    let mut heard = peer.hear().expect("the peer closed the connection");
    heard.bytes[12..16].fill(0);
    let [heard_text, expected] =
        [&heard.bytes, expected].map(|bytes| bytes.escape_ascii().to_string());
    assert_eq!(heard_text, expected);
    heard.opaque
}

fn play_the_client(node: &Node, lines: Vec<Line>) -> Raw {
    let mut server = node.raw().hello(&FEATURES);
    for line in lines {
        match line {
            Line::Client(bytes) => server.0.write_all(&bytes).unwrap(),
            Line::Server(bytes) => drop(expect(&mut server, &bytes)),
        }
    }
    server
}

/// Has `client` talk to a server that says `lines`, and expects the rest of them.
fn play_the_server(lines: Vec<Line>, client: impl AsyncFnOnce(&str)) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = std::thread::spawn(move || {
        let mut client = Raw(listener.accept().unwrap().0);
        let features = FEATURES.map(u16::to_be_bytes);
        for (opcode, value) in [
            (Opcode::HELLO, features.as_flattened()),
            (Opcode::SELECT_BUCKET, &[]),
        ] {
            let Heard {
                opaque,
                opcode: asked,
                ..
            } = client.hear().unwrap();
            assert_eq!(asked, opcode);
            client.send([Frame {
                opaque,
                value,
                ..success(opcode)
            }]);
        }
        // No two requests with one opcode are under way at once.
        let mut opaques = [0_u32; 256];
        for line in lines {
            match line {
                Line::Client(bytes) => opaques[usize::from(bytes[1])] = expect(&mut client, &bytes),
                Line::Server(mut bytes) => {
                    let opaque = opaques[usize::from(bytes[1])];
                    bytes[12..16].copy_from_slice(&opaque.to_be_bytes());
                    client.0.write_all(&bytes).unwrap();
                }
            }
        }
    });
    run(client(&address));
    server.join().unwrap();
}

#[test]
fn a_server_plays_every_conversation() {
    run(async {
        let config = Config::new().partitions(1);
        let node = Node::on("a", MemoryStore::new(), config, |config| {
            config.allow_control().documents(Host)
        })
        .await;
        node.write(
            0,
            [Edit::put(b"k", b"vv"), Edit::delete(b"d")],
            Durability::Synced,
        );
        let uuid = node.info(0).failover_log[0].uuid;
        let _reader = play_the_client(&node, subscription(uuid));
        play_the_client(&node, first_orders());
        assert_eq!(node.info(0).topology, None);
        play_the_client(&node, steps());
        let mut server = play_the_client(&node, control(uuid));
        // The instance is drawn at random, and only a report shows it.
        server.ask(versioned(REPORTS, &[2], b"[0]"));
        let instance = server.hear().unwrap().bytes[27..35].try_into().unwrap();
        play_the_client(&node, reports(u64::from_be_bytes(instance), uuid));
        play_the_client(&node, documents(Release::Second));
    });
}

#[test]
fn a_subscriber_speaks_version_1() {
    let mut saved = [&b"P\x01"[..], &position(9, 5)].concat();
    saved.extend(crc32fast::hash(&saved).to_be_bytes());
    let saved = Positions::from_iter([Position::from_bytes(&saved).unwrap()]);
    let request = Request::from_positions(saved)
        .partitions([0])
        .until(0, Seqno(2));
    play_the_server(subscription(UUID), async |address| {
        let mut feed = RemoteSubscription::connect(address, &ClientConfig::new(), request)
            .await
            .unwrap();
        let Ok(Some(Event::Rollback(rollback))) = feed.recv().await else {
            panic!("a rollback comes first");
        };
        assert_eq!(rollback.bound(), Seqno::ZERO);
        assert!(matches!(
            feed.recv().await,
            Err(Error::Recv(RecvError::MustResume(_)))
        ));
        feed.resume(rollback.start_over()).unwrap();
        let Ok(Some(Event::Batch(batch))) = feed.recv().await else {
            panic!("a batch comes next");
        };
        let changes = batch
            .changes()
            .map(|change| (change.seqno().0, change.op(), change.key(), change.value()));
        assert_eq!(
            Vec::from_iter(changes),
            [
                (1, Op::Put, &b"k"[..], &b"vv"[..]),
                (2, Op::Delete, b"d", b"")
            ]
        );
        assert_eq!(batch.position().seqno(), Seqno(2));
        assert!(
            matches!(feed.recv().await, Ok(Some(Event::End(end))) if end.reason() == EndReason::Reached)
        );
        assert!(matches!(feed.recv().await, Ok(None)));
    });
}

async fn connect(address: &str) -> Client {
    let client = Client::connect(address, &ClientConfig::new())
        .await
        .unwrap();
    assert_eq!((client.name(), client.partition_count()), ("a", 1));
    client
}

fn topology() -> Option<Topology> {
    Topology::new([Some("a"), Some("b"), None]).ok()
}

/// Returns the absent replicas.
async fn check_status(client: &mut Client) -> Vec<(String, u64)> {
    let status = client.status([0]).await.unwrap().remove(0);
    let (info, reader) = (status.info, &status.readers[0]);
    assert_eq!((info.role, info.topology), (Some(Role::Active), topology()));
    assert_eq!(
        (info.failover_log[0].uuid, info.high_seqno),
        (UUID, Seqno(2))
    );
    assert_eq!((&*reader.name, reader.sent_seqno), ("subscriber", Seqno(2)));
    status.absent_replicas
}

#[test]
fn a_client_reads_the_status_of_the_first_release_and_gives_it_no_order() {
    let lines = [introduction(Release::First), status(Release::First, UUID)].concat();
    play_the_server(lines, async |address| {
        let mut client = connect(address).await;
        let refused = client.set_role([0], Role::Active).await.unwrap_err();
        assert!(matches!(refused, Error::OlderNode(_)), "{refused:?}");
        assert!(refused.to_string().ends_with("upgrade it"));
        assert_eq!(check_status(&mut client).await, []);
    });
}

#[test]
fn a_client_gives_orders_of_version_2() {
    play_the_server(control(UUID), async |address| {
        let mut client = connect(address).await;
        client.set_role([0], Role::Active).await.unwrap();
        client.promote([], &["b:1"]).await.unwrap();
        client.promote_accepting_loss([]).await.unwrap();
        client.confirm([0]).await.unwrap();
        client.commit_inherited([0]).await.unwrap();
        client.set_topology([0], topology().as_ref()).await.unwrap();
        client.rejoin("b:1", []).await.unwrap();
        client.follow_afresh("b:1", []).await.unwrap();
        let refused = client.follow("b:1", [0]).await;
        assert!(is_refused(&refused, &[0], &RoleError::NotAReplica));
        let refused = client.take_over("b", [0], Some("a:1")).await.unwrap_err();
        assert!(refused.to_string().starts_with("\"b\" is not an address"));
        assert_eq!(check_status(&mut client).await, [("b".to_owned(), 2)]);
    });
}

#[test]
fn a_node_reads_reports_of_version_2() {
    let lines = [introduction(Release::Second), reports(7, UUID)].concat();
    play_the_server(lines, async |address| {
        let config = Config::new().partitions(1);
        let node = Node::on("c", MemoryStore::new(), config, |config| config).await;
        node.put(0, "own", "");
        let refused = node.follower.rejoin(address, [0]).await;
        assert!(
            is_refused(&refused, &[0], &RoleError::Unrelated),
            "{refused:?}"
        );
    });
}

#[test]
fn a_client_reads_and_writes_the_documents_of_every_release() {
    for release in [Release::First, Release::Second] {
        play_the_server(documents(release), async |address| {
            let mut client = connect(address).await;
            assert_eq!(client.get(&Key::new(8, "k")).await.unwrap(), Ok(document()));
            let (writes, outcomes): (Vec<_>, Vec<_>) = writes().into_iter().unzip();
            assert_eq!(client.write(&writes).await.unwrap(), outcomes);
        });
    }
}

#[test]
fn a_request_of_another_version_is_refused_and_changes_nothing() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let mut server = node.raw().hello(&FEATURES);
        let order = br#"{"run":{"partitions":[0],"command":{"set_role":"dead"}}}"#;
        for (opcode, ours, value) in [
            (SUBSCRIBE, 1, &[0; 6][..]),
            (STATUS, 1, b"[]"),
            (ORDER, 2, order),
            (REPORTS, 2, b"[]"),
        ] {
            let newer = server.ask(versioned(opcode, &[ours + 1], value));
            assert_eq!(
                newer.kind,
                Kind::Response {
                    status: Status::NOT_SUPPORTED
                }
            );
            assert!(
                newer.json()["error"]["context"]
                    .as_str()
                    .unwrap()
                    .ends_with("upgrade the server")
            );
            for version in [&[][..], &[0], &[ours, 0]] {
                assert_eq!(
                    server.status_of(versioned(opcode, version, value)),
                    Status::EINVAL
                );
            }
        }
        assert_eq!(node.roles(), [Some(Role::Active); 4]);
        assert_eq!(node.engine.stats().subscriptions, 0);
    });
}
