//! The cluster config: which node a client should ask about each partition.
//!
//! A node knows only of itself and of the sources of its replicas.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::config::ServerConfig;
use crate::cluster::Role;
use crate::net::control::to_json;
use crate::net::dial::host_and_port;
use crate::net::hello::BUCKET;
use crate::partition::PartitionTable;

const HERE: i32 = 0;
const NOWHERE: i32 = -1;

#[derive(Default)]
pub(super) struct Map {
    layout: Layout,
    /// When this layout was first given out, in microseconds. Clients keep the config with the
    /// highest, from whichever node, so it must also rise across nodes and restarts.
    revision: u64,
}

#[derive(Default, PartialEq, Eq)]
struct Layout {
    sources: Vec<String>,
    /// The node of each partition's active copy and of its replica. Sources count from 1.
    places: Vec<[i32; 2]>,
}

impl Layout {
    fn of(table: &PartitionTable, server: &ServerConfig) -> Self {
        let place = |partition| match table.epoch(partition).role() {
            Some(Role::Active) => [HERE, NOWHERE],
            Some(Role::Replica) => [NOWHERE, HERE],
            _ => [NOWHERE, NOWHERE],
        };
        let mut layout = Self {
            sources: Vec::new(),
            places: (0..table.count()).map(place).collect(),
        };
        for (node, source) in (1..).zip(server.followed()) {
            layout.sources.push(source.address);
            for partition in source.replicas {
                layout.places[usize::from(partition)][0] = node;
            }
        }
        layout
    }
}

/// `port` is the one that the client has dialled.
pub(super) fn config(
    map: &mut Map,
    table: &PartitionTable,
    server: &ServerConfig,
    port: u16,
    has_bucket: bool,
) -> Vec<u8> {
    let layout = Layout::of(table, server);
    if layout != map.layout {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |since| since.as_micros() as u64);
        *map = Map {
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
            json!({"hashAlgorithm": "CRC", "numReplicas": 1, "vBucketMap": map.layout.places});
    }
    to_json(&config)
}
