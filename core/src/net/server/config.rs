//! A server's settings, which a host or a `Node` passes to `Server::new`.

use std::time::Duration;

use crate::dcp::require;
use crate::dcp::wire::{Invalid, Status};
use crate::debug::debug_fields;
use crate::net::coordinated::Coordinated;
use crate::net::document::Documents;
use crate::net::follower::{Follower, SourceStats};
use crate::net::login::Credentials;
use crate::net::tls::ServerTls;
use crate::sync::Arc;

/// How a connection has reached the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ListenerInfo {
    pub(super) port: u16,
    /// Whether a password may be sent as it is, in a PLAIN login or over HTTP.
    pub(super) allows_plain: bool,
}

/// How to make a [`Server`](super::Server). By default it serves only loopback, where anyone may
/// read the feed, and nobody may change anything. No method blocks.
#[derive(Clone)]
#[must_use]
pub struct ServerConfig {
    pub(super) name: String,
    pub(in crate::net) credentials: Option<Credentials>,
    pub(super) tls: Option<ServerTls>,
    pub(super) documents: Option<Arc<dyn Documents>>,
    pub(super) allows_control: bool,
    allows_subscriber_drops: bool,
    pub(super) allows_plain_without_tls: bool,
    /// Set by a [`Node`](crate::net::Node), which saves its replicas' addresses for a restart.
    pub(in crate::net) remembers_peers: bool,
    pub(super) follower: Option<Follower>,
    /// Set by a node whose cluster is on etcd.
    pub(in crate::net) cluster: Option<Arc<dyn Coordinated>>,
    pub(in crate::net) http_port: Option<u16>,
    pub(super) max_connections: usize,
    pub(super) max_buffered_bytes: usize,
    pub(super) login_timeout: Duration,
}

impl ServerConfig {
    /// `name` is this node's name in a [`Topology`](crate::Topology), of 1 to 250 bytes.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            credentials: None,
            tls: None,
            documents: None,
            allows_control: false,
            allows_subscriber_drops: false,
            allows_plain_without_tls: false,
            remembers_peers: false,
            follower: None,
            cluster: None,
            http_port: None,
            max_connections: 1024,
            max_buffered_bytes: 128 << 20,
            login_timeout: Duration::from_secs(10),
        }
    }

    /// Allows nothing but the handshake until a client has logged in as this user, with
    /// SCRAM-SHA512, SCRAM-SHA256, SCRAM-SHA1 or PLAIN. The name and the password have 1 to 512 bytes.
    ///
    /// A listener beyond loopback needs a user, and there PLAIN and HTTP need TLS.
    pub fn user(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Takes PLAIN and HTTP logins without TLS beyond loopback too, where anyone on the path can read
    /// the password.
    pub fn allow_plain_without_tls(mut self) -> Self {
        self.allows_plain_without_tls = true;
        self
    }

    /// Takes only TLS connections.
    pub fn tls(mut self, tls: impl Into<ServerTls>) -> Self {
        self.tls = Some(tls.into());
        self
    }

    /// Passes get, set, add, replace and delete on to the host. Without this they are refused.
    pub fn documents(mut self, documents: impl Documents) -> Self {
        self.documents = Some(Arc::new(documents));
        self
    }

    /// Lets clients set roles and topologies, take partitions over, feed replicas, and drop named
    /// subscribers. It also lets a replica that has a later term stop this node's copy.
    pub fn allow_control(mut self) -> Self {
        self.allows_control = true;
        self
    }

    /// Lets clients drop named subscribers, without the rest of [`allow_control`](Self::allow_control).
    pub fn allow_subscriber_drops(mut self) -> Self {
        self.allows_subscriber_drops = true;
        self
    }

    /// Reports on this node's follower, and sends clients on to its sources. With
    /// [`allow_control`](Self::allow_control), clients can also tell it what to follow or take over.
    pub fn follower(mut self, follower: Follower) -> Self {
        self.follower = Some(follower);
        self
    }

    /// Sends Couchbase's clients to the host's own plain HTTP server on this port, and not to this
    /// server's REST routes. They send their password there as it is.
    pub fn http_port(mut self, port: u16) -> Self {
        self.http_port = Some(port);
        self
    }

    /// How many connections there can be at once: 1,024 by default. One more evicts the oldest that
    /// has yet to log in or to send a request. If there is none, the new one gets an error that states the
    /// limit.
    pub fn max_connections(mut self, max_connections: usize) -> Self {
        self.max_connections = max_connections;
        self
    }

    /// How much all connections together may hold: 128 MiB by default. Half is for requests under
    /// way and their replies, and half for what feeds have yet to send. A request, or a batch for
    /// each of the runtime's threads, may overshoot it.
    ///
    /// At the limit connections wait their turn. One that keeps others waiting, and has moved no
    /// byte for 5 s, is closed.
    pub fn max_buffered_bytes(mut self, max_buffered_bytes: usize) -> Self {
        self.max_buffered_bytes = max_buffered_bytes;
        self
    }

    /// How long a client has for its TLS handshake and its login together. 10 s by default.
    pub fn login_timeout(mut self, login_timeout: Duration) -> Self {
        self.login_timeout = login_timeout;
        self
    }

    pub(super) fn check_control(&self) -> Result<(), Invalid> {
        let message = match (&self.documents, &self.follower) {
            (None, None) => "the server is read-only, and does not allow control",
            _ => "the server does not allow control",
        };
        require(self.allows_control, Invalid::new(Status::EACCESS, message))
    }

    /// As `check_control`, for a change that would compete with a coordinator's.
    pub(super) fn check_manual_control(&self) -> Result<(), Invalid> {
        let message = "the node's cluster decides roles by itself, on etcd";
        require(
            self.cluster.is_none(),
            Invalid::new(Status::EACCESS, message),
        )?;
        self.check_control()
    }

    pub(super) fn check_subscriber_drops(&self) -> Result<(), Invalid> {
        let message = "the server does not let clients drop subscribers; `serve --sqlite` needs --allow-subscriber-drops";
        let is_allowed = self.allows_control || self.allows_subscriber_drops;
        require(is_allowed, Invalid::new(Status::EACCESS, message))
    }

    /// Returns the sources that the server's follower has, if there is a follower.
    pub(super) fn followed(&self) -> Vec<SourceStats> {
        self.follower.as_ref().map_or(Vec::new(), Follower::sources)
    }
}

debug_fields!(ServerConfig {
    name,
    tls,
    allows_control,
    max_connections
});
