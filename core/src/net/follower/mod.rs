//! `Follower`, which keeps an engine's replicas in step with their sources. A host or a `Node` owns
//! it. Each source has one `task`, which shares a `link` with the follower, and each partition is
//! assigned to at most one link. Changes of role are decided by `cluster::commands`, which acts
//! through `transport`.

mod backoff;
mod config;
mod isolate;
mod link;
mod task;
mod transport;

pub use config::FollowerConfig;
pub(super) use config::OwnAddress;
pub use link::SourceStats;
pub(super) use transport::TcpTransport;

use std::collections::BTreeMap;

use tokio::task::JoinSet;

use super::connection::host_and_port;
use super::error::Error;
use super::local_engine::{check_manual, checked_partitions};
use crate::change::PartitionId;
use crate::cluster::Report;
use crate::cluster::commands::{self, FollowMode};
use crate::dcp::check_node_name;
use crate::debug::debug_fields;
use crate::engine::Engine;
use crate::partition::PartitionTable;
use crate::sync::{Arc, Mutex};
use link::SourceLink;

/// Keeps an engine's replicas in step with their sources, over one connection to each.
///
/// A follower reconnects, and asks for a stream again, with a backoff of 50 ms to 5 s, and each
/// replica resumes from what it has stored. It is cheap to clone, and stops when the last clone is
/// dropped. No method blocks.
///
/// # Examples
///
/// The server at `address` is named `a`, and serves `engine`.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
/// # #[cfg(feature = "memory")] {
/// use seqfeed::net::{Follower, FollowerConfig};
/// use seqfeed::stores::memory::MemoryStore;
/// use seqfeed::{Config, DurabilityLevel, Edit, Engine, Role, Seqno, Topology};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # use seqfeed::net::{Server, ServerConfig};
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let address = listener.local_addr()?.to_string();
/// # tokio::spawn(Server::new(&engine, ServerConfig::new("a"))?.serve(listener));
/// let replica = Engine::open(MemoryStore::new(), Config::new().role(Role::Replica))?;
/// let follower = Follower::new(&replica, FollowerConfig::new("b"))?;
/// follower.follow(&address, [0]).await?;
///
/// // A synchronous write returns once the replica has it.
/// engine.set_topology(0, Topology::new(["a", "b"])?)?;
/// engine.prepare(0, Edit::put(b"tea", b"2"), DurabilityLevel::Majority)?.await?;
/// assert_eq!(follower.sources()[0].replicas, [0]);
/// assert!(replica.partition(0)?.high_seqno() > Seqno::ZERO);
/// # }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Follower(Arc<FollowerState>);

struct FollowerState {
    table: Arc<PartitionTable>,
    config: FollowerConfig,
    /// Serialises changes of source, from the call of `remember` until they take effect.
    source_lock: tokio::sync::Mutex<()>,
    links: Mutex<Links>,
}

debug_fields!(FollowerState { config });

#[derive(Default)]
struct Links {
    by_address: BTreeMap<String, Arc<SourceLink>>,
    tasks: JoinSet<()>,
}

impl Follower {
    /// A follower that follows nothing yet.
    ///
    /// # Errors
    ///
    /// If its name is empty or too long.
    pub fn new(engine: &Engine, config: FollowerConfig) -> Result<Self, Error> {
        check_node_name(&config.name)?;
        let table = Arc::clone(&engine.internals.table);
        Ok(Self(Arc::new(FollowerState {
            table,
            config,
            source_lock: Default::default(),
            links: Mutex::default(),
        })))
    }

    /// Has the replicas `partitions` follow the server at `source`, which is `HOST:PORT`. It does not
    /// wait for the source.
    ///
    /// A replica rolls back the plain writes that its source lacks. It takes no stream from a
    /// source that lacks a durable write, is of an older term, or shares no history with it.
    /// [`sources`](Self::sources) then reports that.
    ///
    /// # Errors
    ///
    /// If the address or a partition is not valid, a partition is not a replica, or the host fails
    /// to [remember](FollowerConfig::remember). Then nothing has changed.
    pub async fn follow(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        self.run(source, partitions, FollowMode::Replicas)
            .await
            .map(drop)
    }

    /// As [`follow`](Self::follow), but it asks the source first, and a partition that was active
    /// here becomes a replica if the source has taken its place. One that is not active on the
    /// source is left as it is. Returns the partitions that now follow.
    ///
    /// The changes that the source lacks go to [`Engine::on_discard`].
    ///
    /// # Errors
    ///
    /// As `follow`, or if the source cannot be asked, or would be refused for any partition.
    pub async fn rejoin(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionId>, Error> {
        self.run(source, partitions, FollowMode::WhereActive).await
    }

    /// As [`rejoin`](Self::rejoin), even if the partitions must give up durable writes, or all that
    /// they hold. That is accepted once, and only for the history that the source has now.
    ///
    /// # Errors
    ///
    /// If the address or a partition is not valid, or the source cannot be asked.
    pub async fn follow_afresh(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        self.run(source, partitions, FollowMode::AcceptingLoss)
            .await
            .map(drop)
    }

    pub(super) async fn run(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
        mode: FollowMode,
    ) -> Result<Vec<PartitionId>, Error> {
        let partitions = checked_partitions(&self.0.table, partitions)?;
        check_manual(&self.0.table, &partitions)?;
        host_and_port(source)?;
        Ok(commands::follow(&self.transport(), source, &partitions, mode).await?)
    }

    /// Moves `partitions` here from the server at `source`, which must
    /// [allow control](crate::net::ServerConfig::allow_control). Its writers are refused only for
    /// the last round trips. It ends as a replica, and its topology comes here. If `own_address`
    /// is given, it then follows this node there, and so do its other replicas that can be reached.
    ///
    /// The source must hold all that any reachable copy does. If this node was created active and
    /// has never been written to, all of it becomes the source's replica first. Calling this again
    /// finishes a move that was interrupted, even by a restart of either node.
    ///
    /// # Errors
    ///
    /// If the source cannot be reached or refuses, or a partition has
    /// [not moved](Error::RoleChange). Those that did move are finished all the same.
    pub async fn take_over(
        &self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
        own_address: Option<&str>,
    ) -> Result<(), Error> {
        let table = &self.0.table;
        let partitions = checked_partitions(table, partitions)?;
        check_manual(table, &partitions)?;
        let all = Vec::from_iter(0..table.count());
        host_and_port(source)?;
        own_address.map(host_and_port).transpose()?;
        let transport = self.transport();
        Ok(commands::take_over(&transport, source, (&partitions, &all), own_address).await?)
    }

    /// Returns the address at which the others reach this node, if it has only one.
    pub(super) fn own_address(&self) -> Option<&str> {
        match self.0.config.address.as_ref()? {
            OwnAddress::Fixed(address) => Some(address),
            OwnAddress::Port(_) => None,
        }
    }

    pub(super) fn transport(&self) -> TcpTransport<'_> {
        TcpTransport {
            table: &self.0.table,
            name: &self.0.config.name,
            follower: Some(self),
        }
    }

    /// Returns each source that a replica follows at the moment.
    pub fn sources(&self) -> Vec<SourceStats> {
        let links = self.0.links.lock();
        let all = links.by_address.values().map(|link| link.stats());
        all.filter(|source| !source.replicas.is_empty()).collect()
    }

    /// Starts streaming every partition that has a saved source.
    pub(super) async fn follow_all_saved(&self) {
        let _guard = self.0.source_lock.lock().await;
        self.follow_saved(0..self.0.table.count());
    }

    /// The caller must hold `source_lock`, or a step could save another source meanwhile.
    fn follow_saved(&self, partitions: impl IntoIterator<Item = PartitionId>) {
        let mut by_source = BTreeMap::<_, Vec<_>>::new();
        for partition in partitions {
            let report = Report::read(&self.0.table, partition);
            if report.state.role.follows() {
                let of_source = by_source.entry(report.source().map(String::from));
                of_source.or_default().push(partition);
            }
        }
        let Links { by_address, tasks } = &mut *self.0.links.lock();
        while tasks.try_join_next().is_some() {}
        for (source, partitions) in by_source {
            by_address.retain(|address, link| {
                Some(address) == source.as_ref() || link.release(&partitions)
            });
            let Some(source) = source else { continue };
            let link = by_address.entry(source).or_insert_with_key(|source| {
                let link = SourceLink::new(&self.0.table, source);
                tasks.spawn(task::run(Arc::clone(&link), self.0.config.clone()));
                link
            });
            link.assign(&partitions);
        }
    }
}
