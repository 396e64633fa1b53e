//! Builds Couchbase's cluster config, from which a client learns the node to ask about each
//! partition. A node knows only itself and the sources of its replicas.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::config::ServerConfig;
use crate::cluster::Role;
use crate::net::connection::host_and_port;
use crate::net::hello::BUCKET;
use crate::net::protocol::to_json;
use crate::partition::PartitionTable;

/// The index of this node in the config's list of nodes.
const HERE: i32 = 0;
const NOWHERE: i32 = -1;

#[derive(Default)]
pub(super) struct ClusterMap {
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

/// Returns the config as JSON. `port` is the one that the client has connected to.
pub(super) fn config(
    map: &mut ClusterMap,
    table: &PartitionTable,
    server: &ServerConfig,
    port: u16,
    has_bucket: bool,
) -> Vec<u8> {
    let layout = ClusterLayout::of(table, server);
    if layout != map.layout {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |since| since.as_micros() as u64);
        *map = ClusterMap {
            layout,
            revision: now.max(map.revision + 1),
        };
    }
    let kv = if server.tls.is_some() { "kvSSL" } else { "kv" };
    let mut here = json!({"services": {kv: port}, "thisNode": true, "hostname": "$HOST"});
    if let Some(http_port) = server.http_port {
        // The host's HTTP is plain, whatever this server's own port is.
        here["services"]["mgmt"] = http_port.into();
    }
    let sources = map
        .layout
        .sources
        .iter()
        .flat_map(|address| host_and_port(address));
    let sources = sources.map(|(host, port)| json!({"services": {kv: port}, "hostname": host}));
    let nodes = Vec::from_iter([here].into_iter().chain(sources));
    let mut config = json!({"rev": map.revision, "nodesExt": nodes});
    if has_bucket {
        config["name"] = BUCKET.into();
        config["nodeLocator"] = "vbucket".into();
        config["bucketCapabilities"] =
            json!(["collections", "durableWrite", "dcp", "cccp", "nodesExt"]);
        config["nodes"] = Value::from_iter(nodes.iter().map(|_| json!({})));
        config["vBucketServerMap"] =
            json!({"hashAlgorithm": "CRC", "numReplicas": 1, "vBucketMap": map.layout.nodes});
    }
    to_json(&config)
}
