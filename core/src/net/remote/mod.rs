//! `RemoteSubscription`, the client's end of a subscription to a server. It decodes the server's
//! events with `codec`, checks that they are in order, and tracks each partition's position.
//! `writer` sends its resumes and heartbeats, and `named` has the methods for a name. The other end is
//! `server::subscriber`.

pub(super) mod codec;
mod named;
mod writer;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::connection::{ClientConfig, Connection};
use super::error::{Error, malformed};
use super::protocol::{ACKNOWLEDGE, MISSED_HEARTBEATS, RESUME, SUBSCRIBE, refusal_in};
use super::silence::SilenceTimer;
use super::socket::FrameReader;
use crate::batch::Batch;
use crate::change::PartitionId;
use crate::dcp::Disconnect;
use crate::encoding::Fields;
use crate::event::{EndReason, Event, RecvError};
use crate::history::{Filter, Position, Positions};
use crate::log::Records;
use crate::store_api::{BoxError, StoreError};
use crate::subscription::{BatchStream, Request, RequiredActions, ResumeError};
use crate::sync::Arc;
use codec::ServerMessage;
use writer::SubscriptionWriter;

/// A [`Subscription`](crate::Subscription) to the engine of a [`Server`](super::Server).
///
/// It gets the same events for the same request, and positions from either are good for both.
/// If the connection is lost, connect again from the [positions](Self::positions). No method blocks.
///
/// A thread of its own sends heartbeats, so a reader may take any time between calls. A server that
/// stays [silent](ClientConfig::silence_timeout) is an error.
///
/// It is also a [`futures_core::Stream`] of `Result<Event, Error>`, which ends after a lost connection.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::net::{ClientConfig, RemoteSubscription};
/// use seqfeed::{Durability, Edit, Event, Request};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # use seqfeed::net::{Server, ServerConfig};
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let address = listener.local_addr()?.to_string();
/// # tokio::spawn(Server::new(&engine, ServerConfig::new("a"))?.serve(listener));
/// let config = ClientConfig::new();
/// let mut feed = RemoteSubscription::connect(&address, &config, Request::from_now()).await?;
/// store.write(&engine.partition(0)?, [Edit::put(b"tea", b"2")], Durability::Synced)?;
///
/// let Some(Event::Batch(batch)) = feed.recv().await? else { panic!("expected a batch") };
/// assert_eq!(batch.changes().next().unwrap().key(), b"tea");
/// # }
/// # Ok(()) }
/// ```
pub struct RemoteSubscription {
    /// This is `None` once the connection has failed.
    connection: Option<SubscriptionSocket>,
    streams: RemoteStreams,
    /// `None` if the subscription has no name.
    is_new_name: Option<bool>,
}

struct SubscriptionSocket {
    input: FrameReader,
    writer: SubscriptionWriter,
    timer: SilenceTimer,
}

impl SubscriptionSocket {
    /// Is ready once a frame has arrived, or the server has been silent for too long.
    fn poll_wait(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.writer.flush(context);
        if self.input.poll_wait(context)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        if std::mem::take(&mut self.input.has_received) {
            self.timer.note_activity();
        }
        loop {
            let silence = ready!(self.timer.poll_tick(context));
            if silence >= self.timer.interval() * MISSED_HEARTBEATS {
                return Poll::Ready(Err(Disconnect::Silent(silence).into()));
            }
        }
    }
}

/// The state of the server's streams, as of the events received so far.
struct RemoteStreams {
    filter: Option<Arc<Filter>>,
    positions: Positions,
    required_actions: RequiredActions,
    /// The parts received so far of a batch that spans several frames.
    records: Vec<u8>,
    max_batch_bytes: usize,
    is_done: bool,
}

impl RemoteSubscription {
    /// Connects to `address`, which is `HOST:PORT`, and subscribes. It is live on return.
    ///
    /// # Errors
    ///
    /// If the connection or the login fails, or either end refuses the request.
    pub async fn connect(
        address: &str,
        config: &ClientConfig,
        request: impl Into<Request>,
    ) -> Result<Self, Error> {
        Self::open(address, config, "", request.into()).await
    }

    /// An empty `name` is none.
    async fn open(
        address: &str,
        config: &ClientConfig,
        name: &str,
        request: Request,
    ) -> Result<Self, Error> {
        request.filter()?;
        let connection = Connection::open(address, config).await?;
        Self::start(connection, config, name, request).await
    }

    pub(super) async fn start(
        mut connection: Connection,
        config: &ClientConfig,
        name: &str,
        request: Request,
    ) -> Result<Self, Error> {
        let (filter, interval) = (request.filter()?, config.heartbeat_interval);
        let value = codec::encode_request(interval, &request);
        let reply = connection.request(SUBSCRIBE, name, &value).await?;
        let (positions, is_new_name) = match name {
            "" => (reply.value, None),
            _ => (reply.value.split_last())
                .map(|(&is_new, rest)| (rest, Some(is_new != 0)))
                .ok_or(Error::protocol("it did not take the subscriber's name"))?,
        };
        let positions = codec::decode_positions(Fields::new(positions)).map_err(malformed)?;
        let streams = RemoteStreams {
            positions: positions
                .into_iter()
                .map(|at| at.with_filter(filter.as_ref()))
                .collect(),
            filter,
            required_actions: RequiredActions::default(),
            records: Vec::new(),
            max_batch_bytes: config.max_batch_bytes,
            is_done: false,
        };
        Ok(Self {
            connection: Some(SubscriptionSocket {
                input: connection.input,
                writer: SubscriptionWriter::start(connection.output, interval)?,
                timer: SilenceTimer::new(interval),
            }),
            streams,
            is_new_name,
        })
    }

    /// As [`Subscription::batch_stream`](crate::Subscription::batch_stream).
    pub fn batch_stream(&mut self) -> BatchStream<'_, Self> {
        BatchStream(Some(self))
    }

    /// Returns the next event, or `None` once every stream has ended. Dropping the future loses
    /// nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Recv`] where a local subscription would fail, and this one too can go on. After any
    /// other error the connection is gone, and every later call returns [`Error::Closed`].
    pub async fn recv(&mut self) -> Result<Option<Event>, Error> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// As [`recv`](Self::recv), but arranges for the task to be woken.
    ///
    /// # Errors
    ///
    /// As `recv`.
    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Event>, Error>> {
        if self.connection.is_some() {
            self.streams.required_actions.check()?;
        }
        let mut next = ready!(self.poll_event(context));
        if let Ok(Some(event)) = &mut next {
            self.streams.required_actions.note(event);
        }
        Poll::Ready(next)
    }

    /// As `poll_recv`, but the caller checks that the reader acts on each event.
    pub(super) fn poll_event(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Event>, Error>> {
        let next = ready!(self.poll_connection(context));
        if matches!(&next, Err(error) if !matches!(error, Error::Recv(_))) {
            self.connection = None;
        }
        Poll::Ready(next)
    }

    fn poll_connection(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Event>, Error>> {
        let connection = self.connection.as_mut().ok_or(Error::Closed)?;
        let streams = &mut self.streams;
        while !streams.is_done {
            ready!(connection.poll_wait(context))?;
            let Some(frame) = connection.input.take()? else {
                continue;
            };
            if frame.opcode == ACKNOWLEDGE
                && let Some((status, message)) = refusal_in(&frame)
            {
                return Poll::Ready(Err(Error::Refused { status, message }));
            }
            let message = ServerMessage::decode(&frame).map_err(malformed)?;
            if let Some(event) = streams.handle_message(message)? {
                return Poll::Ready(Ok(Some(event)));
            }
        }
        Poll::Ready(Ok(None))
    }

    /// As [`Subscription::positions`](crate::Subscription::positions).
    pub fn positions(&self) -> Positions {
        self.streams.positions.clone()
    }

    /// As [`Subscription::position`](crate::Subscription::position).
    pub fn position(&self, partition: PartitionId) -> Option<&Position> {
        self.streams.positions.get(partition)
    }

    /// As [`Subscription::resume`](crate::Subscription::resume). The next
    /// [`recv`](Self::recv) tells the server.
    ///
    /// # Errors
    ///
    /// As for a local subscription.
    pub fn resume(&mut self, position: Position) -> Result<(), ResumeError> {
        let (streams, partition) = (&mut self.streams, position.partition());
        (streams.required_actions).resume(streams.positions.get(partition), &position)?;
        self.send_resume(position);
        Ok(())
    }

    /// As `resume`, but the caller has checked the position.
    pub(super) fn send_resume(&mut self, position: Position) {
        if let Some(connection) = &mut self.connection {
            connection
                .writer
                .queue(RESUME, &codec::encode_positions([&position]));
        }
        self.streams.move_to(position);
    }

    /// As [`Subscription::accept_missing_versions`](crate::Subscription::accept_missing_versions).
    pub fn accept_missing_versions(&mut self) {
        self.streams.required_actions.accept_missing_versions();
    }
}

impl RemoteStreams {
    fn move_to(&mut self, position: Position) -> Position {
        let position = position.with_filter(self.filter.as_ref());
        self.positions.set(position.clone());
        position
    }

    fn append_records(&mut self, records: &[u8]) -> Result<(), Error> {
        let (bytes, limit_bytes) = (self.records.len() + records.len(), self.max_batch_bytes);
        if bytes > limit_bytes {
            return Err(Error::TooLarge { bytes, limit_bytes });
        }
        self.records.extend_from_slice(records);
        Ok(())
    }

    fn position(&self, partition: PartitionId) -> Result<&Position, Error> {
        self.positions.get(partition).ok_or(Error::protocol(
            "it sent an event of a partition that has no stream",
        ))
    }

    fn handle_message(&mut self, message: ServerMessage<'_>) -> Result<Option<Event>, Error> {
        match message {
            ServerMessage::Part(records) => self.append_records(records)?,
            ServerMessage::Batch {
                records,
                position,
                is_compacted,
                dropped,
            } => {
                self.append_records(records)?;
                let records = std::mem::take(&mut self.records);
                let after = self.position(position.partition())?.seqno();
                if !codec::are_between(&records, after, position.seqno()) {
                    return Err(Error::protocol(
                        "it sent a batch that is malformed or out of order",
                    ));
                }
                let mut batch = Batch::new(Records::owned(records), self.move_to(position), None);
                batch.is_compacted = is_compacted;
                dropped.into_iter().for_each(|id| batch.set_dropped(id));
                return Ok(Some(Event::Batch(batch)));
            }
            ServerMessage::Rollback(rollback) => {
                self.position(rollback.partition)?;
                return Ok(Some(Event::Rollback(rollback)));
            }
            ServerMessage::MissingVersions(missing) => {
                self.position(missing.partition)?;
                return Ok(Some(Event::MissingVersions(missing)));
            }
            ServerMessage::End(mut end) => {
                self.position(end.partition())?;
                end.position = self.move_to(end.position);
                if end.reason == EndReason::Deleted {
                    self.move_to(Position::start(end.partition()));
                }
                return Ok(Some(Event::End(end)));
            }
            ServerMessage::Failed(partition, cause) => {
                let cause = StoreError::Failed(BoxError::from(cause).into());
                return Err(RecvError::Store { partition, cause }.into());
            }
            ServerMessage::CutShort(at) => {
                let partition = at.partition();
                return Err(RecvError::Closed { partition }.into());
            }

            ServerMessage::Heartbeat => {}
            ServerMessage::Done => self.is_done = true,
        }
        Ok(None)
    }
}

impl futures_core::Stream for RemoteSubscription {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match self.connection {
            Some(_) => self.poll_recv(context).map(Result::transpose),
            None => Poll::Ready(None),
        }
    }
}

impl fmt::Debug for RemoteSubscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteSubscription")
            .field("streams", &self.streams.positions.iter().len())
            .finish_non_exhaustive()
    }
}
