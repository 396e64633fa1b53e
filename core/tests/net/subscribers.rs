//! Named subscribers over the network, and between nodes.

use seqfeed::dcp::Status;
use seqfeed::net::{ClientConfig, Error, RemoteSubscription};
use seqfeed::{
    Durability, Edit, Event, MAX_SUBSCRIBERS, Request, Role, Seqno, SubscribeError,
    SubscriberError, Topology,
};

use crate::support::*;

async fn connect(node: &Node, request: Request) -> Result<RemoteSubscription, Error> {
    RemoteSubscription::connect_as(&node.address, &ClientConfig::new(), "index", request).await
}

fn status<T>(outcome: Result<T, Error>) -> Option<Status> {
    match outcome {
        Err(Error::Refused { status, .. }) => Some(status),
        _ => None,
    }
}

/// Reads and acknowledges all that there is, and returns how many changes that was.
async fn catch_up(node: &Node) -> usize {
    let mut feed = connect(node, Request::from_start().until_now())
        .await
        .unwrap();
    let mut changes = 0;
    while let Some(Event::Batch(batch)) = feed.recv().await.unwrap() {
        changes += batch.changes().count();
        feed.acknowledge(batch.position().clone()).unwrap();
    }
    feed.close().await.unwrap();
    changes
}

async fn pair() -> (Node, Node) {
    let a = Node::new("a", Role::Active).await;
    let b = Node::new("b", Role::Replica).await;
    a.put_many(0..8);
    b.follow(&a.address).await;
    b.until_equal_to(&a).await;
    (a, b)
}

#[test]
fn a_remote_reader_resumes_by_name_and_holds_it_only_while_it_is_connected() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        node.put_many(0..8);
        let mut feed = connect(&node, Request::from_start()).await.unwrap();
        assert!(feed.has_new_name());
        let second = connect(&node, Request::from_start()).await;
        assert_eq!(status(second), Some(Status::KEY_EEXISTS));
        let ahead = node.engine.subscribe(Request::from_now()).unwrap();
        let refused = feed.acknowledge(ahead.positions());
        assert!(matches!(
            refused,
            Err(Error::Subscriber(SubscriberError::NotDelivered(0)))
        ));
        drop(feed);
        until(|| !node.engine.subscribers()[0].is_in_use).await;

        assert_eq!(catch_up(&node).await, 8);
        node.put_many(8..11);
        let node = node.restarted("a").await;
        assert_eq!(catch_up(&node).await, 3);
        let mut client = node.client().await;
        assert_eq!(
            client.subscribers().await.unwrap(),
            node.engine.subscribers()
        );
        client.drop_subscriber("index").await.unwrap();
        let again = client.drop_subscriber("index").await;
        assert_eq!(status(again), Some(Status::KEY_ENOENT));
    });
}

#[test]
fn a_replica_holds_its_purge_for_a_name_and_rolls_it_back_once_promoted_with_no_topology() {
    run(async {
        let (a, b) = pair().await;
        assert_eq!(catch_up(&a).await, 8);
        a.write(0, [Edit::delete(b"key0")], Durability::Synced);
        until(|| b.info(0).durable_seqno == Seqno(3)).await;
        until(|| b.engine.subscribers() == a.engine.subscribers()).await;
        assert_eq!(b.engine.purge(0, Seqno::MAX).unwrap(), Seqno::ZERO);
        let on_replica = connect(&b, Request::from_start()).await;
        assert_eq!(status(on_replica), Some(Status::NOT_STORED));

        drop(a);
        (0..PARTITIONS).for_each(|id| b.engine.set_role(id, Role::Active).unwrap());
        let mut feed = connect(&b, Request::from_start().until_now())
            .await
            .unwrap();
        let (mut rollbacks, mut changes) = (0, 0);
        while let Some(event) = feed.recv().await.unwrap() {
            match event {
                Event::Rollback(rollback) => {
                    rollbacks += 1;
                    feed.resume(rollback.start_over()).unwrap();
                }
                Event::Batch(batch) => {
                    changes += batch.changes().filter(|it| it.seqno() == Seqno(3)).count();
                    feed.acknowledge(batch.position().clone()).unwrap();
                }
                _ => {}
            }
        }
        feed.close().await.unwrap();
        assert_eq!((rollbacks, changes), (PARTITIONS, 1));
        assert_eq!(catch_up(&b).await, 0);
        assert_eq!(b.engine.purge(0, Seqno::MAX).unwrap(), Seqno(3));
    });
}

fn set_topology(node: &Node, names: &[&str]) {
    let topology = Topology::new(names.iter().copied()).unwrap();
    (0..PARTITIONS).for_each(|id| node.engine.set_topology(id, topology.clone()).unwrap());
}

#[test]
fn with_a_topology_a_name_resumes_on_the_promoted_replica_which_has_all_that_it_was_given() {
    run(async {
        let (a, b) = pair().await;
        set_topology(&a, &["a", "b"]);
        let mut feed = connect(&a, Request::from_now()).await.unwrap();
        assert_eq!(b.engine.subscribers().len(), 1);
        a.put_many(8..12);
        for _ in 0..4 {
            let Some(Event::Batch(batch)) = feed.recv().await.unwrap() else {
                panic!("each partition has one change");
            };
            assert!(b.info(batch.partition()).durable_seqno >= batch.position().seqno());
        }
        drop((feed, a));
        b.client().await.promote(0..PARTITIONS, &[]).await.unwrap();
        assert_eq!(catch_up(&b).await, 4);
    });
}

#[test]
fn a_name_cannot_start_from_now_without_a_majority() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        set_topology(&node, &["a", "b"]);
        let refused = connect(&node, Request::from_now()).await;
        assert_eq!(status(refused), Some(Status::ETMPFAIL));
        assert_eq!(node.engine.subscribers(), []);
    });
}

#[test]
fn a_move_takes_the_last_acknowledgement_along_and_ends_the_streams_of_the_old_node() {
    run(async {
        let (a, b) = pair().await;
        let mut old = connect(&a, Request::from_start()).await.unwrap();
        while old.positions().iter().any(|at| at.seqno() < Seqno(2)) {
            old.recv().await.unwrap();
        }
        old.acknowledge(old.positions()).unwrap();
        until(|| a.engine.subscribers()[0].lag_seqnos == 0).await;
        let moved = b.follower.take_over(&a.address, 0..PARTITIONS, None);
        moved.await.unwrap();
        assert_eq!(catch_up(&b).await, 0);
        assert!(matches!(old.recv().await, Err(Error::Recv(_))));
        old.acknowledge(old.positions()).unwrap();
        assert_eq!(status(old.close().await), Some(Status::NOT_STORED));
    });
}

#[test]
fn a_drop_is_done_once_the_replicas_have_saved_it_and_is_refused_while_one_is_absent() {
    run(async {
        let (a, b) = pair().await;
        catch_up(&a).await;
        until(|| b.engine.subscribers() == a.engine.subscribers()).await;
        let set = |nodes: &[&str]| {
            let topology = Topology::new(nodes.iter().copied()).unwrap();
            a.engine.set_topology(1, topology).unwrap();
        };
        set(&["a", "b", "c"]);
        let refused = a.engine.drop_subscriber("index");
        assert!(matches!(refused, Err(SubscriberError::ReplicaAbsent(name)) if name == "c"));
        assert_eq!(a.engine.subscribers()[0].acknowledged.len(), 4);

        set(&["a", "b"]);
        a.engine.drop_subscriber("index").unwrap().await.unwrap();
        assert_eq!(b.restarted("b").await.engine.subscribers(), []);
    });
}

#[test]
fn a_client_drops_a_name_only_where_the_server_allows_that() {
    run(async {
        for (is_allowed, refusal) in [(false, Some(Status::EACCESS)), (true, None)] {
            let node = Node::with(|server| match is_allowed {
                true => server.allow_subscriber_drops(),
                false => server,
            })
            .await;
            catch_up(&node).await;
            let dropped = node.client().await.drop_subscriber("index").await;
            assert_eq!(status(dropped), refusal);
            assert_eq!(node.engine.subscribers().is_empty(), is_allowed);
        }
    });
}

#[test]
fn a_name_from_a_source_cannot_be_one_too_many_in_an_active_partition() {
    run(async {
        let a = Node::new("a", Role::Active).await;
        let b = Node::new("b", Role::Replica).await;
        let subscribe = |node: &Node, name: &str, partition| {
            (node.engine).subscribe_as(name, Request::from_start().partitions([partition]))
        };
        b.engine.set_role(0, Role::Active).unwrap();
        (0..MAX_SUBSCRIBERS)
            .for_each(|number| drop(subscribe(&b, &number.to_string(), 0).unwrap()));
        subscribe(&a, "x", 1).unwrap();
        b.follower.follow(&a.address, [1]).await.unwrap();
        until(|| b.engine.subscribers().len() > MAX_SUBSCRIBERS).await;
        let refused = subscribe(&b, "x", 0);
        assert!(matches!(
            refused,
            Err(SubscribeError::Name(SubscriberError::TooMany))
        ));
    });
}

#[test]
fn a_reader_keeps_its_data_when_the_active_copy_is_deleted_and_a_replica_lives_on() {
    run(async {
        let (a, _b) = pair().await;
        catch_up(&a).await;
        let mut feed = connect(&a, Request::from_start()).await.unwrap();
        a.engine.delete_partition(0).unwrap();
        assert!(matches!(feed.recv().await, Err(Error::Recv(_))));
    });
}
