//! `Node`, which joins a server and a follower on one engine. Hosts and `seqfeed serve` run one.
//! `builder` starts it, a background task watches its peers, and `health` reports what that finds.
//! On etcd, `cluster` runs a coordinator in place of that task.

mod builder;
#[cfg(feature = "etcd")]
mod cluster;
mod health;

pub use builder::NodeBuilder;
pub use health::Health;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;

use super::error::Error;
use super::follower::Follower;
use super::local_engine::{check_manual, checked_partitions};
use super::server::Server;
use crate::change::PartitionId;
use crate::cluster::{PeerSummary, commands};
use crate::debug::debug_fields;
use crate::engine::Engine;
use crate::sync::{Arc, Mutex};

/// How long a node waits before it asks again about the copies that no stream connects it to.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// What the peers last reported about each partition.
type PeerSummaries = Arc<Mutex<BTreeMap<PartitionId, PeerSummary>>>;

/// An engine that serves its partitions to other nodes, and follows them.
///
/// A node saves its sources and its peers' addresses with each partition. At its start it asks them
/// whether it has been replaced, before it takes a write. While any stream is missing it asks again
/// every second: it stops a copy that has been replaced, and has replicas follow the new one.
///
/// By itself a node holds no election. With the feature `etcd`, `NodeBuilder::cluster` has it fail
/// over, move and rejoin with no operator. Other nodes and the `seqfeed` command can send it admin requests.
/// Dropping it closes its connections at once, and leaves the engine open. No method blocks.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
/// # #[cfg(feature = "memory")] {
/// use seqfeed::net::Node;
/// use seqfeed::stores::memory::MemoryStore;
/// use tokio::net::TcpListener;
/// use seqfeed::{Config, Engine, Role};
///
/// let first = Engine::open(MemoryStore::new(), Config::new())?;
/// let listener = TcpListener::bind("127.0.0.1:0").await?;
/// let at_a = listener.local_addr()?.to_string();
/// let a = Node::builder(&first, "a", &at_a).listener(listener).start().await?;
///
/// let second = Engine::open(MemoryStore::new(), Config::new().role(Role::Replica))?;
/// let listener = TcpListener::bind("127.0.0.1:0").await?;
/// let at_b = listener.local_addr()?.to_string();
/// let b = Node::builder(&second, "b", &at_b).listener(listener).replica_of(&at_a).start().await?;
///
/// // The partition moves to b, and a becomes its replica.
/// b.follower().take_over(&at_a, [0], Some(&at_b)).await?;
/// assert_eq!(second.partition(0)?.info().role, Some(Role::Active));
/// assert_eq!(first.partition(0)?.info().role, Some(Role::Replica));
///
/// a.stop().await;
/// b.stop().await;
/// # }
/// # Ok(()) }
/// ```
pub struct Node {
    address: SocketAddr,
    server: Server,
    follower: Follower,
    summaries: PeerSummaries,
    serving: JoinSet<()>,
    watching: JoinSet<()>,
    #[cfg(feature = "etcd")]
    member: Option<Arc<cluster::ClusterMember>>,
}

impl Node {
    /// Describes a node on `engine`, which may be an adapter's feed. `name` is its own in a
    /// [`Topology`](crate::Topology). It listens on `address`, which is `HOST:PORT`, and the other
    /// nodes are told to reach it there.
    pub fn builder<'a>(
        engine: &'a impl AsRef<Engine>,
        name: impl Into<String>,
        address: impl Into<String>,
    ) -> NodeBuilder<'a> {
        NodeBuilder::new(engine.as_ref(), name.into(), address.into())
    }

    /// Returns the address that the node listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Returns the node's server, which has the statistics.
    pub fn server(&self) -> &Server {
        &self.server
    }

    /// Returns the node's follower, to change sources, to rejoin, or to take partitions over.
    pub fn follower(&self) -> &Follower {
        &self.follower
    }

    /// Makes the best copy of each partition active, among this node's and those at `others`.
    /// Returns the partitions that were not active before.
    ///
    /// It first seals every copy that it can reach. The winner keeps the topology if those copies
    /// make a majority of it, and they follow the winner. Otherwise it has none.
    ///
    /// # Errors
    ///
    /// If, for any partition, another copy is active or ahead, the copy is not whole, or too few
    /// members of the topology answer to rule out a durable write that it lacks.
    /// [`Engine::promote_accepting_loss`] overrides that.
    pub async fn promote(
        &self,
        partitions: impl IntoIterator<Item = PartitionId>,
        others: &[&str],
    ) -> Result<Vec<PartitionId>, Error> {
        let transport = self.follower.transport();
        let partitions = checked_partitions(transport.table, partitions)?;
        check_manual(transport.table, &partitions)?;
        let others = Vec::from_iter(others.iter().map(|&address| address.to_owned()));
        Ok(commands::promote(&transport, &others, &partitions, false).await?)
    }

    /// Lets the partitions that were active before a restart, with replicas in their topology, take
    /// writes again. Returns them.
    ///
    /// # Errors
    ///
    /// If, for any partition, a copy that can be reached has been promoted or is ahead.
    pub async fn confirm(
        &self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionId>, Error> {
        let transport = self.follower.transport();
        let partitions = checked_partitions(transport.table, partitions)?;
        check_manual(transport.table, &partitions)?;
        Ok(commands::confirm(&transport, &partitions).await?)
    }

    /// Returns what is wrong with this node, or with the chains of its partitions.
    pub fn health(&self) -> Health {
        #[cfg(feature = "etcd")]
        if let Some(member) = &self.member {
            return member.health();
        }
        Health::of(&self.follower, &self.summaries.lock())
    }

    /// Whether the node's active copies are still the cluster's. That is always so without etcd.
    ///
    /// The server checks this for its documents. A host that reads or writes its store directly should
    /// check it before it starts, and again before it answers. Durable writes are safe without it.
    pub fn has_lease(&self) -> bool {
        self.server.has_lease()
    }

    /// Takes no more requests, gives those under way up to 5 s to be answered, and stops following.
    /// On etcd it first hands its partitions over, and gives up if that stalls for 10 s.
    pub async fn stop(mut self) {
        #[cfg(feature = "etcd")]
        if let Some(member) = self.member.take() {
            member.hand_over_all().await;
            // The requests under way need the lease.
            self.server.stop();
            self.serving.join_next().await;
            self.watching.shutdown().await;
            return member.leave().await;
        }
        self.watching.shutdown().await;
        self.server.stop();
        self.serving.join_next().await;
    }
}

async fn watch(follower: Follower, summaries: PeerSummaries) {
    let transport = follower.transport();
    let all = Vec::from_iter(0..transport.table.count());
    while !transport.table.is_closed() {
        let found = commands::watch(&transport, &all).await;
        *summaries.lock() = found.into_iter().collect();
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}

debug_fields!(Node { address, server });
