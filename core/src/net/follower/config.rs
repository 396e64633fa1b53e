//! A follower's settings, and the connections that they lead to.

use std::fmt;
use std::time::Duration;

use crate::change::PartitionId;
use crate::dcp::ConsumerConfig;
use crate::net::client::Client;
use crate::net::dial::ClientConfig;
use crate::net::error::Error;
use crate::partition::PartitionTable;
use crate::store::BoxError;
use crate::sync::Arc;

type Remember = dyn Fn(&str, &[PartitionId]) -> Result<(), BoxError> + Send + Sync;

/// How to make a [`Follower`](super::Follower). No method blocks.
#[derive(Clone)]
#[must_use]
pub struct FollowerConfig {
    pub(super) name: String,
    client: ClientConfig,
    pub(super) remember: Option<Arc<Remember>>,
}

impl FollowerConfig {
    /// `name` is this node's in a [`Topology`](crate::Topology), of 1 to 250 bytes.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            client: ClientConfig::new(),
            remember: None,
        }
    }

    /// How to connect to each source.
    pub fn client(self, client: ClientConfig) -> Self {
        Self { client, ..self }
    }

    /// Has `remember` called with an address and the partitions that are about to follow it, so
    /// that the host can follow the same after a restart. It may block. If it fails,
    /// nothing changes.
    pub fn remember(
        self,
        remember: impl Fn(&str, &[PartitionId]) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self {
            remember: Some(Arc::new(remember)),
            ..self
        }
    }

    /// Connects to a source that this node can replicate from.
    pub(super) async fn connect(
        &self,
        table: &PartitionTable,
        source: &str,
    ) -> Result<Client, Error> {
        let client = Client::connect(source, &self.client).await?;
        let (here, there) = (table.count(), client.partition_count());
        if here != there {
            return Err(Error::PartitionCount { here, there });
        }
        if client.name() == self.name {
            return Err(Error::SameName(self.name.clone()));
        }
        Ok(client)
    }

    /// A source that has been silent for 30 s is given up, and dialled again.
    pub(super) fn consumer(&self) -> ConsumerConfig {
        ConsumerConfig::new(&self.name)
            .noop_interval(Some(Duration::from_secs(5)))
            .idle_timeout(Duration::from_secs(30))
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
