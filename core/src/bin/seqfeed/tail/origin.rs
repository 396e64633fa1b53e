//! Where the printed changes come from: nodes for `tail` and `forward`, or a feed in this process for `watch`.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use seqfeed::net::{Client, ClientConfig, ClusterSubscription, RoutingConfig};
use seqfeed::stores::sqlite::SqliteFeed;
use seqfeed::{Event, PartitionId, PartitionInfo, Position, Positions, Request, Subscription};
use tokio::time::timeout;

use crate::output::note;

/// How long `--retry` waits for a node to describe a partition.
const QUERY_TIME: Duration = Duration::from_secs(3);

pub enum Origin {
    Nodes {
        routing: Box<RoutingConfig>,
        config: ClientConfig,
        retries: bool,
    },
    Sqlite(Arc<SqliteFeed>),
}

pub enum Events {
    Remote(Box<ClusterSubscription>),
    Local(Box<Subscription>),
}

impl Origin {
    pub async fn subscribe(&self, request: Request) -> Result<Events> {
        match self {
            Self::Nodes { routing, .. } => {
                let events = ClusterSubscription::connect(routing, request).await?;
                Ok(Events::Remote(Box::new(events)))
            }
            Self::Sqlite(feed) => Ok(Events::Local(Box::new(feed.engine().subscribe(request)?))),
        }
    }

    pub async fn subscribe_as(&self, name: &str, request: Request) -> Result<Events> {
        let Self::Nodes { routing, .. } = self else {
            bail!("only a node has named subscribers");
        };
        let events = ClusterSubscription::connect_as(routing, name, request).await?;
        if events.has_new_name() {
            note(&format!(
                "the node had no subscriber {name:?}, so it is new"
            ));
        }
        Ok(Events::Remote(Box::new(events)))
    }

    /// Makes later subscriptions outlast the loss of a node.
    pub fn start_retrying(&mut self) {
        if let Self::Nodes {
            routing, retries, ..
        } = self
        {
            let reconnecting = routing.clone().reconnect(true);
            **routing = reconnecting.on_notice(|notice| note(&notice.to_string()));
            *retries = true;
        }
    }

    pub fn client_config(&self) -> Result<&ClientConfig> {
        match self {
            Self::Nodes { config, .. } => Ok(config),
            Self::Sqlite(_) => bail!("the changes do not come from a node"),
        }
    }

    pub fn retries(&self) -> bool {
        matches!(self, Self::Nodes { retries: true, .. })
    }

    /// Describes the copy that `events` reads. Returns `None` if its node does not answer and the
    /// origin retries. `clients` keeps connections for later calls.
    pub async fn describe(
        &self,
        partition: PartitionId,
        events: &Events,
        clients: &mut BTreeMap<String, Client>,
    ) -> Result<Option<PartitionInfo>> {
        let (config, address) = match (self, events) {
            (Self::Sqlite(feed), _) => return Ok(Some(feed.engine().partition(partition)?.info())),
            (Self::Nodes { config, .. }, Events::Remote(events)) => {
                (config, events.address_of(partition))
            }
            (Self::Nodes { config, .. }, Events::Local(_)) => (config, None),
        };
        let asking = async {
            let address = address.context("the partition has no node")?;
            let mut client = match clients.remove(address) {
                Some(client) => client,
                None => Client::connect(address, config).await?,
            };
            let mut status = client.status([partition]).await?;
            clients.insert(address.to_owned(), client);
            Ok(status.pop().map(|copy| copy.info))
        };
        match self.retries() {
            true => Ok((timeout(QUERY_TIME, asking).await.ok()).and_then(|answer| answer.ok()?)),
            false => asking.await,
        }
    }

    pub fn table_name(&self, collection: u32) -> Option<String> {
        match self {
            Self::Nodes { .. } => None,
            Self::Sqlite(feed) => feed.table_name(collection),
        }
    }
}

impl Events {
    /// The future is safe to cancel.
    pub async fn recv(&mut self) -> Result<Option<Event>> {
        match self {
            Self::Remote(events) => Ok(events.recv().await?),
            Self::Local(events) => Ok(poll_fn(|context| events.poll_recv(context)).await?),
        }
    }

    pub fn positions(&self) -> Positions {
        match self {
            Self::Remote(events) => events.positions(),
            Self::Local(events) => events.positions(),
        }
    }

    pub fn position(&self, partition: PartitionId) -> Option<&Position> {
        match self {
            Self::Remote(events) => events.position(partition),
            Self::Local(events) => events.position(partition),
        }
    }

    pub fn accept_missing_versions(&mut self) {
        match self {
            Self::Remote(events) => events.accept_missing_versions(),
            Self::Local(events) => events.accept_missing_versions(),
        }
    }

    pub fn resume(&mut self, position: Position) -> Result<()> {
        Ok(match self {
            Self::Remote(events) => events.resume(position),
            Self::Local(events) => events.resume(position),
        }?)
    }
}
