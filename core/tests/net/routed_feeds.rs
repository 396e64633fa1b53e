//! A `ClusterSubscription` through cuts, moves and failovers.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use seqfeed::dcp::Status;
use seqfeed::net::{
    ClientConfig, ClusterSubscription, Credentials, Error, RemoteSubscription, RoutingConfig,
    ServerConfig,
};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Event, RecvError, Request, Role};

use crate::coordinated::Coordinated;
use crate::support::*;

#[derive(Default)]
pub struct Reader {
    pub state: BTreeMap<(u16, Vec<u8>), Vec<u8>>,
    pub changes: usize,
    pub rollbacks: Vec<u16>,
    pub ends: usize,
}

impl Reader {
    pub fn apply(&mut self, feed: &mut ClusterSubscription, event: Event) {
        match event {
            Event::Batch(batch) => {
                assert_eq!(self.ends, 0, "a batch came after an end");
                for change in batch.changes() {
                    let key = (batch.partition(), change.key().to_vec());
                    self.state.insert(key, change.value().to_vec());
                    self.changes += 1;
                }
            }
            Event::Rollback(rollback) => {
                self.state.retain(|(id, _), _| *id != rollback.partition());
                self.rollbacks.push(rollback.partition());
                feed.resume(rollback.start_over()).unwrap();
            }
            Event::End(_) => self.ends += 1,
            other => panic!("{other:?}"),
        }
    }

    /// Drops most of its reads half way, which must lose nothing.
    pub async fn until(
        &mut self,
        feed: &mut ClusterSubscription,
        is_met: impl Fn(&Self, &ClusterSubscription) -> bool,
    ) {
        while !is_met(self, feed) {
            if let Ok(next) = tokio::time::timeout(Duration::from_millis(1), feed.recv()).await {
                self.apply(feed, next.unwrap().unwrap());
            }
        }
    }

    pub async fn until_equal_to(&mut self, feed: &mut ClusterSubscription, node: &Node) {
        self.until(feed, |reader, _| reader.state == node.state())
            .await;
    }
}

/// Returns an active node with eight keys, and its replica.
pub async fn pair() -> (Node, Node) {
    let (a, b) = (
        Node::new("a", Role::Active).await,
        Node::new("b", Role::Replica).await,
    );
    a.put_many(0..8);
    b.follow(&a.address).await;
    b.until_equal_to(&a).await;
    (a, b)
}

pub async fn move_to(to: &Node, from: &Node, partitions: impl IntoIterator<Item = u16>) {
    let moved = to
        .follower
        .take_over(&from.address, partitions, Some(&to.address));
    moved.await.unwrap();
}

async fn connect(routing: &RoutingConfig, request: Request) -> ClusterSubscription {
    ClusterSubscription::connect(routing, request)
        .await
        .unwrap()
}

#[test]
fn a_feed_that_is_cut_again_and_again_gets_each_change_once() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        node.put_many(0..2000);
        let proxy = Proxy::to(&node.address).await;
        let routing = RoutingConfig::new([&proxy.address]);
        let mut feed = connect(&routing, Request::from_start()).await;
        let mut reader = Reader::default();
        for round in 0..5 {
            proxy.allowance.store(1000 + 7001 * round, SeqCst);
            node.put_many(2000 + 400 * round as u16..2400 + 400 * round as u16);
            reader
                .until(&mut feed, |_, feed| feed.address_of(0).is_none())
                .await;
            proxy.allowance.store(usize::MAX, SeqCst);
            reader
                .until(&mut feed, |_, feed| feed.address_of(0).is_some())
                .await;
        }
        reader.until_equal_to(&mut feed, &node).await;
        assert_eq!((reader.changes, reader.rollbacks.len()), (4000, 0));
    });
}

#[test]
fn a_feed_from_now_misses_nothing_of_an_outage_and_reports_it_once() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        node.put_many(0..8);
        let (proxy, notices) = (
            Proxy::to(&node.address).await,
            Arc::new(Mutex::new(Vec::new())),
        );
        let noted = Arc::clone(&notices);
        let routing = RoutingConfig::new([&proxy.address])
            .on_notice(move |notice| noted.lock().unwrap().push(notice.to_string()));
        let (mut feed, mut reader) = (
            connect(&routing, Request::from_now()).await,
            Reader::default(),
        );
        proxy.allowance.store(0, SeqCst);
        node.put_many(8..12);
        reader
            .until(&mut feed, |_, feed| feed.address_of(0).is_none())
            .await;
        node.put_many(12..16);
        proxy.allowance.store(usize::MAX, SeqCst);
        let is_over =
            |reader: &Reader, _: &_| reader.changes >= 8 && notices.lock().unwrap().len() > 1;
        reader.until(&mut feed, is_over).await;
        assert!(reader.changes == 8 && !reader.state.contains_key(&(0, b"key0".into())));
        let notices = notices.lock().unwrap();
        assert!(notices[0].starts_with(&format!("lost {}: ", proxy.address)));
        assert_eq!(notices[1..], [format!("regained {}", proxy.address)]);
    });
}

#[test]
fn a_feed_until_now_reads_every_node_and_ends_after_its_last_batch() {
    run(async {
        let (a, b) = pair().await;
        move_to(&b, &a, [1, 2]).await;
        b.put(1, "moved", "v");
        // The address of one node leads to the other, which it follows.
        let routing = RoutingConfig::new([&a.address]);
        let mut feed = connect(&routing, Request::from_start().until_now()).await;
        assert_eq!(
            [0, 1].map(|id| feed.address_of(id).unwrap()),
            [&a.address, &b.address]
        );
        let mut reader = Reader::default();
        while let Some(event) = feed.recv().await.unwrap() {
            reader.apply(&mut feed, event);
        }
        assert_eq!((reader.state, reader.ends), (b.state(), 4));
    });
}

#[test]
fn a_failover_is_a_rollback_that_stays_owed_until_it_is_answered() {
    run(async {
        let (a, b) = (
            Node::new("a", Role::Active).await,
            Node::new("b", Role::Replica).await,
        );
        let (to_a, to_b) = (Proxy::to(&a.address).await, Proxy::to(&b.address).await);
        a.put_many(0..8);
        b.follow(&to_a.address).await;
        b.until_equal_to(&a).await;
        let routing = RoutingConfig::new([&a.address, &to_b.address]);
        let (mut feed, mut reader) = (
            connect(&routing, Request::from_start()).await,
            Reader::default(),
        );
        drop(to_a);
        until(|| {
            b.follower
                .sources()
                .iter()
                .all(|source| source.streaming.is_empty())
        })
        .await;
        a.put(0, "lost", "v");
        reader.until_equal_to(&mut feed, &a).await;

        // The old node stays up and active, in a lower term.
        b.client()
            .await
            .promote_accepting_loss(0..PARTITIONS)
            .await
            .unwrap();
        let rollback = loop {
            match feed.recv().await.unwrap().unwrap() {
                Event::Rollback(rollback) => break rollback,
                other => reader.apply(&mut feed, other),
            }
        };
        to_b.allowance.store(0, SeqCst);
        assert!(matches!(
            feed.recv().await,
            Err(Error::Recv(RecvError::MustResume(_)))
        ));
        reader.apply(&mut feed, Event::Rollback(rollback));
        reader
            .until(&mut feed, |_, feed| feed.address_of(0).is_none())
            .await;
        to_b.allowance.store(usize::MAX, SeqCst);
        b.put(1, "new", "v");
        reader.until_equal_to(&mut feed, &b).await;
        assert_eq!(reader.rollbacks, [0]);
    });
}

#[test]
fn a_newer_map_from_another_node_takes_a_reader_off_a_stale_one() {
    run(async {
        let (a, b) = pair().await;
        let [stale, fresh] = [&a, &b].map(|node| Coordinated::to("c", &node.address));
        // This node accepts, and never answers.
        let (_frozen, frozen) = listen().await;
        let nodes = [&*stale.address, &fresh.address, &frozen];
        let routing = RoutingConfig::new([&frozen, &stale.address]).reconnect(false);
        let connecting =
            tokio::spawn(async move { connect(&routing, Request::from_start()).await });
        fresh.set_map(1, &nodes, &[0; 4]);
        stale.set_map(1, &nodes, &[0; 4]);
        let (mut feed, mut reader) = (connecting.await.unwrap(), Reader::default());
        reader.until_equal_to(&mut feed, &a).await;

        (0..PARTITIONS).for_each(|id| b.engine.set_role(id, Role::Active).unwrap());
        b.put_many(8..12);
        fresh.set_map(2, &nodes, &[1; 4]);
        reader.until_equal_to(&mut feed, &b).await;
        assert_eq!(
            (reader.changes, feed.address_of(3)),
            (12, Some(&*fresh.address))
        );
    });
}

#[test]
fn a_feed_that_does_not_reconnect_follows_a_move_and_ends_with_its_node() {
    run(async {
        let (a, b) = pair().await;
        let routing = RoutingConfig::new([&a.address, &b.address]).reconnect(false);
        let (mut feed, mut reader) = (
            connect(&routing, Request::from_start()).await,
            Reader::default(),
        );
        move_to(&b, &a, 0..PARTITIONS).await;
        let is_moved = |feed: &ClusterSubscription, id| feed.address_of(id) == Some(&b.address);
        reader
            .until(&mut feed, |_, feed| {
                (0..PARTITIONS).all(|id| is_moved(feed, id))
            })
            .await;
        drop(a);
        b.put_many(8..12);
        reader.until_equal_to(&mut feed, &b).await;
        drop(b);
        while let Ok(event) = feed.recv().await {
            assert!(matches!(event, Some(Event::Batch(_))));
        }
        assert!(matches!(feed.recv().await, Err(Error::Closed)));
        assert_eq!(reader.changes, 12);
    });
}

#[test]
fn what_no_retry_can_cure_is_an_error() {
    run(async {
        let (a, other) = (
            Node::new("a", Role::Active).await,
            Node::new("x", Role::Active).await,
        );
        let small = Node::on("s", MemoryStore::new(), Config::new().partitions(2), |it| {
            it
        })
        .await;
        let locked = Node::with(|it: ServerConfig| it.user(Credentials::new("u", "right"))).await;
        let [first, second] = ["one", "two"].map(|name| {
            let proxy = Coordinated::to(name, &a.address);
            proxy.set_map(1, &[&proxy.address], &[0; 4]);
            proxy
        });
        a.put(0, "k", "v");
        other.put(0, "k", "v");
        let to = |addresses: &[&str]| RoutingConfig::new(addresses.iter().copied());
        let (wrong, all) = (
            ClientConfig::new().user(Credentials::new("u", "wrong")),
            Request::from_start,
        );
        for (routing, request, expected) in [
            (to(&[]), all(), "1 to 256 addresses"),
            (to(&[&a.address, ""]), all(), "HOST:PORT"),
            (
                to(&[&a.address, &small.address]),
                all(),
                "partition count of 2",
            ),
            (
                to(&[&a.address, &other.address]),
                all(),
                "different histories",
            ),
            (to(&[&first.address, &second.address]), all(), "\"two\""),
            (
                to(&[&locked.address]).client(wrong),
                all(),
                "password is wrong",
            ),
            (to(&[&a.address]), all().partitions([4]), "no partition 4"),
            (to(&[&a.address]), all().every_version(), "newest version"),
        ] {
            let refused = ClusterSubscription::connect(&routing, request).await;
            let message = refused.unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    });
}

#[test]
fn a_node_that_is_full_or_closing_refuses_for_now_and_a_first_connection_waits() {
    run(async {
        let config = config(Role::Active).max_subscriptions(1);
        let node = Node::on("a", MemoryStore::new(), config, |it| it).await;
        let is_refused_for_now = async || {
            let (config, all) = (ClientConfig::new(), Request::from_start());
            let refused = RemoteSubscription::connect(&node.address, &config, all).await;
            matches!(
                refused,
                Err(Error::Refused {
                    status: Status::ETMPFAIL,
                    ..
                })
            )
        };
        node.put_many(0..4);
        let other = Mutex::new(Some(node.engine.subscribe(Request::from_start()).unwrap()));
        assert!(is_refused_for_now().await);
        let routing = RoutingConfig::new([&node.address])
            .on_notice(move |_| drop(other.lock().unwrap().take()));
        let mut feed = connect(&routing, Request::from_start()).await;
        Reader::default().until_equal_to(&mut feed, &node).await;
        drop(feed);
        node.engine.close();
        assert!(is_refused_for_now().await);
    });
}
