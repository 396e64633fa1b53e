//! A node's settings, and its start. The server answers other nodes during the start, but keeps
//! clients waiting until the roles of the partitions are decided.

use std::net::IpAddr;

use tokio::net::TcpListener;
use tokio::task::JoinSet;

#[cfg(feature = "etcd")]
use super::cluster::ClusterMember;
use super::{Node, PeerSummaries, watch};
use crate::cluster::commands::{self, FollowMode};
use crate::dcp::SetupError;
use crate::debug::debug_fields;
use crate::engine::Engine;
use crate::net::connection::{ClientConfig, host_and_port};
use crate::net::error::Error;
#[cfg(feature = "etcd")]
use crate::net::etcd::EtcdConfig;
use crate::net::follower::{Follower, FollowerConfig, OwnAddress};
use crate::net::login::Credentials;
use crate::net::server::{Server, ServerConfig};
use crate::partition::Discarded;
use crate::store_api::BoxError;

/// How to start a [`Node`]. No method blocks.
#[must_use]
pub struct NodeBuilder<'a> {
    engine: &'a Engine,
    name: String,
    address: String,
    listener: Option<TcpListener>,
    source: Option<(String, FollowMode)>,
    credentials: Option<Credentials>,
    server: ServerConfig,
    client: ClientConfig,
    #[cfg(feature = "etcd")]
    cluster: Option<EtcdConfig>,
}

impl<'a> NodeBuilder<'a> {
    pub(super) fn new(engine: &'a Engine, name: String, address: String) -> Self {
        Self {
            engine,
            server: ServerConfig::new(&name),
            name,
            address,
            listener: None,
            source: None,
            credentials: None,
            client: ClientConfig::new(),
            #[cfg(feature = "etcd")]
            cluster: None,
        }
    }

    /// Has the node follow the one at `source`. It is safe to give this at every start: it undoes no
    /// move or promotion, and a partition that was active follows only if `source` has replaced it.
    ///
    /// Open a new replica's engine with [`Config::role`](crate::Config::role) set to replica.
    pub fn replica_of(self, source: impl Into<String>) -> Self {
        let source = Some((source.into(), FollowMode::ByDefault));
        Self { source, ..self }
    }

    /// As [`replica_of`](Self::replica_of), but for every partition, whatever source it has now. The
    /// start fails if one was active, and `source` cannot show that it has taken its place.
    pub fn rejoin(self, source: impl Into<String>) -> Self {
        let source = Some((source.into(), FollowMode::Rejoin));
        Self { source, ..self }
    }

    /// Has the node join a cluster on etcd, which then decides its roles, sources and topologies for
    /// as long as the engine is open. Manual changes of those are refused, and every synchronous write
    /// is persisted on a majority.
    ///
    /// Open a new node's engine with [`Config::role`](crate::Config::role) set to replica. A host that
    /// makes plain writes needs [`on_discard`](Self::on_discard), or it may not rejoin by itself.
    #[cfg(feature = "etcd")]
    pub fn cluster(self, cluster: EtcdConfig) -> Self {
        let cluster = Some(cluster);
        Self { cluster, ..self }
    }

    /// Sets the engine's [handler](Engine::on_discard) for the changes that a rollback discards.
    /// Without one, a partition that was active keeps those, and does not follow its source.
    pub fn on_discard(
        self,
        handler: impl Fn(Discarded<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.engine.on_discard(handler);
        self
    }

    /// The user that clients log in as, and that this node logs in to the others as. Any address but
    /// loopback needs one.
    pub fn user(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Changes the server's other settings, such as its TLS and its documents.
    pub fn server(self, change: impl FnOnce(ServerConfig) -> ServerConfig) -> Self {
        let server = change(self.server);
        Self { server, ..self }
    }

    /// How to connect to the other nodes.
    pub fn client(self, client: ClientConfig) -> Self {
        Self { client, ..self }
    }

    /// Serves `listener`. The node's address is then only what the other nodes are told.
    pub fn listener(self, listener: TcpListener) -> Self {
        let listener = Some(listener);
        Self { listener, ..self }
    }

    /// Asks the peers that can be reached about the node's partitions, and starts to serve and to
    /// follow. A silent peer delays the start by 4 s each time that it is asked.
    ///
    /// A partition that was active with no replica in its topology takes writes again, unless a peer
    /// has replaced it or is ahead. One with replicas there waits to be [confirmed](Node::confirm).
    ///
    /// # Errors
    ///
    /// If a setting is not valid, it cannot listen, or a partition may not follow the source given.
    /// On etcd, also if that refuses its user, or the node differs from its cluster, or has data and is
    /// not a member. It starts while etcd is down, and joins later.
    pub async fn start(mut self) -> Result<Node, Error> {
        let (host, port) = host_and_port(&self.address)?;
        let listener = match self.listener {
            Some(listener) => listener,
            None => TcpListener::bind((host, port))
                .await
                .map_err(|cause| Error::Listen {
                    address: self.address.clone(),
                    cause,
                })?,
        };
        let address = listener.local_addr()?;
        if let Some(credentials) = self.credentials {
            self.server = self.server.user(credentials.clone());
            self.client = self.client.user(credentials);
        }
        if self.server.credentials.is_none() && !address.ip().to_canonical().is_loopback() {
            let reason =
                "a node that listens beyond loopback needs a user, since it takes admin requests";
            return Err(SetupError::Config(reason).into());
        }

        let mut config = FollowerConfig::new(self.name).client(self.client);
        let port = if port == 0 { address.port() } else { port };
        config.address = Some(match host.parse::<IpAddr>() {
            Ok(ip) if ip.is_unspecified() => OwnAddress::Port(port),
            Ok(IpAddr::V6(ip)) => OwnAddress::Fixed(format!("[{ip}]:{port}")),
            _ => OwnAddress::Fixed(format!("{host}:{port}")),
        });
        let follower = Follower::new(self.engine, config)?;
        let mut config = self.server.allow_control().follower(follower.clone());
        config.remembers_peers = true;
        #[cfg(feature = "etcd")]
        let member = match self.cluster {
            Some(_) if self.source.is_some() => {
                return Err(SetupError::Config(
                    "a node on etcd is given its sources by its cluster",
                )
                .into());
            }
            Some(cluster) => {
                let member =
                    ClusterMember::new(cluster, follower.clone(), config.http_port).await?;
                config.cluster = Some(member.clone());
                Some(member)
            }
            None => None,
        };
        let server = Server::new(self.engine, config)?;
        if !self.engine.internals.table.discard_handler.is_set() {
            self.engine.on_discard(keep_own_writes);
        }
        let accepting = server.clone().check_listener(listener)?;
        let mut node = Node {
            address,
            server,
            follower,
            summaries: PeerSummaries::default(),
            serving: JoinSet::new(),
            watching: JoinSet::new(),
            #[cfg(feature = "etcd")]
            member,
        };
        let (transport, all) = (
            node.follower.transport(),
            Vec::from_iter(0..self.engine.partition_count()),
        );
        #[cfg(feature = "etcd")]
        if let Some(member) = &node.member {
            commands::mark_new_replicas(&transport, &all).await?;
            node.serving.spawn(accepting);
            member.spawn(&mut node.watching);
            return Ok(node);
        }

        node.server.set_starting(true);
        let serve = || drop(node.serving.spawn(accepting));
        let source = (self.source.as_ref()).map(|(source, mode)| (source.as_str(), *mode));
        if let Some((source, _)) = source {
            host_and_port(source)?;
        }
        commands::start(&transport, source, &all, serve).await?;
        node.server.set_starting(false);
        node.follower.follow_all_saved().await;
        (node.watching).spawn(watch(node.follower.clone(), node.summaries.clone()));
        Ok(node)
    }
}

/// The default discard handler. It refuses to discard a former active copy's own writes, which are
/// on no other disk.
fn keep_own_writes(discarded: Discarded<'_>) -> Result<(), BoxError> {
    match discarded.was_active() {
        true => Err("the host has set no handler; give the node one with `on_discard`".into()),
        false => Ok(()),
    }
}

debug_fields!(NodeBuilder<'_> { name, address, source });
