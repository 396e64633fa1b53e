//! Where the printed changes come from: a node for `tail`, or a feed in this process for `watch`.

use std::future::poll_fn;
use std::sync::Arc;

use anyhow::{Result, bail};
use seqfeed::net::{Client, ClientConfig, RemoteSubscription};
use seqfeed::stores::sqlite::SqliteFeed;
use seqfeed::{Event, PartitionId, Position, Positions, Request, Seqno, Subscription};

use crate::output::note;

pub enum Origin {
    Node {
        address: String,
        config: ClientConfig,
    },
    Sqlite {
        feed: Arc<SqliteFeed>,
        /// Empty for all of them.
        collections: Vec<u32>,
    },
}

pub enum Events {
    Remote(Box<RemoteSubscription>),
    Local(Box<Subscription>),
}

impl Origin {
    pub async fn subscribe(&self, mut request: Request) -> Result<Events> {
        match self {
            Self::Node { address, config } => {
                let events = RemoteSubscription::connect(address, config, request).await?;
                Ok(Events::Remote(Box::new(events)))
            }
            Self::Sqlite { feed, collections } => {
                if !collections.is_empty() {
                    request = request.collections(collections.iter().copied());
                }
                Ok(Events::Local(Box::new(feed.engine().subscribe(request)?)))
            }
        }
    }

    pub async fn subscribe_as(&self, name: &str, request: Request) -> Result<Events> {
        let Self::Node { address, config } = self else {
            bail!("only a node has named subscribers");
        };
        let events = RemoteSubscription::connect_as(address, config, name, request).await?;
        if events.has_new_name() {
            note(&format!(
                "the node had no subscriber {name:?}, so it is new"
            ));
        }
        Ok(Events::Remote(Box::new(events)))
    }

    /// Whether a partition has lost any tombstones. `client` keeps a connection for the next call.
    pub async fn has_purged(
        &self,
        partition: PartitionId,
        client: &mut Option<Client>,
    ) -> Result<bool> {
        let client = match (self, client) {
            (Self::Sqlite { feed, .. }, _) => {
                return Ok(feed.engine().partition(partition)?.info().purge_seqno > Seqno::ZERO);
            }
            (_, Some(client)) => client,
            (Self::Node { address, config }, none) => {
                none.insert(Client::connect(address, config).await?)
            }
        };
        let status = client.status([partition]).await?;
        Ok((status.iter()).any(|copy| copy.info.purge_seqno > Seqno::ZERO))
    }

    pub fn table_name(&self, collection: u32) -> Option<String> {
        match self {
            Self::Node { .. } => None,
            Self::Sqlite { feed, .. } => feed.table_name(collection),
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
