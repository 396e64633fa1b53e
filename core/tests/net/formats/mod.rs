//! Our own requests and the requests for documents, byte for byte.
//!
//! Each conversation is played to a real server and to a real client. A change to one needs a new
//! version of the requests, except that a status may gain fields.

mod conversations;

use std::io::Write as _;
use std::time::Duration;

use seqfeed::dcp::wire::{Frame, Opcode, Status};
use seqfeed::net::{
    Answer, Client, ClientConfig, Document, Documents, Error, Key, Refusal, RemoteSubscription,
    Write, Written,
};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Config, Durability, Edit, EndReason, Event, Op, Position, Positions, RecvError, Request, Role,
    RoleError, Seqno, Topology,
};

use crate::support::*;
use conversations::*;

struct Host;

impl Documents for Host {
    fn get(&self, key: Key) -> Answer<Document> {
        Box::pin(std::future::ready(match (key.collection, &key.bytes[..]) {
            (8, b"k") => Ok(document()),
            (0, b"away") => Err(Refusal::NotActive),
            _ => Err(Refusal::NotFound),
        }))
    }

    fn write(&self, write: Write) -> Answer<Written> {
        let known = writes().into_iter().find(|(known, _)| *known == write);
        Box::pin(async { known.unwrap().1 })
    }
}

/// Returns the frame's opaque.
fn expect(peer: &mut Raw, expected: &[u8]) -> u32 {
    let mut received = peer.receive().expect("the peer closed the connection");
    received.bytes[12..16].fill(0);
    let [received_text, expected] =
        [&received.bytes, expected].map(|bytes| bytes.escape_ascii().to_string());
    assert_eq!(received_text, expected);
    received.opaque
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

/// Runs `client` against a mock server, which sends its own `lines` and expects the client's.
fn play_the_server(lines: Vec<Line>, client: impl AsyncFnOnce(&str)) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = std::thread::spawn(move || play_on(&listener, lines));
    run(client(&address));
    server.join().unwrap();
}

fn play_on(listener: &std::net::TcpListener, lines: Vec<Line>) {
    let mut client = Raw(listener.accept().unwrap().0);
    let features = FEATURES.map(u16::to_be_bytes);
    for (opcode, value) in [
        (Opcode::HELLO, features.as_flattened()),
        (Opcode::SELECT_BUCKET, &[]),
    ] {
        let ReceivedFrame {
            opaque,
            opcode: asked,
            ..
        } = client.receive().unwrap();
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
        play_the_client(&node, steps());
        let mut server = play_the_client(&node, control(uuid));
        // The instance is drawn at random, and only a report shows it.
        server.ask(versioned(REPORTS, &[2], b"[0]"));
        let instance = server.receive().unwrap().bytes[27..35].try_into().unwrap();
        play_the_client(&node, reports(u64::from_be_bytes(instance), uuid));
        play_the_client(&node, documents());
        play_the_client(&node, heartbeats());
    });
}

#[test]
fn a_subscriber_plays_its_conversation() {
    let mut saved = [&b"P\x01"[..], &position(9, 5)].concat();
    saved.extend(crc32fast::hash(&saved).to_be_bytes());
    let saved = Positions::from_iter([Position::from_bytes(&saved).unwrap()]);
    let request = Request::from_positions(saved)
        .partitions([0])
        .until(0, Seqno(2));
    play_the_server(subscription(UUID), async |address| {
        let config = ClientConfig::new().silence_timeout(Duration::from_secs(180));
        let mut feed = RemoteSubscription::connect(address, &config, request)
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

#[test]
fn a_subscriber_sends_heartbeats_while_its_runtime_is_blocked() {
    let (played, is_played) = std::sync::mpsc::channel();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = std::thread::spawn(move || {
        play_on(&listener, heartbeats());
        played.send(()).unwrap();
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        let config = ClientConfig::new().silence_timeout(Duration::from_secs(6));
        let request = Request::from_start().partitions([]);
        let mut feed = RemoteSubscription::connect(&address, &config, request)
            .await
            .unwrap();
        is_played.recv_timeout(DEADLINE).unwrap();
        assert!(matches!(feed.recv().await, Ok(None)));
    });
    server.join().unwrap();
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

#[test]
fn a_client_shows_why_an_older_server_refuses_it() {
    let advice = "the request is from a newer release of seqfeed; upgrade the server";
    let refusal = format!(r#"{{"error":{{"context":"{advice}"}}}}"#);
    let lines = vec![
        ask(STATUS, b"[]"),
        json(STATUS, Status::NOT_SUPPORTED, &refusal),
    ];
    play_the_server(lines, async |address| {
        let refused = Client::connect(address, &ClientConfig::new()).await;
        assert_eq!(refused.unwrap_err().to_string(), advice);
    });
}

#[test]
fn a_client_sends_every_admin_command() {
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
        let status = client.status([0]).await.unwrap().remove(0);
        let (info, reader) = (status.info, &status.readers[0]);
        assert_eq!((info.role, info.topology), (Some(Role::Active), topology()));
        assert_eq!(
            (info.failover_log[0].uuid, info.high_seqno),
            (UUID, Seqno(2))
        );
        assert_eq!((&*reader.name, reader.sent_seqno), ("subscriber", Seqno(2)));
        assert_eq!(status.absent_replicas, [("b".to_owned(), 2)]);
    });
}

#[test]
fn a_node_reads_reports() {
    let lines = [introduction(), reports(7, UUID)].concat();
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
fn a_client_reads_and_writes_documents() {
    play_the_server(documents(), async |address| {
        let mut client = connect(address).await;
        let read = client.get(&Key::new(8, "k")).await;
        assert_eq!(read.unwrap(), Some(document()));
        let (writes, outcomes): (Vec<_>, Vec<_>) = writes().into_iter().unzip();
        assert_eq!(client.write(&writes).await.unwrap(), outcomes);
        assert_eq!(client.get(&"none".into()).await.unwrap(), None);
        let refused = client.get(&"away".into()).await;
        assert!(matches!(refused, Err(Error::Document(Refusal::NotActive))));
    });
}

#[test]
fn a_request_of_another_version_is_refused_and_changes_nothing() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let mut server = node.raw().hello(&FEATURES);
        let admin = br#"{"run":{"partitions":[0],"command":{"set_role":"dead"}}}"#;
        for (opcode, value) in [
            (SUBSCRIBE, &[0; 10][..]),
            (STATUS, b"[]"),
            (ADMIN, admin),
            (REPORTS, b"[]"),
        ] {
            for (version, advice) in [(1, "upgrade the program"), (3, "upgrade the server")] {
                let reply = server.ask(versioned(opcode, &[version], value));
                assert_eq!(reply.status(), Status::NOT_SUPPORTED);
                assert!(reply.json().to_string().contains(advice));
            }
            for version in [&[][..], &[0], &[2, 0]] {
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
