//! `ClusterClient`: its connections, and the loop that sends a request to its partitions' nodes.
//! `queries` has the requests that use that loop, and `writes` has the writes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout};

use super::Address;
use super::config::RoutingConfig;
use super::directory::Routes;
use super::locator::Locator;
use super::retry::{Backoff, Failure};
use crate::change::PartitionId;
use crate::net::client::Client;
use crate::net::document::Refusal;
use crate::net::error::Error;
use crate::partition::{Partitioner, UnknownPartition};
use crate::sync::Arc;

/// Reads and writes the documents of a cluster, each on the node where its partition is active.
///
/// A call goes on through moves, restarts and failovers, for up to the
/// [timeout](RoutingConfig::retry_timeout). No method blocks, and the client can still be used after
/// any error, or after a call is dropped.
///
/// # Examples
///
/// [`Documents`](crate::net::Documents) shows a read and a write.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::net::{ClusterClient, RoutingConfig};
/// use seqfeed::Role;
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # use seqfeed::net::{Server, ServerConfig};
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let address = listener.local_addr()?.to_string();
/// # tokio::spawn(Server::new(&engine, ServerConfig::new("a"))?.serve(listener));
/// // Give the address of each node that may become active.
/// let mut cluster = ClusterClient::connect(&RoutingConfig::new([address])).await?;
///
/// let status = cluster.status([cluster.partition_of(b"tea")]).await?;
/// assert_eq!(status[0].info.role, Some(Role::Active));
/// # }
/// # Ok(()) }
/// ```
pub struct ClusterClient {
    pub(super) locator: Locator,
    pub(super) retry_timeout: Duration,
    /// The connections for anything but writes.
    idle: BTreeMap<Address, Client>,
    /// A node takes writes only from the newest connection that has this id.
    pub(super) writer_id: u128,
    pub(super) connections: BTreeMap<Address, NodeConnection>,
    /// The routes of writes. They change only while none is unfinished, so that the writes of a key
    /// are never on their way to two nodes.
    pub(super) write_routes: Arc<Routes>,
    /// The writes that have been started and not finished, oldest first.
    pub(super) unfinished: VecDeque<UnfinishedWrite>,
    /// The nodes that have failed, each with the cause. They get no more writes until every
    /// unfinished one has finished.
    pub(super) failed: BTreeMap<Address, Error>,
    /// The partitions that are known to have changed their node.
    pub(super) moved: BTreeSet<PartitionId>,
}

pub(super) struct NodeConnection {
    pub(super) client: Client,
    /// The opaques of the writes whose replies are yet to be read, with any that were given up.
    pub(super) unanswered: VecDeque<u32>,
    /// When a write's partition was first found to have moved, since the node last answered.
    pub(super) moved_at: Option<Instant>,
}

impl Drop for NodeConnection {
    fn drop(&mut self) {
        // Writes that have been given up must not be delivered later.
        if !self.unanswered.is_empty() {
            self.client.connection.reset_on_close();
        }
    }
}

impl NodeConnection {
    pub(super) fn new(client: Client) -> Self {
        Self {
            client,
            unanswered: VecDeque::new(),
            moved_at: None,
        }
    }
}

pub(super) struct UnfinishedWrite {
    pub(super) partition: PartitionId,
    /// The node and the opaque, or why it was not sent.
    pub(super) sent: Result<(Address, u32), Refusal>,
}

/// The future of a request to one node.
pub(super) type Reply<'a, T> = BoxFuture<'a, Result<T, Error>>;

impl ClusterClient {
    /// Finds the cluster's nodes.
    ///
    /// # Errors
    ///
    /// If an address is not valid, no node can be reached, a login fails, or the addresses are of
    /// [different clusters](Error::DifferentClusters).
    pub async fn connect(config: &RoutingConfig) -> Result<Self, Error> {
        let locator = Locator::start(config, false).await?;
        Ok(Self::new(locator, config.retry_timeout))
    }

    pub(super) fn new(locator: Locator, retry_timeout: Duration) -> Self {
        let random = || u128::from(RandomState::new().hash_one(()));
        Self {
            idle: BTreeMap::new(),
            writer_id: random() << 64 | random(),
            write_routes: locator.routes(),
            locator,
            retry_timeout,
            connections: BTreeMap::new(),
            unfinished: VecDeque::new(),
            failed: BTreeMap::new(),
            moved: BTreeSet::new(),
        }
    }

    /// As [`Client::cluster_name`].
    pub fn cluster_name(&self) -> Option<&str> {
        self.locator.identity.cluster.as_deref()
    }

    /// How many partitions the cluster has.
    pub fn partition_count(&self) -> u16 {
        self.locator.identity.count
    }

    /// As [`Client::partition_of`].
    pub fn partition_of(&self, key: &[u8]) -> PartitionId {
        self.partitioner().of(key)
    }

    pub(super) fn partitioner(&self) -> Partitioner {
        Partitioner {
            rule: self.locator.identity.rule,
            count: self.partition_count(),
        }
    }

    /// Sends `request` to each node where some of `partitions` are active, with that node's share
    /// of them, and returns the answers. The request must be safe to repeat.
    pub(super) async fn ask<T>(
        &mut self,
        mut partitions: Vec<PartitionId>,
        request: impl Fn(&mut Client, Vec<PartitionId>) -> Reply<'_, T>,
    ) -> Result<Vec<T>, Error> {
        let count = self.partition_count();
        if let Some(&partition) = partitions.iter().find(|&&id| id >= count) {
            return Err(UnknownPartition { partition, count }.into());
        }
        let (mut answers, mut backoff, mut failure) = (Vec::new(), Backoff::default(), None);
        let limit = self.retry_timeout;
        let asking = async {
            while let Some(&first) = partitions.first() {
                let routes = self.locator.routes();
                self.idle.retain(|address, _| routes.up.contains(address));
                let node = routes.node_of(first);
                let is_there = |&id: &PartitionId| routes.node_of(id) == node;
                let share = Vec::from_iter(partitions.iter().copied().filter(is_there));
                let outcome = match node {
                    Some(address) => self.ask_node(address, first, share, &request).await,
                    None => Some(Err(Error::NoActiveCopy(share))),
                };
                match outcome {
                    None => {}
                    Some(Ok(answer)) => {
                        answers.push(answer);
                        partitions.retain(|id| !is_there(id));
                    }
                    Some(Err(cause)) if self.locator.config.retries(Failure::of(&cause)) => {
                        failure = Some(cause);
                        self.pause(&routes, &mut backoff).await;
                    }
                    Some(Err(cause)) => return Err(cause),
                }
            }
            Ok(())
        };
        let asked = timeout(limit, asking).await;
        asked.map_err(|_| failure.unwrap_or(Error::Timeout(limit)))??;
        Ok(answers)
    }

    /// Returns `None` if `partition` moves before the node has answered.
    async fn ask_node<T>(
        &mut self,
        address: &Address,
        partition: PartitionId,
        share: Vec<PartitionId>,
        request: &impl Fn(&mut Client, Vec<PartitionId>) -> Reply<'_, T>,
    ) -> Option<Result<T, Error>> {
        // The connection is put back only once it has answered, so none is left in mid-request.
        let mut idle = self.idle.remove(address);
        idle.take_if(|client| !client.connection.is_quiet());
        let asking = async {
            let mut client = match idle {
                Some(client) => client,
                None => self.locator.connect(address, None).await?,
            };
            let answer = request(&mut client, share).await;
            if matches!(
                answer,
                Ok(_) | Err(Error::Refused { .. } | Error::Document(_))
            ) {
                self.idle.insert(Arc::clone(address), client);
            }
            answer
        };
        tokio::select! {
            biased;
            answer = asking => Some(answer),
            () = self.locator.until_moved(partition, address) => None,
        }
    }

    /// Waits before the next try, for no longer than it takes the routes to differ from `used`.
    pub(super) async fn pause(&mut self, used: &Arc<Routes>, backoff: &mut Backoff) {
        self.locator.refresh();
        let changed = self.locator.until(|routes| !Arc::ptr_eq(routes, used));
        let _ = timeout(backoff.next_delay(), changed).await;
    }
}

impl fmt::Debug for ClusterClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterClient")
            .field("addresses", &self.locator.config.addresses)
            .finish_non_exhaustive()
    }
}
