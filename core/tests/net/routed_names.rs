//! A `ClusterSubscription` with a name, which must never be ahead of what its reader has acknowledged.

use std::sync::atomic::Ordering::SeqCst;

use seqfeed::net::{ClusterClient, ClusterSubscription, RemoteSubscription, RoutingConfig};
use seqfeed::{Event, Positions, Request, Role};

use crate::routed_feeds::{Reader, move_to, pair};
use crate::support::*;

async fn connect(routing: &RoutingConfig, request: Request) -> ClusterSubscription {
    let feed = ClusterSubscription::connect_as(routing, "index", request);
    feed.await.unwrap()
}

/// Reads under the name until now, and acknowledges nothing.
async fn catch_up(routing: &RoutingConfig) -> Reader {
    let mut feed = connect(routing, Request::from_start().until_now()).await;
    let mut reader = Reader::default();
    while let Some(event) = feed.recv().await.unwrap() {
        reader.apply(&mut feed, event);
    }
    feed.close().await.unwrap();
    reader
}

#[test]
fn a_move_acknowledges_nothing_for_the_reader() {
    run(async {
        let (a, b) = pair().await;
        let routing = RoutingConfig::new([&a.address, &b.address]);
        let (mut feed, mut reader) = (
            connect(&routing, Request::from_start()).await,
            Reader::default(),
        );
        assert!(feed.has_new_name());
        reader.until_equal_to(&mut feed, &a).await;
        feed.acknowledge(feed.positions()).unwrap();
        a.put_many(8..12);
        reader.until_equal_to(&mut feed, &a).await;
        move_to(&b, &a, [0, 1]).await;
        b.put(0, "moved", "v");
        b.put(1, "moved", "v");
        a.put(2, "stayed", "v");
        reader
            .until(&mut feed, |reader, _| reader.changes == 15)
            .await;
        feed.close().await.unwrap();
        let again = catch_up(&routing).await;
        assert!((8..12).all(|n| again.state.contains_key(&(n % 4, format!("key{n}").into()))));
        assert_eq!(again.changes, 7);
    });
}

#[test]
fn a_close_saves_an_acknowledgement_whose_partition_has_moved() {
    run(async {
        let (a, b) = pair().await;
        let routing = RoutingConfig::new([&a.address, &b.address]);
        let (mut feed, mut reader) = (
            connect(&routing, Request::from_start()).await,
            Reader::default(),
        );
        reader.until_equal_to(&mut feed, &a).await;
        move_to(&b, &a, [0, 1]).await;
        feed.acknowledge(feed.positions()).unwrap();
        feed.close().await.unwrap();
        assert_eq!(catch_up(&routing).await.changes, 0);

        b.put(0, "more", "v");
        a.until_equal_to(&b).await;
        let mut cluster = ClusterClient::connect(&routing).await.unwrap();
        let listed = cluster.subscribers().await.unwrap();
        assert_eq!(
            (
                listed.len(),
                listed[0].acknowledged.len(),
                listed[0].lag_seqnos
            ),
            (1, 4, 1)
        );
        cluster.drop_subscriber("index").await.unwrap();
        assert!(a.engine.subscribers().is_empty() && b.engine.subscribers().is_empty());
        assert!(cluster.drop_subscriber("index").await.is_err());
    });
}

#[test]
fn a_new_name_starts_from_now_on_every_node_and_an_old_one_on_none() {
    run(async {
        let (a, b) = pair().await;
        move_to(&b, &a, [0, 1]).await;
        let routing = RoutingConfig::new([&a.address, &b.address]);
        let feed = connect(&routing, Request::from_now().partitions([0, 2])).await;
        assert!(feed.has_new_name());
        feed.close().await.unwrap();
        let feed = connect(&routing, Request::from_now()).await;
        let seqnos = Vec::from_iter(feed.positions().iter().map(|at| at.seqno().0));
        assert_eq!((feed.has_new_name(), seqnos), (false, vec![2, 0, 2, 0]));
    });
}

#[test]
fn a_rollback_stays_owed_across_a_new_connection_until_it_is_acknowledged() {
    run(async {
        let (node, other) = (
            Node::new("a", Role::Active).await,
            Node::new("x", Role::Active).await,
        );
        node.put_many(0..8);
        other.put(0, "elsewhere", "v");
        let foreign = other.engine.subscribe(Request::from_now().partitions([0]));
        let foreign: Positions = foreign.unwrap().positions();
        let proxy = Proxy::to(&node.address).await;
        let routing = RoutingConfig::new([&proxy.address]);
        let (mut feed, mut reader) = (connect(&routing, foreign.into()).await, Reader::default());
        reader.until_equal_to(&mut feed, &node).await;
        proxy.allowance.store(0, SeqCst);
        node.put(0, "during", "v");
        reader
            .until(&mut feed, |_, feed| feed.address_of(0).is_none())
            .await;
        proxy.allowance.store(usize::MAX, SeqCst);
        reader.until_equal_to(&mut feed, &node).await;
        assert_eq!(reader.rollbacks, [0, 0]);
        feed.close().await.unwrap();
        assert_eq!(catch_up(&routing).await.rollbacks, [0]);
    });
}

#[test]
fn a_name_that_is_held_is_waited_for_only_by_a_feed_that_reconnects() {
    run(async {
        let (a, b) = pair().await;
        let config = Default::default();
        let holder =
            RemoteSubscription::connect_as(&a.address, &config, "index", Request::from_start());
        let holder = std::sync::Mutex::new(Some(holder.await.unwrap()));
        let routing = RoutingConfig::new([&a.address, &b.address]);
        let once = routing.clone().reconnect(false);
        let refused = ClusterSubscription::connect_as(&once, "index", Request::from_start()).await;
        assert!(refused.unwrap_err().to_string().contains("another reader"));

        let routing = routing.on_notice(move |_| drop(holder.lock().unwrap().take()));
        let mut feed = connect(&routing, Request::from_start()).await;
        assert!(matches!(feed.recv().await, Ok(Some(Event::Batch(_)))));
    });
}
