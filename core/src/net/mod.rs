//! An engine on the network, over TCP or TLS, on tokio.
//!
//! | To | Use |
//! |---|---|
//! | run a replicated node, with moves, failover and a safe rejoin | [`Node`] |
//! | have such nodes fail over and balance by themselves (feature `etcd`) | `EtcdConfig` |
//! | serve an engine to subscribers, replicas and Couchbase's clients | [`Server`] |
//! | keep replicas in step with a server, or take partitions over from it | [`Follower`] |
//! | subscribe to a server | [`RemoteSubscription`] |
//! | read and write a server's documents, or control it | [`Client`] |
//! | read, write or subscribe across a cluster | [`ClusterClient`], [`ClusterSubscription`] |
//!
//! Nothing here blocks: what waits is `async`, and the rest takes only locks that are held for a
//! moment. Nothing calls the store on the runtime's threads, or keeps the engine from closing. Every
//! future needs a tokio runtime with I/O and time enabled.
//!
//! ```
//! # #[cfg(feature = "memory")]
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use seqfeed::net::{Follower, FollowerConfig, Server, ServerConfig};
//! use seqfeed::stores::memory::MemoryStore;
//! use seqfeed::{Config, Engine, Role};
//!
//! let active = Engine::open(MemoryStore::new(), Config::new())?;
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! let address = listener.local_addr()?.to_string();
//! let server = Server::new(&active, ServerConfig::new("a").allow_control())?;
//! tokio::spawn(server.serve(listener));
//!
//! let replica = Engine::open(MemoryStore::new(), Config::new().role(Role::Replica))?;
//! let follower = Follower::new(&replica, FollowerConfig::new("b"))?;
//! follower.follow(&address, [0]).await?;
//!
//! follower.take_over(&address, [0], None).await?;
//! assert_eq!(replica.partition(0)?.info().role, Some(Role::Active));
//! # Ok(()) }
//! # #[cfg(not(feature = "memory"))] fn main() {}
//! ```

// Each group of modules uses only the groups before it.
mod hello;
mod login;
mod tcp;

mod document;

mod error;

#[cfg_attr(not(feature = "etcd"), allow(dead_code, unused_imports))]
mod coordinated;
mod local_engine;
mod protocol;
mod silence;
mod socket;
mod status;
mod tls;

mod connection;

mod client;
mod remote;

mod client_admin;
mod client_cluster;
mod routing;

#[cfg(feature = "etcd")]
mod etcd;
mod follower;

mod server;

mod node;

#[doc(inline)]
pub use crate::cluster::{Severity, coordinator::MemberState};
pub use client::{Client, StartedWrite};
pub use connection::ClientConfig;
pub use coordinated::{ClusterStatus, MemberStatus, Placement};
pub use document::{Answer, Condition, Content, Document, Documents, Key, Refusal, Write, Written};
pub use error::Error;
#[cfg(feature = "etcd")]
pub use etcd::EtcdConfig;
pub use follower::{Follower, FollowerConfig, SourceStats};
pub use login::Credentials;
pub use node::{Health, Node, NodeBuilder};
pub use remote::RemoteSubscription;
pub use routing::{ClusterClient, ClusterSubscription, Notice, RoutingConfig};
pub use server::{Server, ServerConfig, ServerStats};
pub use status::{PartitionStatus, StreamStats};
pub use tls::{ClientTls, ServerTls};
