//! Asks one node which cluster it belongs to, and where the partitions are active.

use std::fmt;

use serde::Deserialize;

use super::Address;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::net::client::Client;
use crate::net::connection::host_and_port;
use crate::net::error::Error;
use crate::partition::PartitionRule;
use crate::sync::Arc;

/// The most nodes that a client deals with.
pub(super) const MAX_NODES: usize = 256;
const MALFORMED: &str = "its cluster config is malformed";

/// What all nodes of a cluster have in common.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Identity {
    /// `None` for a manual cluster, which has no coordinator.
    pub(super) cluster: Option<String>,
    pub(super) count: u16,
    pub(super) rule: PartitionRule,
}

impl Identity {
    pub(super) fn of(client: &Client) -> Self {
        Self {
            cluster: client.cluster_name().map(String::from),
            count: client.partition_count(),
            rule: client.partition_rule(),
        }
    }

    /// Fails unless the node at `address`, which is `other`, belongs to this cluster.
    pub(super) fn check(&self, address: &str, other: &Self) -> Result<(), Error> {
        match self == other {
            true => Ok(()),
            false => Err(Error::DifferentClusters(format!(
                "{address} is in {other}, and another node in {self}"
            ))),
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cluster {
            Some(name) => write!(f, "the cluster {name:?}")?,
            None => write!(f, "a manual cluster")?,
        }
        write!(f, " with a partition count of {}", self.count)?;
        match self.rule {
            PartitionRule::WholeKey => Ok(()),
            rule => write!(f, " and the rule {rule:?}"),
        }
    }
}

/// One node's answer.
pub(super) struct Survey {
    pub(super) identity: Identity,
    pub(super) name: String,
    /// The members of its cluster. In a manual one, these are the nodes that it takes to be active.
    pub(super) listed: Vec<Address>,
    /// A coordinator's map, if there is a coordinator.
    pub(super) map: Option<Map>,
    /// Otherwise, the node's own active copies.
    pub(super) copies: Vec<ActiveCopy>,
}

pub(super) struct Map {
    pub(super) revision: (u64, u64),
    /// Each partition's active node.
    pub(super) active: Vec<Option<Address>>,
}

pub(super) struct ActiveCopy {
    pub(super) partition: PartitionId,
    pub(super) term: u64,
    /// The uuid of its newest branch, if it has ever been written to.
    pub(super) branch: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigJson {
    #[serde(default)]
    rev_epoch: u64,
    rev: u64,
    nodes_ext: Vec<NodeJson>,
    /// The addresses of the members that are down, which Couchbase's clients must not wait for.
    #[serde(default)]
    absent_nodes: Vec<String>,
    v_bucket_server_map: MapJson,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeJson {
    /// There is none for the node that was asked, in a manual cluster.
    hostname: Option<String>,
    #[serde(default)]
    this_node: bool,
    services: ServicesJson,
}

#[derive(Deserialize)]
struct ServicesJson {
    kv: Option<u16>,
    #[serde(rename = "kvSSL")]
    kv_tls: Option<u16>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MapJson {
    v_bucket_map: Vec<Vec<i32>>,
}

impl NodeJson {
    fn address(&self, asked: &Address) -> Result<Address, Error> {
        let port = self.services.kv.or(self.services.kv_tls);
        let port = port.ok_or(Error::protocol(MALFORMED))?;
        match self.hostname.as_deref() {
            None | Some("$HOST") if self.this_node => Ok(Arc::clone(asked)),
            None => Err(Error::protocol(MALFORMED)),
            Some(host) if host.contains(':') && !host.starts_with('[') => {
                checked_address(&format!("[{host}]:{port}"))
            }
            Some(host) => checked_address(&format!("{host}:{port}")),
        }
    }
}

fn checked_address(address: &str) -> Result<Address, Error> {
    host_and_port(address).map_err(|_| Error::protocol(MALFORMED))?;
    Ok(address.into())
}

impl Survey {
    /// Completes the survey of the node at `address`, which has sent `config`.
    pub(super) async fn of(
        client: &mut Client,
        address: &Address,
        config: &[u8],
    ) -> Result<Self, Error> {
        let config: ConfigJson =
            serde_json::from_slice(config).map_err(|_| Error::protocol(MALFORMED))?;
        let (nodes, chains) = (config.nodes_ext, config.v_bucket_server_map.v_bucket_map);
        let node_count = nodes.len() + config.absent_nodes.len();
        if node_count > MAX_NODES || chains.len() != usize::from(client.partition_count()) {
            return Err(Error::protocol(MALFORMED));
        }
        let listed = nodes.iter().map(|node| node.address(address));
        let mut listed = listed.collect::<Result<Vec<_>, _>>()?;
        let active = Vec::from_iter(chains.iter().map(|chain| {
            let index = usize::try_from(*chain.first()?).ok()?;
            listed.get(index).cloned()
        }));
        let (mut map, mut copies) = (None, Vec::new());
        if client.cluster_name().is_some() {
            let revision = (config.rev_epoch, config.rev);
            map = Some(Map { revision, active });
            for absent in &config.absent_nodes {
                listed.push(checked_address(absent)?);
            }
        } else {
            // A client needs no replica, and must not wait for one that it cannot reach.
            listed.retain(|node| active.iter().flatten().any(|active| active == node));
            let here = (0..).zip(active);
            let here = here.filter_map(|(id, node)| (node.as_ref() == Some(address)).then_some(id));
            let statuses = client.status(Vec::from_iter(here)).await?.into_iter();
            let active = statuses.filter(|status| status.info.role == Some(Role::Active));
            copies.extend(active.map(|status| {
                let (info, partition) = (status.info, status.id);
                let newest = info.failover_log.first().map(|branch| branch.uuid);
                ActiveCopy {
                    partition,
                    term: info.term,
                    branch: newest.filter(|_| info.high_seqno > Seqno::ZERO),
                }
            }));
        }
        Ok(Self {
            identity: Identity::of(client),
            name: client.name().to_owned(),
            listed,
            map,
            copies,
        })
    }
}
