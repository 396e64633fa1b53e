//! What becomes of a store's report of stale keys as its partition is deleted, promoted or followed.

use seqfeed::{Engine, Role};

use crate::link::Link;
use crate::node::*;
use crate::watched_store::WatchedStore;

fn follows_without_a_rollback(source: &Engine, replica: &Engine) -> bool {
    let mut link = Link::between(source, replica, "b");
    link.converge();
    link.rollbacks.is_empty()
}

#[test]
fn a_deletion_forgets_the_stale_keys_and_any_late_report() {
    let (source, (store, replica)) = (Node::new(Role::Active), WatchedStore::open(Role::Replica));
    put(&source.feed, 0..10, "shared");
    store.report_stale_key();
    assert!(!follows_without_a_rollback(source.feed.engine(), &replica));
    store.report_stale_key();
    replica.delete_partition(0).unwrap();
    store.report_stale_key();
    replica.create_partition(0).unwrap();
    assert!(follows_without_a_rollback(source.feed.engine(), &replica));
}

#[test]
fn a_report_that_comes_after_a_promotion_is_ignored() {
    let ((store, old), new) = (WatchedStore::open(Role::Active), Node::new(Role::Replica));
    Link::between(&old, new.feed.engine(), "b").converge();
    store.report_stale_key();
    old.set_role(0, Role::Replica).unwrap();
    new.feed.engine().set_role(0, Role::Active).unwrap();
    assert!(follows_without_a_rollback(new.feed.engine(), &old));
}

#[test]
fn a_partition_is_created_and_reopened_under_the_writer() {
    let (store, engine) = WatchedStore::open(Role::Active);
    engine.delete_partition(0).unwrap();
    store.take_saves();
    engine.create_partition(0).unwrap();
    engine.fence_partition(0, "a test").unwrap();
    engine.reopen_partition(0).unwrap();
    assert_eq!(store.take_saves(), [true, true]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg(feature = "net")]
async fn a_follower_adds_the_stream_again_after_stale_keys() {
    use seqfeed::net::{Follower, FollowerConfig, Server, ServerConfig};

    let (source, (store, replica)) = (Node::new(Role::Active), WatchedStore::open(Role::Replica));
    let server = Server::new(source.feed.engine(), ServerConfig::new("a")).unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(server.clone().serve(listener));
    let follower = Follower::new(&replica, FollowerConfig::new("b")).unwrap();
    follower.follow(&address, [0]).await.unwrap();
    let replicate = |value| {
        let high = put(&source.feed, 0..10, value);
        until(|| replica.partition(0).unwrap().info().durable_seqno == high);
    };
    replicate("shared");
    store.take_saves();
    store.report_stale_key();
    // Only a new stream rolls the replica back, which saves its state.
    until(|| !store.take_saves().is_empty());
    replicate("later");
}
