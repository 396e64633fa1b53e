//! Where a node listens and whom it lets in, which `--data` and `--sqlite` share.
//!
//! All of it is checked before any store is opened.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use seqfeed::net::{ClientConfig, Credentials, ServerConfig, ServerTls};
use tokio::net::TcpListener;

use super::certificate::{self, Certificate};
use super::{ServeArguments, open_files};

pub struct Network {
    /// How the node connects to others.
    pub client: ClientConfig,
    credentials: Option<Credentials>,
    tls: Option<ServerTls>,
    allows_plain_without_tls: bool,
    max_connections: usize,
    addresses: Vec<SocketAddr>,
    http_addresses: Vec<SocketAddr>,
}

impl Network {
    pub fn new(arguments: &ServeArguments) -> Result<Self> {
        let max_connections = open_files::max_connections(arguments.max_connections)?;
        let credentials = arguments.access.credentials()?;
        let client = arguments.access.config_as(credentials.clone())?;
        let tls = arguments.tls_cert.as_ref().zip(arguments.tls_key.as_ref());
        let certificate = (tls.map(|(chain, key)| Certificate::load(chain, key))).transpose()?;
        certificate::reload_at_hangup(certificate.clone())?;
        let tls = certificate.map(Certificate::into_config).transpose()?;
        let http = arguments.http.as_deref().unwrap_or("127.0.0.1:0");
        Ok(Self {
            addresses: resolve(&arguments.listen, credentials.is_some())?,
            http_addresses: resolve(http, credentials.is_some())?,
            client,
            credentials,
            tls: tls.map(Into::into),
            allows_plain_without_tls: arguments.allow_plain_without_tls,
            max_connections,
        })
    }

    pub fn has_user(&self) -> bool {
        self.credentials.is_some()
    }

    /// Returns the server's listener, and that for HTTP.
    pub async fn listen(&self) -> Result<(TcpListener, TcpListener)> {
        Ok((
            listen(&self.addresses).await?,
            listen(&self.http_addresses).await?,
        ))
    }

    pub fn configure(self, config: ServerConfig) -> ServerConfig {
        let mut config = config.max_connections(self.max_connections);
        if self.allows_plain_without_tls {
            config = config.allow_plain_without_tls();
        }
        let config = self
            .credentials
            .into_iter()
            .fold(config, ServerConfig::user);
        self.tls.into_iter().fold(config, ServerConfig::tls)
    }
}

fn resolve(address: &str, has_user: bool) -> Result<Vec<SocketAddr>> {
    let resolved = address
        .to_socket_addrs()
        .with_context(|| format!("cannot listen on {address:?}, as HOST:PORT"))?;
    let resolved = Vec::from_iter(resolved);
    let is_private = resolved
        .iter()
        .all(|address| address.ip().to_canonical().is_loopback());
    ensure!(
        is_private || has_user,
        "{address} is not a loopback address; give --user and a password to listen there"
    );
    Ok(resolved)
}

async fn listen(addresses: &[SocketAddr]) -> Result<TcpListener> {
    let listener = TcpListener::bind(addresses).await;
    let first = addresses
        .first()
        .map_or("nothing".to_owned(), ToString::to_string);
    listener.with_context(|| format!("cannot listen on {first}"))
}
