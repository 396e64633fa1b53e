//! Silence is noticed, and slowness is not taken for it.

use std::time::Duration;

use seqfeed::dcp::Disconnect;
use seqfeed::dcp::wire::{Frame, Opcode, Status};
use seqfeed::net::{ClientConfig, Error, RemoteSubscription, Server, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Durability, Edit, Engine, Request, Role};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;
use crate::wire::{Wire, bytes_of};

const HOUR: Duration = Duration::from_secs(3600);

/// Returns a server whose engine has one change, with a value of this length.
pub fn server_with(value_bytes: usize, config: ServerConfig) -> (Engine, Server) {
    let store = MemoryStore::new();
    let engine = Engine::open(store.clone(), Config::new().partitions(1)).unwrap();
    let (partition, value) = (engine.partition(0).unwrap(), vec![7; value_bytes]);
    store
        .write(&partition, [Edit::put(b"k", &value)], Durability::Synced)
        .unwrap();
    drop(partition);
    let server = Server::new(&engine, config).unwrap();
    (engine, server)
}

#[tokio::test(start_paused = true)]
async fn a_silent_subscriber_is_dropped() {
    let (engine, server) = server_with(1, ServerConfig::new("a"));
    let began = Instant::now();

    let silent = Wire::subscribed(&server, 5000).await;
    let outcome = timeout(HOUR, silent.served).await.unwrap().unwrap();
    assert!(matches!(
        outcome,
        Err(Error::Disconnect(Disconnect::Silent(_)))
    ));
    assert!((30..=35).contains(&began.elapsed().as_secs()));
    assert_eq!(engine.stats().subscriptions, 0);
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_reads_nothing_is_kept_by_any_byte() {
    let (_engine, server) = server_with(1 << 20, ServerConfig::new("a"));
    let mut slow = Wire::subscribed(&server, 5000).await;
    for byte in bytes_of(request(Opcode(0xec), b"", b"")).repeat(2) {
        sleep(Duration::from_secs(20)).await;
        slow.io.write_all(&[byte]).await.unwrap();
    }
    assert!(slow.receive().await.len() > 1 << 20);
}

#[tokio::test(start_paused = true)]
async fn a_peer_with_no_heartbeats_has_a_minute_to_take_something() {
    let (_engine, server) = server_with(1, ServerConfig::new("a"));
    let (began, mut stalled) = (Instant::now(), Wire::to(&server));
    let pings = bytes_of(request(Opcode::PING, b"", b"")).repeat(2000);
    stalled.io.write_all(&pings).await.unwrap();
    let outcome = timeout(HOUR, stalled.served).await.unwrap().unwrap();
    assert!(matches!(
        outcome,
        Err(Error::Disconnect(Disconnect::NotReading))
    ));
    assert!((60..=70).contains(&began.elapsed().as_secs()));
}

#[tokio::test(start_paused = true)]
async fn an_interval_that_is_missing_or_out_of_range_is_refused() {
    let (engine, server) = server_with(1, ServerConfig::new("a"));
    let mut wire = Wire::to(&server);
    let asking = |millis: u32| [&millis.to_be_bytes()[..], &[0; 6]].concat();
    for value in [vec![], asking(0), asking(9), asking(30_001)] {
        wire.send(Frame {
            extras: &[2],
            ..request(Opcode(0xea), b"", &value)
        })
        .await;
        assert_eq!(wire.receive().await[6..8], Status::EINVAL.0.to_be_bytes());
    }
    assert_eq!(engine.stats().subscriptions, 0);
}

/// A server that answers the steps of subscribing, and then does nothing. It sends its last answer
/// a byte at a time, with `pause` before each.
fn frozen_server(pause: Duration) -> (String, std::thread::JoinHandle<Raw>) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let thread = std::thread::spawn(move || {
        let mut client = Raw(listener.accept().unwrap().0);
        client.0.set_nodelay(true).unwrap();
        for pause in [Duration::ZERO, Duration::ZERO, pause] {
            let asked = client.receive().unwrap();
            for byte in bytes_of(Frame::response(asked.opcode, Status::SUCCESS, asked.opaque)) {
                std::thread::sleep(pause);
                std::io::Write::write_all(&mut client.0, &[byte]).unwrap();
            }
        }
        client
    });
    (address, thread)
}

#[test]
fn a_subscriber_gives_up_on_a_frozen_server_and_closes_the_connection() {
    let (address, server) = frozen_server(Duration::ZERO);
    run(async {
        let config = ClientConfig::new().silence_timeout(Duration::from_millis(120));
        let connecting = RemoteSubscription::connect(&address, &config, Request::from_now());
        let mut feed = connecting.await.unwrap();
        let error = feed.recv().await.unwrap_err();
        assert_eq!(error.to_string(), "the peer has sent nothing for 120ms");
        let mut client = server.join().unwrap();
        while client.receive().is_some() {}
    });
}

#[test]
fn a_reply_that_comes_slowly_is_waited_for() {
    let (address, _server) = frozen_server(Duration::from_millis(125));
    run(async {
        let config = ClientConfig::new().reply_timeout(Duration::from_secs(2));
        let connecting = RemoteSubscription::connect(&address, &config, Request::from_now());
        connecting.await.unwrap();
    });
}

#[test]
fn a_quiet_subscription_outlasts_its_timeout() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let config = ClientConfig::new().silence_timeout(Duration::from_secs(2));
        let connecting = RemoteSubscription::connect(&node.address, &config, Request::from_now());
        let mut feed = connecting.await.unwrap();
        assert!(timeout(Duration::from_secs(3), feed.recv()).await.is_err());
        node.put(0, "k", "v");
        assert!(matches!(feed.recv().await, Ok(Some(_))));
    });
}
