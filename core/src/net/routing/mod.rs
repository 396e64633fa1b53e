//! Clients of several nodes, which find each partition's active copy and follow it.
//!
//! A `Locator` keeps asking the nodes (`survey`), and `directory` turns their answers into routes.
//! `ClusterClient` and `ClusterSubscription` each own one. `retry` decides what is tried again. A
//! subscription's `feeds` has a `node_feed` for each node that it reads, and keeps its positions in
//! `streams`.

// Each module uses only those before it.
mod notice;
mod retry;

mod config;

mod survey;

mod directory;

mod locator;

mod client;

mod admin;
mod queries;
mod writes;

mod node_feed;
mod streams;

mod feeds;

mod subscription;

pub use client::ClusterClient;
pub use config::RoutingConfig;
pub use notice::Notice;
pub use subscription::ClusterSubscription;

/// A node's `HOST:PORT`. Routes have one for each partition, so it is shared.
type Address = crate::sync::Arc<str>;
