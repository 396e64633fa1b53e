//! The settings of a `ClusterClient` or a `ClusterSubscription`.

use std::time::Duration;

use super::notice::{Notice, NoticeHandler};
use super::retry::Failure;
use crate::debug::debug_fields;
use crate::net::connection::ClientConfig;
use crate::net::error::Error;
use crate::sync::Arc;

/// Where a cluster is, and how to follow its partitions. No method blocks.
#[derive(Clone)]
#[must_use]
pub struct RoutingConfig {
    pub(super) addresses: Vec<String>,
    pub(super) client: ClientConfig,
    pub(super) retry_timeout: Duration,
    pub(super) reconnects: bool,
    pub(super) on_notice: Option<NoticeHandler>,
}

impl RoutingConfig {
    /// Takes 1 to 256 addresses of the form `HOST:PORT`. The nodes that they list are used too.
    ///
    /// Any one node of a cluster on etcd lists all. Any other lists only its sources, so give each
    /// node that may be promoted.
    pub fn new(addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            addresses: addresses.into_iter().map(Into::into).collect(),
            client: ClientConfig::new(),
            retry_timeout: Duration::from_secs(30),
            reconnects: true,
            on_notice: None,
        }
    }

    /// How to connect to each node.
    pub fn client(mut self, client: ClientConfig) -> Self {
        self.client = client;
        self
    }

    /// How long a call of a [`ClusterClient`](super::ClusterClient) may take. 30 s by default. It also
    /// bounds a subscription's `close`, and the waits of one that does not reconnect.
    pub fn retry_timeout(mut self, retry_timeout: Duration) -> Self {
        self.retry_timeout = retry_timeout;
        self
    }

    /// Whether to go on when a connection that is needed fails. True by default. Moves are followed
    /// either way.
    ///
    /// A subscription that does not reconnect, and has one address of a node that is not on etcd,
    /// follows nothing. It reads that node's copies, as a
    /// [`RemoteSubscription`](crate::net::RemoteSubscription) does.
    pub fn reconnect(mut self, reconnects: bool) -> Self {
        self.reconnects = reconnects;
        self
    }

    /// Calls `handler` as each outage starts and ends. It may be called on any of the runtime's
    /// threads, and must not block.
    pub fn on_notice(mut self, handler: impl Fn(Notice<'_>) + Send + Sync + 'static) -> Self {
        self.on_notice = Some(Arc::new(handler));
        self
    }

    pub(super) fn retries(&self, failure: Failure) -> bool {
        failure == Failure::Refused || (failure == Failure::Lost && self.reconnects)
    }

    pub(super) fn timeout_error(&self) -> Error {
        Error::Timeout(self.retry_timeout)
    }
}

debug_fields!(RoutingConfig {
    addresses,
    client,
    retry_timeout,
    reconnects
});
