//! Which cluster a node joins, and how it reaches the etcd that the cluster is kept in.

use std::time::Duration;

use tokio::sync::watch;

use super::gateway::Endpoints;
use crate::dcp::SetupError;
use crate::net::connection::{host_and_port, is_loopback};
use crate::net::error::Error;
use crate::net::login::Credentials;
use crate::net::tls::ClientTls;
use crate::sync::Arc;

/// A cluster on etcd, for a [`Node`](crate::net::Node) to join. No method blocks.
///
/// ```no_run
/// # #[cfg(feature = "memory")]
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// use seqfeed::net::{EtcdConfig, Node};
/// use seqfeed::stores::memory::MemoryStore;
/// use seqfeed::{Config, Engine, Role};
///
/// let engine = Engine::open(MemoryStore::new(), Config::new().role(Role::Replica))?;
/// let node = Node::builder(&engine, "a", "127.0.0.1:11210")
///     .cluster(EtcdConfig::new(["http://127.0.0.1:2379"], "orders"))
///     .start()
///     .await?;
/// // ...
/// node.stop().await;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct EtcdConfig {
    urls: Vec<String>,
    pub(in crate::net) cluster: String,
    pub(in crate::net) copies: u8,
    pub(super) lease: Duration,
    tls: Option<ClientTls>,
    credentials: Option<Credentials>,
}

impl EtcdConfig {
    /// `urls` are those of etcd's members, as `http://HOST:PORT` or `https://HOST:PORT`. `cluster`
    /// has 1 to 100 of A-Z, a-z, 0-9, `_`, `-` and `.`.
    pub fn new(
        urls: impl IntoIterator<Item = impl Into<String>>,
        cluster: impl Into<String>,
    ) -> Self {
        Self {
            urls: urls.into_iter().map(Into::into).collect(),
            cluster: cluster.into(),
            copies: 3,
            lease: Duration::from_secs(5),
            tls: None,
            credentials: None,
        }
    }

    /// How many copies each partition has: 1 to 4, and 3 by default. Every node must give the same
    /// number, and a new cluster starts once it has that many nodes.
    pub fn copies(self, copies: u8) -> Self {
        Self { copies, ..self }
    }

    /// How long the node may be out of touch with etcd before its partitions fail over: 2 s to an
    /// hour, in whole seconds, and 5 s by default.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Which certificates to trust. URLs with `https` need this.
    pub fn tls(self, tls: impl Into<ClientTls>) -> Self {
        let tls = Some(tls.into());
        Self { tls, ..self }
    }

    /// Logs in to etcd as this user, who must be able to read and write the prefix
    /// `/seqfeed/CLUSTER/`. etcd is sent the password, so beyond loopback this needs TLS.
    pub fn user(self, credentials: Credentials) -> Self {
        let credentials = Some(credentials);
        Self {
            credentials,
            ..self
        }
    }

    /// Checks every setting.
    pub(super) fn endpoints(&self) -> Result<Arc<Endpoints>, Error> {
        let require = |is_met: bool, reason| is_met.then_some(()).ok_or(SetupError::Config(reason));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        require(
            (1..=100).contains(&self.cluster.len()) && self.cluster.bytes().all(is_allowed),
            "a cluster's name has 1 to 100 of A-Z, a-z, 0-9, _, - and .",
        )?;
        require(
            (1..=4).contains(&self.copies),
            "a cluster has 1 to 4 copies",
        )?;
        require(
            (2..=3600).contains(&self.lease.as_secs()) && self.lease.subsec_nanos() == 0,
            "a lease lasts 2 s to an hour, in whole seconds",
        )?;
        require(!self.urls.is_empty(), "a cluster needs a URL of etcd")?;
        let mut addresses = Vec::new();
        for url in &self.urls {
            let (scheme, address) = url.split_once("://").unwrap_or(("", url));
            let has_tls = self.tls.is_some();
            match scheme {
                "" => {}
                "http" => require(
                    !has_tls,
                    "with TLS for etcd, its URLs must start with https",
                )?,
                "https" => require(
                    has_tls,
                    "an https URL of etcd needs the certificates to trust",
                )?,
                _ => require(false, "a URL of etcd starts with http or https")?,
            }
            require(
                !address.contains('@'),
                "a URL of etcd cannot have a user in it",
            )?;
            let address = address.strip_suffix('/').unwrap_or(address);
            host_and_port(address)?;
            require(
                self.credentials.is_none() || has_tls || is_loopback(address),
                "etcd is sent its user's password, so beyond loopback that needs https",
            )?;
            addresses.push(address.to_owned());
        }
        Ok(Arc::new(Endpoints {
            addresses,
            tls: self.tls.clone(),
            credentials: self.credentials.clone(),
            // There is time to try another endpoint before the lease ends.
            timeout: (self.lease / 3).clamp(Duration::from_secs(1), Duration::from_secs(5)),
            failures: watch::Sender::new(0),
        }))
    }
}
