//! What a server does with peers that send too much, too little, or malformed frames.

use std::io::Write;
use std::time::Duration;

use seqfeed::dcp::wire::{Body, DcpRequest, Frame, Opcode, Status, StreamFlags, StreamRequest};
use seqfeed::net::{Client, ClientConfig, Credentials, Error, Server, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Engine, Role, Seqno};

use crate::support::*;

fn ping() -> Frame<'static> {
    request(Opcode::PING, b"", b"")
}

#[test]
fn a_connection_over_the_limit_is_refused_until_a_slot_is_free() {
    run(async {
        let node = Node::with(|config| config.max_connections(2)).await;
        let mut clients = vec![node.raw(), node.raw()];
        assert!(
            clients
                .iter_mut()
                .all(|client| client.status_of(ping()) == Status::SUCCESS)
        );
        let mut extra = node.raw();
        let refusal = extra.ask(ping());
        assert_eq!((refusal.status(), extra.receive()), (Status::EBUSY, None));
        assert_eq!(refusal.json()["max_connections"], 2);
        assert_eq!(node.server.stats().refused_connections, 1);
        // Silent connections that wait for their refusal do not delay the refusal of the next.
        let _silent = Vec::from_iter((0..40).map(|_| node.raw()));
        let refused = Client::connect(&node.address, &ClientConfig::new()).await;
        let message = refused.unwrap_err().to_string();
        assert!(message.contains("limit of 2 connections"), "{message}");
        let other = node
            .server
            .serve_connection(tokio::io::duplex(64).0, 1)
            .await;
        assert!(matches!(
            other,
            Err(Error::TooManyConnections { limit: 2, .. })
        ));
        clients.pop();
        until(|| node.server.stats().connections == 1).await;
        assert_eq!(node.raw().status_of(ping()), Status::SUCCESS);
    });
}

#[test]
fn silent_clients_lock_nobody_out() {
    run(async {
        for user in [None, Some(Credentials::new("u", "p"))] {
            let config = user
                .iter()
                .cloned()
                .fold(ClientConfig::new(), ClientConfig::user);
            let node = Node::with(|config| {
                let config = config.max_connections(3).login_timeout(DEADLINE);
                user.into_iter().fold(config, ServerConfig::user)
            })
            .await;
            let mut first = Client::connect(&node.address, &config).await.unwrap();
            let mut silent = Vec::from_iter((0..10).map(|_| node.raw()));
            let mut second = Client::connect(&node.address, &config).await.unwrap();
            second.status([0]).await.unwrap();
            first.status([0]).await.unwrap();
            assert_eq!(node.server.stats().connections, 3);
            while let Some(notice) = silent[0].receive() {
                assert_eq!(notice.status(), Status::EBUSY);
            }
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_client_that_does_not_log_in_is_given_up_and_one_that_need_not_is_kept() {
    let engine = Engine::open(MemoryStore::new(), Config::new()).unwrap();
    let serve = async |config| {
        let (_client, io) = tokio::io::duplex(64);
        let server = Server::new(&engine, config).unwrap();
        tokio::time::timeout(Duration::from_secs(11), server.serve_connection(io, 1)).await
    };
    let guarded = serve(ServerConfig::new("a").user(Credentials::new("u", "p"))).await;
    assert!(matches!(guarded, Ok(Err(Error::Timeout(limit))) if limit.as_secs() == 10));
    assert!(serve(ServerConfig::new("a")).await.is_err());
}

#[test]
fn bytes_that_are_no_frames_close_only_their_own_connection() {
    run(async {
        let node = Node::with(|config| config).await;
        let mut oversized = [0; 24];
        (oversized[0], oversized[8]) = (0x80, 2);
        let mut response = [0; 24];
        response[0] = 0x81;
        for bytes in [
            &b"get some-key-in-the-text-protocol\r\n"[..],
            &oversized,
            &response,
        ] {
            let mut client = node.raw();
            client.0.write_all(bytes).unwrap();
            assert_eq!(client.receive(), None);
        }
        assert_eq!(node.raw().status_of(ping()), Status::SUCCESS);
    });
}

#[test]
fn every_opcode_gets_an_answer_whatever_comes_with_it() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let mut random = fastrand::Rng::with_seed(1);
        for opcode in (0..=255).map(Opcode) {
            for _ in 0..4 {
                let [extras, key, value] =
                    [0; 3].map(|_| Vec::from_iter((0..random.usize(..10)).map(|_| random.u8(..))));
                let frame = Frame {
                    extras: &extras,
                    key: &key,
                    value: &value,
                    ..Frame::request(opcode, random.u16(..8), 1)
                };
                node.raw().ask(frame);
            }
        }
    });
}

#[test]
fn a_client_that_asks_and_never_reads_is_not_read_either() {
    run(async {
        let node = Node::with(|config| config).await;
        let (mut client, mut bytes) = (node.raw(), Vec::new());
        request(Opcode::STAT, b"vbucket-seqno", b"")
            .encode(&mut bytes)
            .unwrap();
        let bytes = bytes.repeat(1000);
        client
            .0
            .set_write_timeout(Some(Duration::from_millis(500)))
            .unwrap();
        // Each reply is twenty times its request, so a server that kept reading would have a gigabyte.
        assert!((0..1500).any(|_| client.0.write_all(&bytes).is_err()));
        assert_eq!(node.raw().status_of(ping()), Status::SUCCESS);
    });
}

#[test]
fn a_client_that_closes_its_half_still_gets_its_replies() {
    run(async {
        let node = Node::with(|config| config).await;
        let mut client = node.raw();
        client.send([ping(), ping()]);
        client.0.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(std::iter::from_fn(|| client.receive()).count(), 2);
    });
}

#[test]
fn a_server_changes_nothing_unless_it_allows_control() {
    run(async {
        let node = Node::with(|config| config).await;
        assert_eq!(node.raw().set_role(0, 4), Status::EACCESS);
        assert_eq!(node.raw().open(false, "consumer"), Status::EACCESS);
        assert_eq!(
            node.raw().status_of(request(Opcode::GET, b"key", b"")),
            Status::NOT_SUPPORTED
        );
        let refused = node.client().await.follow(&node.address, [0]).await;
        assert!(matches!(
            refused,
            Err(Error::Refused {
                status: Status::EACCESS,
                ..
            })
        ));

        let mut producer = node.raw();
        assert_eq!(producer.open(true, "taker"), Status::SUCCESS);
        assert_eq!(
            producer.status_of(request(Opcode::CONTROL, b"consumer_name", b"b")),
            Status::SUCCESS
        );
        for (flags, status) in [
            (StreamFlags::TAKEOVER, Status::EACCESS),
            (StreamFlags::empty(), Status::SUCCESS),
        ] {
            let body = Body::StreamRequest(StreamRequest {
                flags,
                end: Seqno::MAX,
                ..StreamRequest::default()
            });
            let mut bytes = Vec::new();
            DcpRequest {
                vbucket: 0,
                opaque: 1,
                stream_id: None,
                body,
            }
            .encode(false, &mut bytes)
            .unwrap();
            producer.0.write_all(&bytes).unwrap();
            assert_eq!(producer.receive().unwrap().status(), status);
        }
        assert_eq!(node.roles(), [Some(Role::Active); 4]);
    });
}

#[test]
fn stopping_closes_every_connection_and_frees_its_subscription() {
    run(async {
        let mut node = Node::with(|config| config).await;
        let (mut idle, mut producer) = (node.raw(), node.raw());
        assert_eq!(
            (idle.status_of(ping()), producer.open(true, "p")),
            (Status::SUCCESS, Status::SUCCESS)
        );
        assert_eq!(node.engine.stats().subscriptions, 1);
        node.server.stop();
        (&mut node.serving).await.unwrap();
        assert_eq!([idle.receive(), producer.receive()], [None, None]);
        assert_eq!(
            (
                node.engine.stats().subscriptions,
                node.server.stats().connections
            ),
            (0, 0)
        );
    });
}
