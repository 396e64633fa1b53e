//! `Server`, which accepts connections and runs a `session` for each. A host or a `Node` owns it.
//!
//! A session passes each request to `handshake`, `queries`, `admin`, the host's documents or its
//! `feed`, and replies in the order of the requests. `slots` bounds the number of connections,
//! `budget` bounds their memory, and `liveness` closes those whose peer has stalled. A
//! connection that speaks HTTP goes to `rest` in place of a session.

// Each module uses only those before it.
mod config;
mod counters;
mod liveness;
mod pool;
mod subscriber;

mod layout;

mod budget;
mod cluster;
mod feed;
mod replies;

mod slots;

mod state;

mod handshake;
mod named;
mod outgoing;
mod stats;

mod queries;
mod rest;

mod admin;

mod session;

pub use config::ServerConfig;
pub use stats::ServerStats;

use std::collections::VecDeque;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tracing::Instrument;

use super::error::Error;
use super::login::Account;
use super::socket::{self, FrameReader, FrameWriter, Io};
use super::tcp::SharedStream;
use crate::dcp::{SetupError, check_node_name};
use crate::engine::Engine;
use crate::store_api::with_causes;
use crate::sync::{Arc, Mutex};
use budget::BufferBudget;
use config::ListenerInfo;
use counters::ServerCounters;
use session::GRACE;
use slots::{ConnectionSlot, MAX_REFUSALS, REFUSAL_TIME};
use state::ServerState;

/// Accepting fails while the process has no file descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_FRAME_BYTES_BEFORE_LOGIN: usize = 4 << 10;

/// Serves an engine to [subscribers](super::RemoteSubscription), [followers](super::Follower),
/// [clients](super::Client), and Couchbase's own clients. It is cheap to clone. On the same port it
/// answers the few routes of Couchbase's REST API that those start from.
///
/// A frame has up to 30 MiB, and before login up to 4 KiB. No method blocks.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::net::{Client, ClientConfig, Credentials, Server, ServerConfig};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// let user = Credentials::new("app", "secret");
/// let server = Server::new(&engine, ServerConfig::new("a").user(user.clone()))?;
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// let address = listener.local_addr()?.to_string();
/// let serving = tokio::spawn(server.clone().serve(listener));
///
/// assert!(Client::connect(&address, &ClientConfig::new()).await.is_err());
/// assert!(Client::connect(&address, &ClientConfig::new().user(user)).await.is_ok());
///
/// server.stop();
/// serving.await??;
/// # }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Server(Arc<ServerState>);

impl Server {
    /// Returns a server that does not listen yet. Hashing a user's password takes a few
    /// milliseconds.
    ///
    /// # Errors
    ///
    /// If its name, or its user's name or password, is empty or too long.
    pub fn new(engine: &Engine, mut config: ServerConfig) -> Result<Self, Error> {
        check_node_name(&config.name)?;
        let account = config.credentials.take().map(Account::new).transpose();
        Ok(Self(Arc::new(ServerState {
            internals: Arc::clone(&engine.internals),
            account: account.map_err(SetupError::Config)?.map(Arc::new),
            budget: BufferBudget::new(config.max_buffered_bytes),
            config,
            counters: ServerCounters::default(),
            slots: Arc::default(),
            feeds: Mutex::default(),
            cluster_config: Mutex::default(),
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
        let serving = self.check_listener(listener).inspect_err(|cause| {
            tracing::error!(cause = %with_causes(cause), "the server does not start");
        })?;
        serving.await;
        Ok(())
    }

    /// Checks `listener` at once, and returns the future that serves it.
    pub(super) fn check_listener(
        self,
        listener: TcpListener,
    ) -> Result<impl Future<Output = ()> + Send, Error> {
        let (address, config) = (listener.local_addr()?, &self.0.config);
        let is_loopback = address.ip().to_canonical().is_loopback();
        if !is_loopback && self.0.account.is_none() {
            let reason = "a server that listens beyond loopback needs a user";
            return Err(SetupError::Config(reason).into());
        }
        let via = ListenerInfo {
            port: address.port(),
            allows_plain: is_loopback || config.tls.is_some() || config.allows_plain_without_tls,
        };
        Ok(self.accept(listener, via))
    }

    async fn accept(self, listener: TcpListener, via: ListenerInfo) {
        let (mut tasks, mut is_stopping) = (JoinSet::new(), self.0.is_stopping.subscribe());
        let mut refusals = VecDeque::<AbortHandle>::new();
        // Beyond this count, an evicted or refused connection has yet to close its socket.
        let max_tasks = self.0.config.max_connections.saturating_add(MAX_REFUSALS);
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept(), if tasks.len() <= max_tasks => accepted,
                Some(_) = tasks.join_next() => continue,
                _ = is_stopping.wait_for(|&is_met| is_met) => break,
            };
            let (stream, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(cause) => {
                    tracing::warn!(%cause, "a connection could not be accepted");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let (server, slot) = (self.clone(), self.take_slot());
            let is_refused = slot.is_err();
            let connection = async move {
                let served = async {
                    let stream = SharedStream::new(stream)?;
                    server
                        .serve_or_refuse(slot, stream.clone(), via, Some(stream))
                        .await
                };
                match served.await {
                    Ok(()) | Err(Error::Closed | Error::TooManyConnections { .. }) => {}
                    Err(cause) => {
                        let cause = with_causes(&cause);
                        tracing::info!(?cause, "a connection has failed");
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
        let via = ListenerInfo {
            port,
            allows_plain: true,
        };
        self.serve_or_refuse(self.take_slot(), io, via, None).await
    }

    fn take_slot(&self) -> Result<ConnectionSlot, Error> {
        ConnectionSlot::take(&self.0.slots, self.0.config.max_connections)
            .ok_or_else(|| self.0.count_rejection())
    }

    /// Serves a connection that has a slot, and sends the limit to one that has none.
    async fn serve_or_refuse(
        &self,
        slot: Result<ConnectionSlot, Error>,
        io: impl Io + 'static,
        via: ListenerInfo,
        stream: Option<SharedStream>,
    ) -> Result<(), Error> {
        let mut slot = match slot {
            Ok(slot) => slot,
            Err(refused) => {
                let refusal = async {
                    let mut io = self.secure(io).await?;
                    if speaks_http(&mut io).await? {
                        return rest::refuse(io).await;
                    }
                    let (input, output) = split(io);
                    slots::refuse(input, output, self.0.config.max_connections).await
                };
                let _ = tokio::time::timeout(REFUSAL_TIME, refusal).await;
                return Err(refused);
            }
        };
        let (timeout, began) = (self.0.config.login_timeout, tokio::time::Instant::now());
        let time_left = || timeout.saturating_sub(began.elapsed());
        let mut io = tokio::select! {
            opened = tokio::time::timeout(timeout, self.secure(io)) => opened.map_err(|_| Error::Timeout(timeout))??,
            () = slot.evicted() => return Err(self.0.count_rejection()),
        };
        let is_http = tokio::select! {
            biased;
            () = slot.evicted() => return Err(session::evict(&self.0, &mut split(io).1)),
            is_http = speaks_http(&mut io) => is_http?,
            () = tokio::time::sleep(time_left()), if self.0.account.is_some() => return Err(Error::Timeout(timeout)),
        };
        match is_http {
            true => rest::serve(&self.0, slot, io, via, time_left()).await,
            false => session::run(&self.0, slot, split(io), via, stream, time_left()).await,
        }
    }

    /// Makes the TLS handshake, if the server has TLS.
    async fn secure(&self, io: impl Io + 'static) -> Result<PeekableIo, Error> {
        let io: Box<dyn Io> = match self.0.config.tls.clone() {
            None => Box::new(io),
            Some(tls) => Box::new(TlsAcceptor::from(tls.0).accept(io).await?),
        };
        Ok(BufReader::with_capacity(1, io))
    }

    /// Makes [`serve`](Self::serve) take no more connections or requests, give those under way up
    /// to 5 s to be answered, and return. This call does not wait for that.
    pub fn stop(&self) {
        self.0.is_stopping.send_replace(true);
    }

    /// While this is set, only other nodes are answered, and clients wait.
    pub(super) fn set_starting(&self, is_starting: bool) {
        self.0.is_starting.send_replace(is_starting);
    }

    pub(super) fn has_lease(&self) -> bool {
        (self.0.config.cluster.as_ref()).is_none_or(|cluster| cluster.may_serve())
    }

    /// Returns the statistics of the server and its engine.
    pub fn stats(&self) -> ServerStats {
        ServerStats::read(&self.0)
    }
}

/// A connection with a buffer of one byte, which every later read bypasses.
type PeekableIo = BufReader<Box<dyn Io>>;

/// Waits for a connection's first byte, and leaves that to be read.
async fn speaks_http(io: &mut PeekableIo) -> Result<bool, Error> {
    let first_byte = io.fill_buf().await?.first();
    first_byte.copied().map(rest::is_http).ok_or(Error::Closed)
}

fn split(io: PeekableIo) -> (FrameReader, FrameWriter) {
    let (mut input, output) = socket::split(io);
    input.max_frame_bytes = MAX_FRAME_BYTES_BEFORE_LOGIN;
    (input, output)
}
