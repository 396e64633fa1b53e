//! The one limit on what all connections hold in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use seqfeed::Seqno;
use seqfeed::dcp::wire::{Frame, Opcode};
use seqfeed::net::{Answer, Document, Documents, Key, Server, ServerConfig, Write, Written};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use crate::raw::request;
use crate::silence::server_with;
use crate::wire::{Wire, bytes_of};

const MIB: usize = 1 << 20;
const HOUR: Duration = Duration::from_secs(3600);

/// A host that takes a minute over each request, and counts how many it has had at once.
#[derive(Clone, Default)]
struct SlowHost {
    now: Arc<AtomicUsize>,
    most: Arc<AtomicUsize>,
}

impl SlowHost {
    fn answer<T: Send + 'static>(&self, answer: T) -> Answer<T> {
        let now = Arc::clone(&self.now);
        self.most.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
        Box::pin(async move {
            sleep(Duration::from_secs(60)).await;
            now.fetch_sub(1, SeqCst);
            Ok(answer)
        })
    }
}

impl Documents for SlowHost {
    fn get(&self, _: Key) -> Answer<Document> {
        self.answer(Document::new(vec![0; 4 * MIB], Default::default()))
    }

    fn write(&self, _: Write) -> Answer<Written> {
        self.answer(Written::new(1, Seqno(1), 1))
    }
}

fn limited(host: &SlowHost) -> ServerConfig {
    ServerConfig::new("a")
        .max_buffered_bytes(8 * MIB)
        .documents(host.clone())
}

fn set(value: &[u8]) -> Frame<'_> {
    Frame {
        extras: &[0; 8],
        ..request(Opcode::SET, b"k", value)
    }
}

async fn succeed(server: &Server, frame: Frame<'_>) {
    let mut wire = Wire::to(server);
    let reply = timeout(HOUR, async {
        wire.send(frame).await;
        wire.receive().await
    });
    assert_eq!(reply.await.unwrap()[6..8], [0, 0]);
}

/// On a paused clock, this returns only once every other task is waiting.
async fn until_idle() {
    sleep(Duration::from_millis(1)).await;
}

#[tokio::test(start_paused = true)]
async fn writers_wait_their_turn_unread_and_all_get_one() {
    let host = SlowHost::default();
    let ((_engine, server), value) = (server_with(1, limited(&host)), vec![0; MIB]);
    let writers = join_all((0..48).map(|_| succeed(&server, set(&value))));
    let meanwhile = async {
        until_idle().await;
        let stats = server.stats();
        assert!(
            stats.received_bytes.max(stats.buffered_bytes) < 6 * MIB as u64,
            "{stats:?}"
        );
        // Neither a short request nor a feed waits for them.
        let began = tokio::time::Instant::now();
        succeed(&server, request(Opcode::PING, b"", b"")).await;
        Wire::subscribed(&server, 30_000).await.receive().await;
        assert_eq!(began.elapsed(), Duration::ZERO);
    };
    tokio::join!(writers, meanwhile);
    assert!((4..=5).contains(&host.most.load(SeqCst)));
    until_idle().await;
    assert_eq!(server.stats().buffered_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn a_source_that_pushes_is_read_while_writers_fill_the_limit() {
    let config = limited(&SlowHost::default()).allow_control();
    let ((_engine, server), value) = (server_with(1, config), vec![0; MIB]);
    let writers = join_all((0..16).map(|_| succeed(&server, set(&value))));
    let meanwhile = async {
        until_idle().await;
        let (mut source, began) = (Wire::to(&server), tokio::time::Instant::now());
        let open = Frame {
            extras: &[0; 8],
            ..request(Opcode::OPEN, b"source", b"")
        };
        source.send(open).await;
        assert_eq!(source.receive().await[6..8], [0, 0]);
        source.send(request(Opcode::MUTATION, b"k", &value)).await;
        assert_eq!(began.elapsed(), Duration::ZERO);
    };
    tokio::join!(writers, meanwhile);
}

#[tokio::test(start_paused = true)]
async fn a_read_counts_as_the_longest_value_so_far() {
    let host = SlowHost::default();
    let (_engine, server) = server_with(1, limited(&host));
    let get = || succeed(&server, request(Opcode::GET, b"k", b""));
    get().await;
    join_all((0..8).map(|_| get())).await;
    assert!(host.most.load(SeqCst) <= 2);
}

#[tokio::test(start_paused = true)]
async fn stalled_subscribers_stay_within_the_limit_and_starve_nobody() {
    let (_engine, server) = server_with(MIB, limited(&SlowHost::default()));
    let mut stalled = Vec::new();
    for _ in 0..10 {
        stalled.push(Wire::subscribed(&server, 30_000).await);
    }
    until_idle().await;
    assert!((4 * MIB..6 * MIB).contains(&(server.stats().buffered_bytes as usize)));
    let mut reader = Wire::subscribed(&server, 30_000).await;
    let batch = timeout(Duration::from_secs(20), reader.receive()).await;
    assert!(batch.unwrap().len() > MIB);

    // Stalled subscribers that block no other connection are kept.
    sleep(Duration::from_secs(30)).await;
    assert!(stalled.iter().any(|wire| !wire.served.is_finished()));
    assert!(server.stats().buffered_bytes < 4 * MIB as u64);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_stops_half_way_gives_its_room_up() {
    let (_engine, server) = server_with(1, limited(&SlowHost::default()));
    let (mut stalled, value) = (Wire::to(&server), vec![0; 5 * MIB]);
    stalled
        .io
        .write_all(&bytes_of(set(&value))[..MIB])
        .await
        .unwrap();
    succeed(&server, set(&value)).await;
    assert!(stalled.served.await.unwrap().is_err());
}
