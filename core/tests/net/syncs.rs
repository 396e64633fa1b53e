//! How often a change to all of 1,024 partitions waits for the disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use seqfeed::net::{Client, ClientConfig, Node};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    BoxError, Config, Durability, Edit, Engine, PartitionId, Role, Seqno, Store, Topology, View,
    Writer,
};

use crate::support::{run, until};

const PARTITIONS: u16 = 1024;
/// The command moves this many partitions with one admin request.
const MOVED_AT_ONCE: usize = 128;

#[derive(Clone, Default)]
struct Counting(MemoryStore, Arc<AtomicUsize>);

impl Store for Counting {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.0.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.1.fetch_add(1, SeqCst);
        self.0.save_state(states)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.1.fetch_add(1, SeqCst);
        self.0.sync()
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        self.0.view(partition)
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.0.purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.0.clear(partition)
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        self.0.writer()
    }
}

struct Counted {
    store: Counting,
    node: Node,
    engine: Engine,
    address: String,
}

impl Counted {
    async fn start(name: &str, source: Option<&Self>) -> Self {
        let (store, role) = (
            Counting::default(),
            source.map_or(Role::Active, |_| Role::Replica),
        );
        let engine = Engine::open(
            store.clone(),
            Config::new().partitions(PARTITIONS).role(role),
        )
        .unwrap();
        let builder = Node::builder(&engine, name, "127.0.0.1:0");
        let builder = source
            .iter()
            .fold(builder, |it, source| it.replica_of(&source.address));
        let node = builder.start().await.unwrap();
        let address = node.local_addr().to_string();
        Self {
            store,
            node,
            engine,
            address,
        }
    }

    async fn client(&self) -> Client {
        Client::connect(&self.address, &ClientConfig::new())
            .await
            .unwrap()
    }

    fn write_to_each_partition(&self, key: &str) {
        for id in 0..PARTITIONS {
            let (partition, edits) = (
                self.engine.partition(id).unwrap(),
                [Edit::put(key.as_bytes(), b"v")],
            );
            self.store
                .0
                .write(&partition, edits, Durability::Synced)
                .unwrap();
        }
    }

    /// Waits until every partition has this topology and has synced this seqno, and all stream.
    async fn until_settled(&self, seqno: u64, topology: Option<&Topology>) {
        let is_settled = |id| {
            let info = self.engine.partition(id).unwrap().info();
            info.durable_seqno == Seqno(seqno) && info.topology.as_ref() == topology
        };
        let sources = || self.node.follower().sources();
        until(|| {
            (0..PARTITIONS).all(is_settled)
                && sources().iter().all(|it| it.streaming == it.replicas)
        })
        .await;
    }
}

/// Checks how often each node has synced since the last call.
#[track_caller]
fn assert_syncs_at_most(limit: usize, what: &str, nodes: &[&Counted]) {
    let counts = Vec::from_iter(nodes.iter().map(|it| it.store.1.swap(0, SeqCst)));
    println!("{what}: {counts:?}");
    assert!(
        counts.iter().all(|&count| count <= limit),
        "{what}: {counts:?}"
    );
}

#[test]
fn a_new_replica_a_topology_a_move_and_a_promotion_share_their_syncs_among_the_partitions() {
    run(async {
        let a = Counted::start("a", None).await;
        a.write_to_each_partition("first");
        a.store.1.store(0, SeqCst);
        let b = Counted::start("b", Some(&a)).await;
        b.until_settled(1, None).await;
        assert_syncs_at_most(64, "a new replica", &[&a, &b]);
        let c = Counted::start("c", Some(&a)).await;
        c.until_settled(1, None).await;
        assert_syncs_at_most(64, "a second replica", &[&a, &b, &c]);

        let topology = Topology::new(["a", "b", "c"]).ok();
        a.client()
            .await
            .set_topology(0..PARTITIONS, topology.as_ref())
            .await
            .unwrap();
        for node in [&b, &c] {
            node.until_settled(1, topology.as_ref()).await;
        }
        assert_syncs_at_most(64, "a topology", &[&a, &b, &c]);

        let mut client = b.client().await;
        for some in Vec::from_iter(0..PARTITIONS).chunks(MOVED_AT_ONCE) {
            client
                .take_over(&a.address, some.to_vec(), Some(&b.address))
                .await
                .unwrap();
        }
        for node in [&a, &b, &c] {
            node.until_settled(1, Topology::new(["b", "a", "c"]).ok().as_ref())
                .await;
        }
        assert_syncs_at_most(256, "a move", &[&a, &b, &c]);

        // The listener stays, so that no other test's node gets the port while the two dial it.
        b.engine.close();
        assert_eq!(
            c.node.promote(0..PARTITIONS, &[]).await.unwrap().len(),
            1024
        );
        for node in [&a, &c] {
            node.until_settled(1, Topology::new(["c", "a", "b"]).ok().as_ref())
                .await;
        }
        assert_syncs_at_most(64, "a promotion", &[&a, &c]);
        c.write_to_each_partition("second");
        until(|| (0..PARTITIONS).all(|id| a.store.0.get(id, b"second").is_some())).await;
    });
}
