//! Serving an engine.

// Each module uses only those before it.
mod config;
mod counters;
mod liveness;
mod subscriber;

mod cluster;
mod feed;
mod replies;

mod shared;

mod handshake;
mod stats;

mod queries;

mod orders;

mod session;

pub use config::ServerConfig;
pub use stats::ServerStats;

use std::fmt;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tracing::Instrument;

use super::error::Error;
use super::login::Account;
use super::socket::{self, Io};
use super::tcp::SharedStream;
use crate::dcp::{SetupError, check_node_name};
use crate::engine::Engine;
use crate::sync::{Arc, Mutex};
use counters::Counters;
use session::{Entrance, GRACE};
use shared::Shared;

/// Accepting fails while the process has no file descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves an engine to [subscribers](super::RemoteSubscription), [followers](super::Follower),
/// [clients](super::Client), and Couchbase's own clients. It is cheap to clone.
///
/// A frame has up to 30 MiB, and before login up to 4 KiB. No method blocks.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

/// One of the connections that a server may have.
struct Place(Arc<Shared>);

impl Place {
    fn take(shared: &Arc<Shared>) -> Option<Self> {
        let is_free = shared
            .counters
            .connections
            .add_within(1, shared.config.max_connections as u64);
        shared.counters.refused_connections.add((!is_free).into());
        is_free.then(|| Self(Arc::clone(shared)))
    }

    async fn serve(
        self,
        io: impl Io + 'static,
        entrance: Entrance,
        stream: Option<SharedStream>,
    ) -> Result<(), Error> {
        let timeout = self.0.config.login_timeout;
        let began = tokio::time::Instant::now();
        let halves = match self.0.config.tls.clone() {
            None => socket::split(io),
            Some(tls) => {
                let accepted =
                    tokio::time::timeout(timeout, TlsAcceptor::from(tls.0).accept(io)).await;
                socket::split(accepted.map_err(|_| Error::Timeout(timeout))??)
            }
        };
        session::run(
            &self.0,
            halves,
            entrance,
            stream,
            timeout.saturating_sub(began.elapsed()),
        )
        .await
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.counters.connections.sub(1);
    }
}

impl Server {
    /// A server that does not listen yet. With a user, this computes for a few milliseconds.
    ///
    /// # Errors
    ///
    /// If its name, or its user's name or password, is empty or too long.
    pub fn new(engine: &Engine, mut config: ServerConfig) -> Result<Self, Error> {
        check_node_name(&config.name)?;
        let account = config.credentials.take().map(Account::new).transpose();
        Ok(Self(Arc::new(Shared {
            sources: Arc::clone(&engine.sources),
            account: account.map_err(SetupError::Config)?.map(Arc::new),
            config,
            counters: Counters::default(),
            readers: Mutex::default(),
            map: Mutex::default(),
            is_starting: watch::Sender::new(false),
            is_stopping: watch::Sender::new(false),
        })))
    }

    /// Returns a future that serves each connection to `listener` on a task of its own, until
    /// [`stop`](Self::stop). Dropping the future closes them all at once.
    ///
    /// # Errors
    ///
    /// If `listener` is not on loopback, and the server has no [user](ServerConfig::user).
    pub fn serve(self, listener: TcpListener) -> Result<impl Future<Output = ()> + Send, Error> {
        let (address, config) = (listener.local_addr()?, &self.0.config);
        let is_loopback = address.ip().to_canonical().is_loopback();
        if !is_loopback && self.0.account.is_none() {
            let reason = "a server that listens beyond loopback needs a user";
            return Err(SetupError::Config(reason).into());
        }
        let entrance = Entrance {
            port: address.port(),
            takes_plain: is_loopback || config.tls.is_some() || config.allows_plain_without_tls,
        };
        Ok(self.accept(listener, entrance))
    }

    async fn accept(self, listener: TcpListener, entrance: Entrance) {
        let (mut tasks, mut is_stopping) = (JoinSet::new(), self.0.is_stopping.subscribe());
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(_) = tasks.join_next() => continue,
                _ = is_stopping.wait_for(|&is_so| is_so) => break,
            };
            let (stream, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(cause) => {
                    tracing::warn!(%cause, "a connection could not be accepted");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Some(place) = Place::take(&self.0) else {
                tracing::debug!(%peer, "a connection is one too many");
                continue;
            };
            let connection = async move {
                let served = async {
                    let stream = SharedStream::new(stream)?;
                    place.serve(stream.clone(), entrance, Some(stream)).await
                };
                match served.await {
                    Ok(()) | Err(Error::Closed) => {}
                    Err(cause) => {
                        tracing::info!(cause = ?cause.to_string(), "a connection has failed")
                    }
                }
            };
            tasks.spawn(connection.instrument(tracing::info_span!("connection", %peer)));
        }
        drop((listener, is_stopping));
        // Streams go on meanwhile, because a synchronous write needs its replicas.
        let _ = tokio::time::timeout(GRACE, self.0.is_stopping.closed()).await;
        tasks.shutdown().await;
    }

    /// Serves one connection of any kind, until it closes. Clients are told that they reach this
    /// node on `port`. The server cannot tell where `io` leads, so the caller answers for its
    /// privacy: it needs no user, and takes PLAIN.
    ///
    /// # Errors
    ///
    /// If there are too many connections, or this one fails or breaks the protocol.
    pub async fn serve_connection(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        port: u16,
    ) -> Result<(), Error> {
        let place = Place::take(&self.0).ok_or(Error::TooManyConnections)?;
        place
            .serve(
                io,
                Entrance {
                    port,
                    takes_plain: true,
                },
                None,
            )
            .await
    }

    /// Makes [`serve`](Self::serve) take no more connections or requests, give those under way up
    /// to 5 s to be answered, and return. This call does not wait for that.
    pub fn stop(&self) {
        self.0.is_stopping.send_replace(true);
    }

    /// While this is set, only other nodes are answered. Clients wait.
    pub(super) fn set_starting(&self, is_starting: bool) {
        self.0.is_starting.send_replace(is_starting);
    }

    /// The figures of the server and its engine.
    pub fn stats(&self) -> ServerStats {
        ServerStats::read(&self.0)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("config", &self.0.config)
            .finish_non_exhaustive()
    }
}
