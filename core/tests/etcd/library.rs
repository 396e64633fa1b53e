//! The library's `Node` on etcd, with a memory store and no command.

use seqfeed::net::{EtcdConfig, Node};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, DurabilityLevel, Edit, Engine, Role};

use crate::cluster::PARTITIONS;
use crate::etcd::Etcd;
use crate::support::{fresh_host, until};
use crate::waiting::*;

struct Host {
    node: Node,
    engine: Engine,
    store: MemoryStore,
}

impl Host {
    fn start(etcd: &Etcd, name: &str, lease_seconds: u64) -> Self {
        let config = Config::new().partitions(PARTITIONS).role(Role::Replica);
        let store = MemoryStore::new();
        let engine = Engine::open(store.clone(), config).unwrap();
        let lease = std::time::Duration::from_secs(lease_seconds);
        let builder = Node::builder(&engine, name, format!("{}:0", fresh_host()));
        let builder = builder.cluster(EtcdConfig::new([etcd.url()], "test").lease(lease));
        let node = block_on(builder.start()).unwrap();
        Self {
            node,
            engine,
            store,
        }
    }
}

fn until_healthy(hosts: &[&Host]) {
    eventually(|| {
        let mut healths = hosts.iter().map(|host| host.node.health());
        healths.try_for_each(|health| require(health.severity.is_none(), health))
    });
}

/// Writes `key` in every partition, on whichever of `hosts` comes to take it.
fn write_everywhere(hosts: &[&Host], key: &str) {
    for partition in 0..PARTITIONS {
        let takes = |host: &&Host| {
            let edit = Edit::put(key.as_bytes(), b"v");
            let write = host
                .engine
                .prepare(partition, edit, DurabilityLevel::Majority);
            write.is_ok_and(|write| block_on(write).is_ok())
        };
        until(|| hosts.iter().any(takes));
    }
}

#[test]
#[ignore = "needs etcd"]
fn hosts_fail_over_take_in_an_empty_one_and_hand_over() {
    let etcd = Etcd::started();
    let [a, b, c] =
        [("a", 2), ("b", 3600), ("c", 3600)].map(|(name, lease)| Host::start(&etcd, name, lease));
    until_healthy(&[&a, &b, &c]);
    assert!(b.node.has_lease());
    write_everywhere(&[&a, &b, &c], "first");
    drop(a);
    write_everywhere(&[&b, &c], "second");

    let a = Host::start(&etcd, "a", 3600);
    until_healthy(&[&a, &b, &c]);
    block_on(b.node.stop());
    write_everywhere(&[&a, &c], "third");
    for partition in 0..PARTITIONS {
        let role = b.engine.partition(partition).unwrap().info().role;
        assert_ne!(role, Some(Role::Active));
        for key in ["first", "second", "third"] {
            until(|| a.store.get(partition, key.as_bytes()).is_some());
        }
    }
}
