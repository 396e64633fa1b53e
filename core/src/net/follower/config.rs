//! A follower's settings, and the connections and DCP consumers that its tasks make from them.

use std::net::SocketAddr;

use crate::change::PartitionId;
use crate::cluster::Peer;
use crate::dcp::{BetweenNodes, ConsumerConfig};
use crate::debug::debug_fields;
use crate::net::client::Client;
use crate::net::connection::ClientConfig;
use crate::net::error::Error;
use crate::net::protocol::PEER_TIMEOUT;
use crate::partition::PartitionTable;
use crate::store_api::BoxError;
use crate::sync::Arc;

type Remember = dyn Fn(&str, &[PartitionId]) -> Result<(), BoxError> + Send + Sync;

/// How the other nodes reach this one.
#[derive(Clone, Debug)]
pub(in crate::net) enum OwnAddress {
    Fixed(String),
    /// The node listens on every interface, so each source is sent the local address that reaches
    /// it.
    Port(u16),
}

/// How to make a [`Follower`](super::Follower). No method blocks.
#[derive(Clone)]
#[must_use]
pub struct FollowerConfig {
    pub(super) name: String,
    pub(super) client: ClientConfig,
    /// Where this node listens, if it is a [`Node`](crate::net::Node).
    pub(in crate::net) address: Option<OwnAddress>,
    pub(super) remember: Option<Arc<Remember>>,
}

impl FollowerConfig {
    /// `name` is this node's in a [`Topology`](crate::Topology), of 1 to 250 bytes.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            client: ClientConfig::new(),
            address: None,
            remember: None,
        }
    }

    /// How to connect to each source.
    pub fn client(self, client: ClientConfig) -> Self {
        Self { client, ..self }
    }

    /// Has `remember` called with an address and the partitions that are about to follow it, so
    /// that the host can restore them after a restart. `remember` may block. If it fails, nothing
    /// changes. A [`Node`](crate::net::Node) needs none, since it saves its own sources.
    pub fn remember(
        mut self,
        remember: impl Fn(&str, &[PartitionId]) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.remember = Some(Arc::new(remember));
        self
    }

    /// Connects to a node that has the same partitions.
    pub(super) async fn connect(
        &self,
        table: &PartitionTable,
        address: &str,
    ) -> Result<Client, Error> {
        let client = Client::connect(address, &self.client.for_a_peer()).await?;
        let (here, there) = (table.count(), client.partition_count());
        match here == there {
            true => Ok(client),
            false => Err(Error::PartitionCount { here, there }),
        }
    }

    pub(super) fn consumer(&self, source: &Client) -> ConsumerConfig {
        let own_address = self.address.as_ref().map(|address| match address {
            OwnAddress::Fixed(address) => address.clone(),
            &OwnAddress::Port(port) => {
                SocketAddr::new(source.connection.local_ip, port).to_string()
            }
        });
        let peer = Peer {
            name: source.name().to_owned(),
            address: source.address.clone(),
        };
        let mut config = ConsumerConfig::new(&self.name)
            .features(source.connection.features.for_dcp())
            .noop_interval(Some(PEER_TIMEOUT / 4))
            .idle_timeout(PEER_TIMEOUT);
        config.between_nodes = Some(BetweenNodes {
            source: peer,
            own_address,
        });
        config
    }
}

debug_fields!(FollowerConfig { name, client });
