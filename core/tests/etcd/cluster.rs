//! Starts nodes on etcd, and asks them about their cluster.

use seqfeed::net::{Client, ClientConfig, ClusterStatus, Content, Refusal, Write, Written};
use seqfeed::{PartitionId, partition_of};

use crate::etcd::Etcd;
use crate::operator::numbered;
use crate::support::*;
use crate::waiting::*;

pub const PARTITIONS: u16 = 6;
/// For tests in which a lease must end.
pub const SHORT_LEASE: &str = "2s";
/// This is longer than any deadline, so a test that has it cannot pass by waiting for a lease.
pub const LONG_LEASE: &str = "1h";

/// The options that the nodes of one cluster share.
#[derive(Clone)]
pub struct Cluster(Vec<String>);

impl Cluster {
    pub fn on(etcd: &Etcd, lease: &str) -> Self {
        Self::at(&etcd.url(), lease)
    }

    pub fn at(urls: &str, lease: &str) -> Self {
        Self(Vec::new()).with(&["--etcd", urls, "--cluster", "test", "--lease", lease])
    }

    pub fn with(&self, options: &[impl AsRef<str>]) -> Self {
        let added = options.iter().map(|it| it.as_ref().to_owned());
        Self(self.0.iter().cloned().chain(added).collect())
    }

    pub fn options(&self) -> Vec<&str> {
        self.0.iter().map(String::as_str).collect()
    }

    /// Starts `node` for the first time.
    pub fn start(&self, node: &mut Node, name: &str) {
        let own = ["--name", name, "--partitions", &PARTITIONS.to_string()];
        node.start(&self.with(&own).options());
    }

    pub fn restart(&self, node: &mut Node) {
        node.start(&self.options());
    }

    pub fn node(&self, name: &str) -> Node {
        let mut node = Node::new();
        self.start(&mut node, name);
        node
    }

    /// Starts a node of each name, and waits until all are healthy.
    pub fn form<const N: usize>(&self, names: [&str; N]) -> [Node; N] {
        let nodes = names.map(|name| self.node(name));
        until_healthy(&nodes.each_ref());
        nodes
    }
}

/// Waits until no node reports a problem. Each partition then has all its copies, in their places.
#[track_caller]
pub fn until_healthy(nodes: &[&Node]) {
    eventually(|| {
        nodes.iter().try_for_each(|node| {
            let (_, body) = node.http_get("/health");
            let is_ok = json_lines(&body)[0]["status"] == "ok";
            require(is_ok, format_args!("{}: {body}", node.address))
        })
    });
}

/// Returns a key of `partition` that starts with `prefix`.
pub fn key_in(partition: PartitionId, prefix: &str) -> String {
    let mut keys = (0..).map(|n| format!("{prefix}.{n}"));
    keys.find(|key| partition_of(key.as_bytes(), PARTITIONS) == partition)
        .unwrap()
}

impl Node {
    pub fn client(&self) -> Client {
        block_on(Client::connect(&self.address, &ClientConfig::new())).unwrap()
    }

    pub fn cluster(&self) -> ClusterStatus {
        block_on(self.client().cluster_status()).unwrap()
    }

    /// Returns the partitions that this node takes to be appointed to the node `name`.
    pub fn appointed_to(&self, name: &str) -> Vec<PartitionId> {
        let all = (0..).zip(self.cluster().partitions);
        let own = all.filter(|(_, it)| it.active.as_deref() == Some(name));
        own.map(|(partition, _)| partition).collect()
    }

    /// Waits until each of `names` is active for that many partitions, and has a copy of that many.
    #[track_caller]
    pub fn until_shares(&self, names: &[&str], active: usize, copies: usize) {
        eventually(|| {
            let partitions = self.cluster().partitions;
            let has_share = |&name: &&str| {
                let all = || partitions.iter();
                let led = all().filter(|it| it.active.as_deref() == Some(name));
                let held = all().filter(|it| it.copies.iter().any(|copy| copy == name));
                (led.count(), held.count()) == (active, copies)
            };
            require(names.iter().all(has_share), &partitions)
        });
    }

    /// Sends this node one write that names no durability level.
    pub fn write_once(&self, key: &str) -> Result<Written, Refusal> {
        let write = Write::set(key, Content::new("v"));
        block_on(self.client().write([&write])).unwrap().remove(0)
    }

    /// Checks that the node refuses to start with `options`, and why.
    #[track_caller]
    pub fn refuses(&self, options: &Cluster, expected: &str) {
        let message = self.refuses_to_start(&options.options());
        assert!(message.contains(expected), "{message}");
    }

    /// Loads documents into this node's cluster, with no durability level.
    pub fn load(&self, ids: std::ops::Range<u32>) {
        printed(self.start_loading(&numbered(ids), &[]).finish());
    }

    /// Waits until this node's cluster has just these documents.
    #[track_caller]
    pub fn until_holding(&self, ids: std::ops::Range<u32>) {
        // A feed shows a write once its commit is synced, which may follow its acknowledgement.
        eventually(|| {
            let held = self.documents();
            require(held == numbered(ids.clone()), held.keys())
        });
    }
}
