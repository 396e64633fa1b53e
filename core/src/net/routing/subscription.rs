//! `ClusterSubscription`, which passes each call to `feeds`, or to the subscription of a single node.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::config::RoutingConfig;
use super::feeds::Feeds;
use crate::change::PartitionId;
use crate::event::Event;
use crate::history::{Position, Positions};
use crate::net::client::Client;
use crate::net::error::Error;
use crate::net::remote::RemoteSubscription;
use crate::partition::subscribers::check_name;
use crate::subscription::{BatchStream, Request, ResumeError};

/// A [`RemoteSubscription`] to a whole cluster. It reads each partition from its active copy, and
/// resumes by itself after a restart, a move or a failover.
///
/// Changes that a failover has lost come as an [`Event::Rollback`]. A batch may be empty, and only move
/// its position to a new branch. No method blocks.
///
/// It is also a [`futures_core::Stream`] of `Result<Event, Error>`.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::net::{ClusterSubscription, RoutingConfig};
/// use seqfeed::{Durability, Edit, Event, Request};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # use seqfeed::net::{Server, ServerConfig};
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let address = listener.local_addr()?.to_string();
/// # tokio::spawn(Server::new(&engine, ServerConfig::new("a"))?.serve(listener));
/// store.write(&engine.partition(0)?, [Edit::put(b"tea", b"2")], Durability::Synced)?;
///
/// // Give the address of each node that may become active.
/// let cluster = RoutingConfig::new([address]).on_notice(|notice| eprintln!("{notice}"));
/// let mut feed = ClusterSubscription::connect(&cluster, Request::from_start().until_now()).await?;
/// let mut keys = Vec::new();
/// while let Some(event) = feed.recv().await? {
///     match event {
///         Event::Batch(batch) => keys.extend(batch.changes().map(|change| change.key().to_vec())),
///         Event::Rollback(rollback) => {
///             keys.clear();
///             feed.resume(rollback.start_over())?;
///         }
///         _ => {}
///     }
/// }
/// assert_eq!(keys, [b"tea"]);
/// # }
/// # Ok(()) }
/// ```
pub struct ClusterSubscription(Source);

enum Source {
    /// One node's copies, whatever their roles, and its address.
    Node(Box<RemoteSubscription>, String),
    Cluster(Box<Feeds>),
}

impl ClusterSubscription {
    /// Subscribes, and waits until every partition of the request is live. One that
    /// [reconnects](RoutingConfig::reconnect) waits for as long as that takes.
    ///
    /// [`from_now`](Request::from_now) is applied once. [`until_now`](Request::until_now) is applied at
    /// each connection, so a stream that is resumed may end later than it would have.
    ///
    /// # Errors
    ///
    /// If an address is not valid, a login fails, the addresses are of
    /// [different clusters](Error::DifferentClusters), or a node has another version or refuses the
    /// request.
    pub async fn connect(
        config: &RoutingConfig,
        request: impl Into<Request>,
    ) -> Result<Self, Error> {
        Self::open(config, None, request.into()).await
    }

    /// As [`connect`](Self::connect), under a name, as [`RemoteSubscription::connect_as`] takes. It
    /// holds the name on each node that it reads.
    ///
    /// # Errors
    ///
    /// As `connect`, or if another reader holds the name. That may be a dead connection of this one, so
    /// a subscription that reconnects first waits for twice the
    /// [silence timeout](crate::net::ClientConfig::silence_timeout).
    pub async fn connect_as(
        config: &RoutingConfig,
        name: &str,
        request: impl Into<Request>,
    ) -> Result<Self, Error> {
        check_name(name)?;
        Self::open(config, Some(name), request.into()).await
    }

    async fn open(
        config: &RoutingConfig,
        name: Option<&str>,
        request: Request,
    ) -> Result<Self, Error> {
        request.filter()?;
        if let ([address], false) = (&config.addresses[..], config.reconnects) {
            let client = Client::connect(address, &config.client).await?;
            if client.cluster_name().is_none() {
                let (connection, name) = (client.connection, name.unwrap_or_default());
                let events = RemoteSubscription::start(connection, &config.client, name, request);
                return Ok(Self(Source::Node(Box::new(events.await?), address.clone())));
            }
        }
        let feeds = Feeds::start(config, name, request).await?;
        Ok(Self(Source::Cluster(Box::new(feeds))))
    }

    /// Returns the next event, or `None` once every stream has ended. Dropping the future loses
    /// nothing. Connections are made again only while this is called.
    ///
    /// # Errors
    ///
    /// [`Error::Recv`] if the reader has ignored an event, and the subscription can then go on. Any
    /// other error is one that no retry can cure, and every later call returns [`Error::Closed`].
    pub async fn recv(&mut self) -> Result<Option<Event>, Error> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// As [`recv`](Self::recv), but arranges for the task to be woken.
    ///
    /// # Errors
    ///
    /// As `recv`.
    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Event>, Error>> {
        match &mut self.0 {
            Source::Node(events, _) => events.poll_recv(context),
            Source::Cluster(feeds) => feeds.poll_recv(context),
        }
    }

    /// As [`Subscription::batch_stream`](crate::Subscription::batch_stream).
    pub fn batch_stream(&mut self) -> BatchStream<'_, Self> {
        BatchStream(Some(self))
    }

    /// As [`Subscription::positions`](crate::Subscription::positions).
    pub fn positions(&self) -> Positions {
        match &self.0 {
            Source::Node(events, _) => events.positions(),
            Source::Cluster(feeds) => feeds.streams.positions(),
        }
    }

    /// As [`Subscription::position`](crate::Subscription::position).
    pub fn position(&self, partition: PartitionId) -> Option<&Position> {
        match &self.0 {
            Source::Node(events, _) => events.position(partition),
            Source::Cluster(feeds) => feeds.streams.position(partition),
        }
    }

    /// The address of the node from which `partition` is being read, if there is one now.
    pub fn address_of(&self, partition: PartitionId) -> Option<&str> {
        match &self.0 {
            Source::Node(events, address) => events.position(partition).map(|_| &**address),
            Source::Cluster(feeds) => feeds.address_of(partition).map(|address| &**address),
        }
    }

    /// As [`RemoteSubscription::resume`].
    ///
    /// # Errors
    ///
    /// As for a local subscription.
    pub fn resume(&mut self, position: Position) -> Result<(), ResumeError> {
        match &mut self.0 {
            Source::Node(events, _) => events.resume(position),
            Source::Cluster(feeds) => feeds.resume(&position),
        }
    }

    /// As [`Subscription::accept_missing_versions`](crate::Subscription::accept_missing_versions).
    pub fn accept_missing_versions(&mut self) {
        match &mut self.0 {
            Source::Node(events, _) => events.accept_missing_versions(),
            Source::Cluster(feeds) => feeds.streams.required_actions.accept_missing_versions(),
        }
    }

    /// Whether no node had the name.
    pub fn has_new_name(&self) -> bool {
        match &self.0 {
            Source::Node(events, _) => events.has_new_name(),
            Source::Cluster(feeds) => feeds.streams.is_new_name,
        }
    }

    /// As [`RemoteSubscription::acknowledge`]. A position whose partition has no connection is sent
    /// with the next one.
    ///
    /// # Errors
    ///
    /// If the subscription has no name, has not reached a position, or has failed.
    pub fn acknowledge(&mut self, positions: impl Into<Positions>) -> Result<(), Error> {
        match &mut self.0 {
            Source::Node(events, _) => events.acknowledge(positions),
            Source::Cluster(feeds) => feeds.acknowledge(positions.into()),
        }
    }

    /// Unsubscribes, and waits until the nodes have freed the name, and each acknowledgement is saved
    /// where its partition is active. A drop waits for neither.
    ///
    /// # Errors
    ///
    /// If that fails, or takes longer than the [timeout](RoutingConfig::retry_timeout).
    pub async fn close(self) -> Result<(), Error> {
        match self.0 {
            Source::Node(events, _) => events.close().await,
            Source::Cluster(feeds) => feeds.close().await,
        }
    }
}

impl futures_core::Stream for ClusterSubscription {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match &mut self.0 {
            Source::Node(events, _) => Pin::new(&mut **events).poll_next(context),
            Source::Cluster(feeds) if feeds.has_failed => Poll::Ready(None),
            Source::Cluster(feeds) => feeds.poll_recv(context).map(Result::transpose),
        }
    }
}

impl fmt::Debug for ClusterSubscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterSubscription")
            .field("streams", &self.positions().iter().len())
            .finish_non_exhaustive()
    }
}
