//! Replicas over the network.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use seqfeed::net::{Follower, FollowerConfig, Server, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    BoxError, Durability, DurabilityLevel, Edit, Engine, PartitionId, Role, RoleError, Seqno,
    Store, Topology, View, Writer,
};

use crate::causes::with_causes;
use crate::support::*;

#[test]
fn a_replica_catches_up_follows_and_counts_towards_a_majority() {
    run(async {
        let (source, replica) = (
            Node::new("a", Role::Active).await,
            Node::new("b", Role::Replica).await,
        );
        source.put_many(0..100);
        source
            .engine
            .set_topology(0, Topology::new(["a", "b"]).unwrap())
            .unwrap();
        replica.follow(&source.address).await;
        replica.until_equal_to(&source).await;
        let write = source.engine.prepare(
            0,
            Edit::put(b"sync", b"v"),
            DurabilityLevel::PersistOnMajority,
        );
        assert_eq!(write.unwrap().await, Ok(Seqno(27)));
        replica.until_equal_to(&source).await;
        let streams = source.server.stats().streams;
        assert_eq!(
            Vec::from_iter(
                streams
                    .iter()
                    .map(|stream| (&*stream.name, stream.lag_seqnos))
            ),
            [("b", 0); 4]
        );
    });
}

#[test]
fn a_replica_reconnects_after_every_cut_and_resumes_rather_than_starting_again() {
    run(async {
        let (source, replica) = (
            Node::new("a", Role::Active).await,
            Node::new("b", Role::Replica).await,
        );
        let proxy = Proxy::to(&source.address).await;
        source.put_many(0..1000);
        replica.follow(&proxy.address).await;
        replica.until_equal_to(&source).await;
        proxy.transcript.lock().unwrap().clear();
        for round in 1..4 {
            proxy.allowance.store(300 * usize::from(round), SeqCst);
            source.put_many(1000 * round..1000 * round + 40);
            until(|| {
                proxy.allowance.load(SeqCst) == 0 && replica.follower.sources()[0].problem.is_some()
            })
            .await;
            proxy.allowance.store(usize::MAX, SeqCst);
            replica.until_equal_to(&source).await;
        }
        assert_eq!(replica.follower.sources()[0].connections_made, 4);
        assert!(!String::from_utf8_lossy(&proxy.transcript.lock().unwrap()).contains("key999"));
    });
}

#[test]
fn a_replica_gives_up_what_a_restarted_source_has_lost() {
    run(async {
        let (source, replica) = (
            Node::new("a", Role::Active).await,
            Node::new("b", Role::Replica).await,
        );
        let proxy = Proxy::to(&source.address).await;
        replica.follow(&proxy.address).await;
        source.put(0, "kept", "");
        source.write(0, [Edit::put(b"lost", b"")], Durability::Buffered);
        replica.until_equal_to(&source).await;
        // A stopped node's port is free for anyone to take, so the proxy must not dial it.
        proxy.target.lock().unwrap().clear();
        let source = source.restarted("a").await;
        source.put(0, "new", "");
        *proxy.target.lock().unwrap() = source.address.clone();
        replica.until_equal_to(&source).await;
        assert_eq!(
            (replica.store.get(0, b"lost"), replica.state().len()),
            (None, 2)
        );
    });
}

#[test]
fn a_stream_comes_and_goes_with_the_roles_at_both_ends() {
    run(async {
        let (source, node) = (
            Node::new("a", Role::Active).await,
            Node::new("b", Role::Dead).await,
        );
        source.put_many(0..8);
        source.engine.set_role(1, Role::Dead).unwrap();
        (0..2).for_each(|partition| node.engine.set_role(partition, Role::Replica).unwrap());
        let refused = node.follower.follow(&source.address, 0..4).await;
        assert!(is_refused(&refused, &[2, 3], &RoleError::NotAReplica));
        assert!(node.follower.sources().is_empty());
        node.follower.follow(&source.address, 0..2).await.unwrap();
        let refused =
            |problem: &str| problem == "partition 1: the stream was refused with NOT_MY_VBUCKET";
        until(|| {
            node.state().len() == 2
                && node.follower.sources()[0]
                    .problem
                    .as_deref()
                    .is_some_and(refused)
        })
        .await;
        source.engine.set_role(1, Role::Active).unwrap();
        until(|| node.state().len() == 4 && node.follower.sources()[0].streaming == [0, 1]).await;
        (0..2).for_each(|partition| node.engine.set_role(partition, Role::Active).unwrap());
        until(|| source.server.stats().connections == 0).await;
    });
}

#[test]
fn a_partition_changes_its_source_only_if_the_host_remembers_that_and_to_a_stranger_only_afresh() {
    run(async {
        let (first, second) = (
            Node::new("a", Role::Active).await,
            Node::new("b", Role::Active).await,
        );
        let replica = Node::new("c", Role::Replica).await;
        let config = FollowerConfig::new("c")
            .remember(|_, partitions| (partitions != [2]).then_some(()).ok_or("disk full".into()));
        let follower = Follower::new(&replica.engine, config).unwrap();
        (0..3).for_each(|partition| first.put(partition, "key", "first"));
        (0..3).for_each(|partition| second.put(partition, "key", "second"));
        let values = || {
            [0, 1, 2].map(|partition| {
                String::from_utf8(replica.store.get(partition, b"key").unwrap_or_default()).unwrap()
            })
        };
        follower.follow(&first.address, 0..3).await.unwrap();
        until(|| values() == ["first"; 3]).await;
        let refused = follower.follow(&second.address, [2]).await.unwrap_err();
        assert_eq!(
            with_causes(&refused),
            "cannot change partition 2: disk full"
        );
        follower.follow(&second.address, [1]).await.unwrap();
        let is_refused = |source: &seqfeed::net::SourceStats| {
            source
                .problem
                .as_ref()
                .is_some_and(|problem| problem.starts_with("partition 1: it shares no history"))
        };
        until(|| follower.sources().iter().any(is_refused)).await;
        assert_eq!(values(), ["first"; 3]);
        follower.follow_afresh(&second.address, [1]).await.unwrap();
        until(|| values() == ["first", "second", "first"]).await;
        drop(follower);
        until(|| first.server.stats().connections + second.server.stats().connections == 0).await;
    });
}

#[test]
fn a_source_with_other_partitions_or_the_same_name_is_not_followed() {
    run(async {
        let other = Node::on(
            "a",
            MemoryStore::new(),
            config(Role::Active).partitions(8),
            |config| config,
        )
        .await;
        let (twin, replica) = (
            Node::new("b", Role::Active).await,
            Node::new("b", Role::Replica).await,
        );
        for (source, expected) in [
            (other, "has 4 partitions, and its source has 8"),
            (twin, "are both named \"b\""),
        ] {
            source.put(0, "key", "");
            replica.follow(&source.address).await;
            until(|| {
                replica.follower.sources()[0]
                    .problem
                    .as_ref()
                    .is_some_and(|problem| problem.contains(expected))
            })
            .await;
            assert!(replica.state().is_empty());
            replica.follow(&replica.address).await;
        }
    });
}

/// Notes the name of each thread that calls it.
#[derive(Clone, Default)]
struct Watched(MemoryStore, Arc<Mutex<BTreeSet<String>>>);

impl Watched {
    fn store(&self) -> &MemoryStore {
        self.1
            .lock()
            .unwrap()
            .insert(std::thread::current().name().unwrap().to_owned());
        &self.0
    }
}

impl Store for Watched {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.store().load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.store().save_state(states)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.store().sync()
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        self.store().view(partition)
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.store().purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.store().clear(partition)
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        self.store().writer()
    }
}

#[test]
fn only_the_engines_own_threads_call_the_store() {
    run(async {
        let (other, store) = (Node::new("a", Role::Active).await, Watched::default());
        let engine =
            Engine::open(store.clone(), config(Role::Replica).backfill_threads(1)).unwrap();
        store.1.lock().unwrap().clear();
        let (listener, address) = listen().await;
        tokio::spawn(
            Server::new(&engine, ServerConfig::new("b").allow_control())
                .unwrap()
                .serve(listener),
        );
        other.put_many(0..100);
        other
            .engine
            .set_topology(0, Topology::new(["a", "b"]).unwrap())
            .unwrap();
        let other = other.restarted("a").await;
        Follower::new(&engine, FollowerConfig::new("b"))
            .unwrap()
            .take_over(&other.address, [0], None)
            .await
            .unwrap();
        let third = Node::new("c", Role::Replica).await;
        third.follower.take_over(&address, [0], None).await.unwrap();
        assert_eq!(third.state().len(), 25);
        assert_eq!(
            Vec::from_iter(store.1.lock().unwrap().iter()),
            ["seqfeed-fill-0", "seqfeed-write"]
        );
    });
}
