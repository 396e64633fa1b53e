//! Writes Couchbase's cluster config, from which a client learns the node to ask about each
//! partition. Clients ask for it every few seconds, so it is kept until `layout` changes.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::config::{ListenerInfo, ServerConfig};
use super::layout::{ClientLayout, ListedNode};
use crate::dcp::wire::{Invalid, Status};
use crate::net::connection::{host_and_port, is_loopback};
use crate::net::hello::{BUCKET, VERSION};
use crate::net::protocol::to_json;
use crate::partition::PartitionTable;
use crate::sync::Arc;

/// Stands for the host that the client has connected to, where Couchbase has no other way to say so.
const DIALLED_HOST: &str = "$HOST";

/// The config that a server last sent.
#[derive(Default)]
pub(super) struct ClusterConfig {
    layout: ClientLayout,
    /// On etcd this is etcd's own revision, since a node's loss changes the layout but not the map.
    /// Otherwise it is when the layout was first sent, in microseconds, so that it also rises across
    /// nodes and restarts.
    revision: u64,
    /// The last reply to a binary request for the bucket's config, and the listener that it suits.
    reply: Option<(ListenerInfo, Arc<Vec<u8>>)>,
}

/// Whom a config is written for.
#[derive(Clone, Copy)]
pub(super) struct Audience<'a> {
    pub(super) server: &'a ServerConfig,
    pub(super) via: ListenerInfo,
    /// The host that the client has connected to. Only a request over HTTP says that.
    pub(super) host: Option<&'a str>,
}

impl ClusterConfig {
    /// Brings the config up to date. Fails while a cluster on etcd has no map.
    pub(super) fn refresh(
        &mut self,
        table: &PartitionTable,
        server: &ServerConfig,
    ) -> Result<&mut Self, Invalid> {
        let (layout, revision) = match &server.cluster {
            Some(cluster) => {
                let snapshot = cluster.snapshot();
                let Ok(Some(map)) = &snapshot.map else {
                    let reason = "the cluster has yet to form";
                    return Err(Invalid::new(Status::ETMPFAIL, reason));
                };
                if snapshot.revision == self.revision && map.epoch() == self.layout.epoch {
                    return Ok(self);
                }
                let layout = ClientLayout::of_cluster(map, &snapshot, &server.name);
                (layout, snapshot.revision)
            }
            None => {
                let layout = ClientLayout::of_node(table, server);
                if layout == self.layout {
                    return Ok(self);
                }
                let now = SystemTime::UNIX_EPOCH.elapsed();
                let now = now.map_or(0, |since| since.as_micros() as u64);
                (layout, now.max(self.revision + 1))
            }
        };
        (self.layout, self.revision, self.reply) = (layout, revision, None);
        Ok(self)
    }

    /// Returns the epoch and the revision. One of them changes whenever the config does.
    pub(super) fn version(&self) -> (u64, u64) {
        (self.layout.epoch, self.revision)
    }

    /// Returns the reply to the binary request. Without a bucket it has only the nodes.
    pub(super) fn reply(
        &mut self,
        server: &ServerConfig,
        via: ListenerInfo,
        has_bucket: bool,
    ) -> Arc<Vec<u8>> {
        let host = None;
        let audience = Audience { server, via, host };
        match &self.reply {
            _ if !has_bucket => Arc::new(to_json(&self.of_nodes(audience))),
            Some((made_for, json)) if *made_for == via => Arc::clone(json),
            _ => {
                let json = Arc::new(to_json(&self.of_bucket(audience)));
                self.reply = Some((via, Arc::clone(&json)));
                json
            }
        }
    }

    /// Returns the config for a client that has selected no bucket.
    pub(super) fn of_nodes(&self, audience: Audience<'_>) -> Value {
        let layout = &self.layout;
        let mut config = json!({
            "rev": self.revision,
            // Clients read it as a signed number.
            "revEpoch": layout.epoch.min(i64::MAX as u64),
            "nodesExt": Value::from_iter(layout.nodes.iter().map(|node| audience.services(node))),
        });
        if let Some(cluster) = &audience.server.cluster {
            config["cluster"] = cluster.name().into();
            config["absentNodes"] = json!(layout.absent);
        }
        config
    }

    /// Returns the whole config, with the nodes of each partition.
    pub(super) fn of_bucket(&self, audience: Audience<'_>) -> Value {
        let (layout, mut config) = (&self.layout, self.of_nodes(audience));
        let (mut nodes, mut servers) = (Vec::new(), Vec::new());
        for node in &layout.nodes {
            let (host, port) = audience.address(node);
            let with_port = |port: u16| match host.unwrap_or(DIALLED_HOST) {
                host if host.contains(':') => format!("[{host}]:{port}"),
                host => format!("{host}:{port}"),
            };
            servers.push(with_port(port));
            nodes.push(json!({
                "hostname": with_port(node.http_port.unwrap_or(port)),
                "ports": {"direct": port},
                "services": ["kv"],
                "version": VERSION,
            }));
        }
        config["name"] = BUCKET.into();
        // This is Couchbase's word for a bucket that is kept on disk.
        config["bucketType"] = "membase".into();
        config["nodeLocator"] = "vbucket".into();
        config["bucketCapabilities"] =
            json!(["collections", "durableWrite", "dcp", "cccp", "nodesExt"]);
        config["nodes"] = nodes.into();
        config["vBucketServerMap"] = json!({
            "hashAlgorithm": "CRC",
            "numReplicas": layout.copies - 1,
            "serverList": servers,
            "vBucketMap": Value::from_iter(layout.chains.iter().map(|chain| &chain[..layout.copies])),
        });
        config
    }
}

impl<'a> Audience<'a> {
    fn address(&self, node: &'a ListedNode) -> (Option<&'a str>, u16) {
        match node.address.as_deref().map(host_and_port) {
            Some(Ok((host, port))) => (Some(host), port),
            _ => (self.host, self.via.port),
        }
    }

    /// Whether a client may send its password to `node` as it is, when there is no TLS. A client
    /// that has reached this node on loopback may still reach another over a network.
    fn allows_plain_to(&self, node: &ListedNode) -> bool {
        self.server.allows_plain_without_tls
            || (self.via.allows_plain && node.address.as_deref().is_none_or(is_loopback))
    }

    /// Returns a node's entry in `nodesExt`. With no host name, clients use the one that they dialled.
    fn services(&self, node: &'a ListedNode) -> Value {
        let (host, port) = self.address(node);
        let services = match (self.server.tls.is_some(), node.http_port) {
            // The host's HTTP is plain, whatever this server's own port is.
            (true, Some(http_port)) => json!({"kvSSL": port, "mgmt": http_port}),
            (false, Some(http_port)) => json!({"kv": port, "mgmt": http_port}),
            (true, None) => json!({"kvSSL": port, "mgmtSSL": port}),
            (false, None) if self.allows_plain_to(node) => json!({"kv": port, "mgmt": port}),
            // A client that has logged in with SCRAM would still send its password to `mgmt`, in the
            // clear. The Java and Go clients need a management port, so they are given `mgmtSSL`,
            // which they do not use without TLS. Go's accepts it only beside `kvSSL`.
            (false, None) => json!({"kv": port, "kvSSL": port, "mgmtSSL": port}),
        };
        let mut entry = json!({"services": services});
        if let Some(host) = host {
            entry["hostname"] = host.into();
        }
        if node.is_here {
            entry["thisNode"] = true.into();
        }
        entry
    }
}
