//! Builds Couchbase's cluster config, from which a client learns the node to ask about each
//! partition. Without a coordinator, a node knows only itself and the sources of its replicas.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::config::ServerConfig;
use crate::cluster::Role;
use crate::cluster::coordinator::{Assignment, Member};
use crate::dcp::wire::{Invalid, Status};
use crate::net::connection::host_and_port;
use crate::net::coordinated::Coordinated;
use crate::net::hello::BUCKET;
use crate::net::protocol::to_json;
use crate::partition::PartitionTable;

/// The index of this node in the config's list of nodes.
const HERE: i32 = 0;
const NOWHERE: i32 = -1;

pub(super) struct ClusterConfig {
    /// An object with the revision.
    fields: Value,
    nodes: Vec<Value>,
    /// For each partition, the indexes of its active node and of its replicas.
    chains: Vec<Vec<i32>>,
}

/// What a node with no coordinator last sent.
#[derive(Default)]
pub(super) struct NodeLayout {
    layout: ClusterLayout,
    /// When this layout was first sent, in microseconds. Clients keep the config with the highest
    /// revision, from whichever node, so it must also rise across nodes and restarts.
    revision: u64,
}

#[derive(Default, PartialEq, Eq)]
struct ClusterLayout {
    sources: Vec<String>,
    /// The node of each partition's active copy and of its replica. Sources count from 1.
    nodes: Vec<[i32; 2]>,
}

impl ClusterLayout {
    fn of(table: &PartitionTable, server: &ServerConfig) -> Self {
        let nodes_of = |partition| match table.epoch(partition).role() {
            Some(Role::Active) => [HERE, NOWHERE],
            Some(Role::Replica) => [NOWHERE, HERE],
            _ => [NOWHERE, NOWHERE],
        };
        let mut layout = Self {
            sources: Vec::new(),
            nodes: (0..table.count()).map(nodes_of).collect(),
        };
        for (node, source) in (1..).zip(server.followed()) {
            layout.sources.push(source.address);
            for partition in source.replicas {
                layout.nodes[usize::from(partition)][0] = node;
            }
        }
        layout
    }
}

impl NodeLayout {
    /// Returns the config of a node that has no coordinator. `port` is the one that the client has
    /// connected to.
    pub(super) fn of_node(
        &mut self,
        table: &PartitionTable,
        server: &ServerConfig,
        port: u16,
    ) -> ClusterConfig {
        let layout = ClusterLayout::of(table, server);
        if layout != self.layout {
            let now = SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |since| since.as_micros() as u64);
            *self = Self {
                layout,
                revision: now.max(self.revision + 1),
            };
        }
        let sources = (self.layout.sources.iter()).flat_map(|address| host_and_port(address));
        let sources = sources.map(|address| node_json(server, address, 0, false));
        let here = node_json(server, ("$HOST", port), server.http_port.unwrap_or(0), true);
        ClusterConfig {
            fields: json!({"rev": self.revision}),
            nodes: [here].into_iter().chain(sources).collect(),
            chains: self
                .layout
                .nodes
                .iter()
                .map(|nodes| nodes.to_vec())
                .collect(),
        }
    }
}

/// Returns the config of a cluster on etcd. Every node that has seen the same map gives the same.
pub(super) fn of_cluster(
    cluster: &dyn Coordinated,
    server: &ServerConfig,
) -> Result<ClusterConfig, Invalid> {
    let snapshot = cluster.snapshot();
    let Ok(Some(map)) = &snapshot.map else {
        return Err(Invalid::new(
            Status::ETMPFAIL,
            "the cluster has yet to form",
        ));
    };
    let node = |member: &Member| {
        let address = host_and_port(&member.address).unwrap_or_default();
        node_json(
            server,
            address,
            member.http_port,
            member.name == server.name,
        )
    };
    let indexes = BTreeMap::from_iter(map.members.keys().zip(0..));
    // A vacant partition still names its last active node, since the Java client fails without one.
    let chain = |assignment: &Assignment| {
        let nodes = assignment.chain.iter().map(|node| indexes[node]);
        Vec::from_iter(nodes.chain(repeat(NOWHERE)).take(map.layout.copies.into()))
    };
    Ok(ClusterConfig {
        fields: json!({"rev": map.version, "revEpoch": map.epoch(), "cluster": cluster.name()}),
        nodes: map.members.values().map(node).collect(),
        chains: map.assignments.iter().map(chain).collect(),
    })
}

fn node_json(
    server: &ServerConfig,
    (host, port): (&str, u16),
    http_port: u16,
    is_here: bool,
) -> Value {
    let kv = if server.tls.is_some() { "kvSSL" } else { "kv" };
    let mut node = json!({"services": {kv: port}, "hostname": host});
    if http_port != 0 {
        // The host's HTTP is plain, whatever this server's own port is.
        node["services"]["mgmt"] = http_port.into();
    }
    if is_here {
        node["thisNode"] = true.into();
    }
    node
}

impl ClusterConfig {
    pub(super) fn to_json(&self, has_bucket: bool) -> Vec<u8> {
        let mut config = self.fields.clone();
        config["nodesExt"] = self.nodes.clone().into();
        if has_bucket {
            config["name"] = BUCKET.into();
            config["nodeLocator"] = "vbucket".into();
            config["bucketCapabilities"] =
                json!(["collections", "durableWrite", "dcp", "cccp", "nodesExt"]);
            config["nodes"] = Value::from_iter(self.nodes.iter().map(|_| json!({})));
            let replicas = self.chains[0].len() - 1;
            config["vBucketServerMap"] =
                json!({"hashAlgorithm": "CRC", "numReplicas": replicas, "vBucketMap": self.chains});
        }
        to_json(&config)
    }
}
