//! Serving an engine.

// Each module uses only those before it.
mod config;
mod counters;
mod liveness;
mod pool;
mod subscriber;

mod budget;
mod cluster;
mod feed;
mod replies;

mod places;

mod shared;

mod handshake;
mod owed;
mod stats;

mod queries;

mod orders;

mod session;

pub use config::ServerConfig;
pub use stats::ServerStats;

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tracing::Instrument;

use super::error::Error;
use super::login::Account;
use super::socket::{self, Inbox, Io, Outbox};
use super::tcp::SharedStream;
use crate::dcp::{SetupError, check_node_name};
use crate::engine::Engine;
use crate::sync::{Arc, Mutex};
use budget::Budget;
use counters::Counters;
use places::{MAX_REFUSALS, Place, REFUSAL_TIME};
use session::{Entrance, GRACE};
use shared::Shared;

/// Accepting fails while the process has no file descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_FRAME_BYTES_BEFORE_LOGIN: usize = 4 << 10;

/// Serves an engine to [subscribers](super::RemoteSubscription), [followers](super::Follower),
/// [clients](super::Client), and Couchbase's own clients. It is cheap to clone.
///
/// A frame has up to 30 MiB, and before login up to 4 KiB. No method blocks.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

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
            internals: Arc::clone(&engine.internals),
            account: account.map_err(SetupError::Config)?.map(Arc::new),
            budget: Budget::new(config.max_buffered_bytes),
            config,
            counters: Counters::default(),
            places: Arc::default(),
            readers: Mutex::default(),
            map: Mutex::default(),
            is_starting: watch::Sender::new(false),
            is_stopping: watch::Sender::new(false),
        })))
    }

    /// Serves each connection to `listener` on a task of its own, until [`stop`](Self::stop).
    /// Dropping the future closes them all at once.
    ///
    /// # Errors
    ///
    /// If `listener` is not on loopback, and the server has no [user](ServerConfig::user). That is
    /// logged too, since few callers wait for this future.
    pub async fn serve(self, listener: TcpListener) -> Result<(), Error> {
        let serving = self.admit(listener);
        (serving.inspect_err(|cause| tracing::error!(%cause, "the server does not start"))?).await;
        Ok(())
    }

    /// As [`serve`](Self::serve), but it fails at once.
    pub(super) fn admit(
        self,
        listener: TcpListener,
    ) -> Result<impl Future<Output = ()> + Send, Error> {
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
        let mut refusals = VecDeque::<AbortHandle>::new();
        // With more than this, one has been told to go, and has yet to close its file.
        let max_tasks = self.0.config.max_connections.saturating_add(MAX_REFUSALS);
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept(), if tasks.len() <= max_tasks => accepted,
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
            let (server, place) = (self.clone(), self.take_place());
            let is_refused = place.is_err();
            let connection = async move {
                let served = async {
                    let stream = SharedStream::new(stream)?;
                    server
                        .attend(place, stream.clone(), entrance, Some(stream))
                        .await
                };
                match served.await {
                    Ok(()) | Err(Error::Closed | Error::TooManyConnections { .. }) => {}
                    Err(cause) => {
                        tracing::info!(cause = ?cause.to_string(), "a connection has failed")
                    }
                }
            };
            let task = tasks.spawn(connection.instrument(tracing::info_span!("connection", %peer)));
            if is_refused {
                refusals.retain(|refusal| !refusal.is_finished());
                if refusals.len() == MAX_REFUSALS
                    && let Some(oldest) = refusals.pop_front()
                {
                    oldest.abort();
                }
                refusals.push_back(task);
            }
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
        let entrance = Entrance {
            port,
            takes_plain: true,
        };
        self.attend(self.take_place(), io, entrance, None).await
    }

    fn take_place(&self) -> Result<Place, Error> {
        Place::take(&self.0.places, self.0.config.max_connections).ok_or_else(|| self.0.turn_away())
    }

    /// Serves a connection that has a place, and tells any other why it has none.
    async fn attend(
        &self,
        place: Result<Place, Error>,
        io: impl Io + 'static,
        entrance: Entrance,
        stream: Option<SharedStream>,
    ) -> Result<(), Error> {
        let mut place = match place {
            Ok(place) => place,
            Err(refused) => {
                let told = async {
                    let (inbox, outbox) = self.open(io).await?;
                    places::refuse(inbox, outbox, self.0.config.max_connections).await
                };
                let _ = tokio::time::timeout(REFUSAL_TIME, told).await;
                return Err(refused);
            }
        };
        let (timeout, began) = (self.0.config.login_timeout, tokio::time::Instant::now());
        let halves = tokio::select! {
            opened = tokio::time::timeout(timeout, self.open(io)) => opened.map_err(|_| Error::Timeout(timeout))??,
            () = place.lost() => return Err(self.0.turn_away()),
        };
        let login_time = timeout.saturating_sub(began.elapsed());
        session::run(&self.0, place, halves, entrance, stream, login_time).await
    }

    /// Makes the TLS handshake, if the server has TLS.
    async fn open(&self, io: impl Io + 'static) -> Result<(Inbox, Outbox), Error> {
        let (mut inbox, outbox) = match self.0.config.tls.clone() {
            None => socket::split(io),
            Some(tls) => socket::split(TlsAcceptor::from(tls.0).accept(io).await?),
        };
        inbox.max_frame_bytes = MAX_FRAME_BYTES_BEFORE_LOGIN;
        Ok((inbox, outbox))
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
