//! A `ClusterSubscription` with a name, which must never be ahead of what its reader has acknowledged.

use std::sync::atomic::Ordering::SeqCst;

use seqfeed::net::{ClusterClient, ClusterSubscription, RemoteSubscription, RoutingConfig};
use seqfeed::{Event, Positions, Request, Role, Seqno, Topology};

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
        assert_eq!(reader.rollbacks, [0]);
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

/// Cuts the feed's connection, and returns once the node has freed the name.
async fn cut(proxy: &Proxy, node: &Node, feed: &mut ClusterSubscription, reader: &mut Reader) {
    proxy.allowance.store(0, SeqCst);
    node.put(0, "during", "v");
    reader
        .until(feed, |_, feed| feed.address_of(0).is_none())
        .await;
    until(|| !node.engine.subscribers()[0].is_in_use).await;
}

#[test]
fn a_new_connection_never_saves_what_the_reader_has_only_received() {
    run(async {
        for is_dropped in [false, true] {
            let node = Node::new("a", Role::Active).await;
            node.put_many(0..8);
            let proxy = Proxy::to(&node.address).await;
            let routing = RoutingConfig::new([&proxy.address]);
            let mut feed = connect(&routing, Request::from_start()).await;
            let mut reader = Reader::default();
            reader.until_equal_to(&mut feed, &node).await;
            cut(&proxy, &node, &mut feed, &mut reader).await;
            if is_dropped {
                node.engine.drop_subscriber("index").unwrap().await.unwrap();
            }
            proxy.allowance.store(usize::MAX, SeqCst);
            reader.until_equal_to(&mut feed, &node).await;
            assert_eq!((reader.changes, reader.rollbacks.len()), (9, 0));

            let node = node.restarted("a").await;
            let again = catch_up(&RoutingConfig::new([&node.address])).await;
            assert_eq!(again.state, node.state());
            assert_eq!(again.rollbacks.len(), if is_dropped { 4 } else { 0 });
        }
    });
}

/// Returns an active node with eight keys, and a replica that has those and will get nothing more.
async fn separated_pair() -> (Node, Node) {
    let a = Node::new("a", Role::Active).await;
    let b = Node::new("b", Role::Replica).await;
    let link = Proxy::to(&a.address).await;
    a.put_many(0..8);
    b.follow(&link.address).await;
    b.until_equal_to(&a).await;
    drop(link);
    until(|| (b.follower.sources().iter()).all(|source| source.streaming.is_empty())).await;
    (a, b)
}

async fn promote(node: &Node) {
    let mut client = node.client().await;
    client.promote_accepting_loss(0..PARTITIONS).await.unwrap();
}

#[test]
fn a_failover_takes_back_what_an_earlier_run_got_past_the_position_of_this_one() {
    run(async {
        let (a, b) = separated_pair().await;
        let routing = RoutingConfig::new([&a.address, &b.address]);
        let mut feed = connect(&routing, Request::from_start()).await;
        let mut reader = Reader::default();
        reader.until_equal_to(&mut feed, &a).await;
        feed.acknowledge(feed.positions()).unwrap();
        a.put(0, "lost", "v");
        reader.until_equal_to(&mut feed, &a).await;
        feed.close().await.unwrap();

        // With no majority, the old node gives the second run nothing.
        a.engine
            .set_topology(0, Topology::new(["a", "b"]).unwrap())
            .unwrap();
        let mut feed = connect(&routing, Request::from_start()).await;
        assert_eq!(feed.position(0).unwrap().seqno(), Seqno(2));
        promote(&b).await;
        b.put(0, "new", "v");
        let has = |reader: &Reader, key: &str| reader.state.contains_key(&(0, key.into()));
        reader
            .until(&mut feed, |reader, _| has(reader, "new"))
            .await;
        assert!(has(&reader, "key0") && !has(&reader, "lost"));
    });
}

#[test]
fn a_reader_that_knows_what_it_holds_goes_on_after_a_promotion_that_has_lost_its_name() {
    run(async {
        let (a, b) = separated_pair().await;
        let routing = RoutingConfig::new([&a.address, &b.address]);
        let mut feed = connect(&routing, Request::from_start()).await;
        let mut reader = Reader::default();
        reader.until_equal_to(&mut feed, &a).await;
        feed.acknowledge(feed.position(1).unwrap().clone()).unwrap();
        promote(&b).await;
        b.put_many(8..12);
        reader.until_equal_to(&mut feed, &b).await;
        assert_eq!((reader.changes, reader.rollbacks.len()), (12, 0));
        feed.close().await.unwrap();

        let name = b.engine.subscribers().remove(0);
        assert_eq!(
            (name.acknowledged[&1], name.lost_partitions),
            (Seqno(2), vec![0, 2, 3])
        );
    });
}

#[test]
fn a_name_from_now_that_a_promotion_has_lost_does_not_skip_to_a_later_now() {
    run(async {
        let (a, b) = separated_pair().await;
        let routing = RoutingConfig::new([&a.address, &b.address]);
        connect(&routing, Request::from_now())
            .await
            .close()
            .await
            .unwrap();
        promote(&b).await;
        b.put(0, "while away", "v");
        let routing = RoutingConfig::new([&b.address]);
        let mut feed = connect(&routing, Request::from_now().until_now()).await;
        let mut reader = Reader::default();
        while let Some(event) = feed.recv().await.unwrap() {
            reader.apply(&mut feed, event);
        }
        assert_eq!((reader.state, reader.rollbacks.len()), (b.state(), 4));
    });
}
