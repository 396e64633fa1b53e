//! A follower's settings, and the connections that they lead to.

use std::fmt;
use std::net::SocketAddr;

use crate::change::PartitionId;
use crate::cluster::Peer;
use crate::dcp::{BetweenNodes, ConsumerConfig};
use crate::net::client::Client;
use crate::net::control::SILENCE;
use crate::net::dial::ClientConfig;
use crate::net::error::Error;
use crate::partition::PartitionTable;
use crate::store_api::BoxError;
use crate::sync::Arc;

type Remember = dyn Fn(&str, &[PartitionId]) -> Result<(), BoxError> + Send + Sync;

/// How the other nodes reach this one.
#[derive(Clone, Debug)]
pub(in crate::net) enum OwnAddress {
    Fixed(String),
    /// It listens on every interface, so each source is given the one that leads to it.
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
    /// that the host can follow the same after a restart. It may block. If it fails,
    /// nothing changes. A [`Node`](crate::net::Node) needs none, and goes on by itself.
    pub fn remember(
        self,
        remember: impl Fn(&str, &[PartitionId]) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self {
            remember: Some(Arc::new(remember)),
            ..self
        }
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
            true => client.check_terms().map(|()| client),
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
            .features(source.connection.agreed.for_dcp())
            .noop_interval(Some(SILENCE / 4))
            .idle_timeout(SILENCE);
        config.between_nodes = Some(BetweenNodes {
            source: peer,
            own_address,
        });
        config
    }
}

impl fmt::Debug for FollowerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FollowerConfig")
            .field("name", &self.name)
            .field("client", &self.client)
            .finish_non_exhaustive()
    }
}
