//! The consumer, which keeps replicas in step with one producer. The host or `net` drives it.
//!
//! `setup` sends the open and the controls that `config` lists. `stream` then requests each stream,
//! with the replica's report (`reports`). A message of a stream takes this path:
//!
//! 1. `receive` decodes the frame, and `on_request`, below, passes it on.
//! 2. `messages` counts it against the window (`flow_control`), and matches it to a live stream.
//! 3. `entries` converts it to a log entry.
//! 4. `snapshot_buffer` checks the entry against its snapshot, and holds it until that is complete.
//! 5. In `poll_transmit`, `commands` submits the buffered entries to the writer thread.
//! 6. Once the store has them, `commands` releases their credit, which is their size in the window.
//!    `poll_transmit` then sends the buffer acks and seqno acks, and the host reads any `event`.
//!
//! If the producer answers a request with a rollback, `repair` first fetches the keys that differ.
//!
//! After a stream has refused a message, it applies nothing more, so a replica never has a gap.

mod commands;
mod config;
mod entries;
mod event;
mod flow_control;
mod messages;
mod repair;
mod reports;
mod setup;
mod snapshot_buffer;
mod stream;
mod subscribers;

#[cfg(feature = "net")]
pub(crate) use config::BetweenNodes;
pub use config::ConsumerConfig;
pub use event::{ConsumerEvent, StreamFailure};

use std::collections::VecDeque;
use std::fmt;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::connection::{ConnectionState, DcpEndpoint, silence_allowed};
use super::error::{Disconnect, SetupError};
use super::schema::SchemaMismatch;
use super::wire::{Body, DcpRequest, DcpResponse, Frame, Opcode, Status, StreamFlags};
use crate::change::PartitionId;
use crate::engine::Engine;
use crate::partition::PartitionTable;
use crate::partition::replica::ReplicaCommand;
use crate::ready::ReadySet;
use crate::sync::Arc;
use commands::{CommandContext, SubmittedJob};
use flow_control::ReceiveWindow;
use messages::MessageClass;
use stream::ConsumerStream;

/// Keeps an engine's replicas in step with one DCP producer. See [the module](super) for how to
/// drive it.
///
/// No method blocks. Dropping it ends its streams; the whole snapshots that it has
/// accepted are still applied.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// use std::task::{Context, Waker};
/// use std::time::Instant;
///
/// use seqfeed::dcp::{Consumer, ConsumerConfig, StreamFailure};
/// use seqfeed::stores::memory::MemoryStore;
/// use seqfeed::{Config, Engine, Role};
///
/// let replica = Engine::open(MemoryStore::new(), Config::new().role(Role::Replica))?;
/// let mut consumer = Consumer::connect(&replica, ConsumerConfig::new("b"))?;
/// consumer.add_stream(0)?;
/// assert!(matches!(consumer.add_stream(0), Err(StreamFailure::HasAStream)));
///
/// // A real host passes its task's waker, and sends these bytes to the producer.
/// let (mut context, mut to_peer) = (Context::from_waker(Waker::noop()), Vec::new());
/// while consumer.poll_transmit(&mut context, Instant::now(), &mut to_peer)?.is_ready() {}
/// assert!(!to_peer.is_empty());
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct Consumer {
    table: Arc<PartitionTable>,
    config: ConsumerConfig,
    connection: ConnectionState<ConsumerEvent>,
    is_open: bool,
    has_sent_controls: bool,
    /// The opaque of each open or control that awaits its reply, and an optional control's name.
    unanswered: Vec<(u32, Option<&'static str>)>,
    v7_statuses: bool,
    /// Whether the producer is seqfeed's, so that the two ends exchange reports.
    has_reports: bool,
    /// Whether the producer marks the prepares of synchronous transactions.
    has_transactions: bool,
    /// The name of the replica's default collection, once the producer has been sent it.
    default_collection: Option<String>,
    /// The name of the producer's default collection, if it is not that of the replica's.
    other_default_collection: Option<String>,
    /// Why the producer has refused the replica's schema, if it has.
    schema_mismatch: Option<SchemaMismatch>,
    last_heartbeat: Option<Instant>,
    last_opaque: u32,
    /// Indexed by partition.
    streams: Box<[Option<Box<ConsumerStream>>]>,
    /// The partitions whose snapshot buffers hold messages that have not been flushed.
    buffering: Vec<PartitionId>,
    /// Commands that have not been submitted to the writer thread yet.
    queued: Vec<(ReplicaCommand, CommandContext)>,
    jobs: VecDeque<SubmittedJob>,
    /// The partitions that have a new seqno to acknowledge, or have detached this consumer.
    notices: Arc<ReadySet>,
    window: ReceiveWindow,
    inflated: Vec<u8>,
}

impl Consumer {
    /// Creates a consumer that talks directly to its producer, and opens that producer.
    ///
    /// # Errors
    ///
    /// If a setting is out of range.
    pub fn connect(engine: &Engine, config: ConsumerConfig) -> Result<Self, SetupError> {
        Self::for_controller(engine, config).map(Self::open_producer)
    }

    /// Creates a consumer that a controller will open and add streams to. The controller opens the
    /// producer too, and relays between the two.
    ///
    /// # Errors
    ///
    /// If a setting is out of range.
    pub fn for_controller(engine: &Engine, config: ConsumerConfig) -> Result<Self, SetupError> {
        Self::on(&engine.internals.table, config)
    }

    pub(crate) fn on(
        table: &Arc<PartitionTable>,
        config: ConsumerConfig,
    ) -> Result<Self, SetupError> {
        config.check()?;
        let table = Arc::clone(table);
        Ok(Self {
            connection: ConnectionState::new(),
            is_open: false,
            has_sent_controls: false,
            unanswered: Vec::new(),
            v7_statuses: false,
            has_reports: config.between_nodes.is_some(),
            has_transactions: false,
            default_collection: None,
            other_default_collection: None,
            schema_mismatch: None,
            last_heartbeat: None,
            last_opaque: 0,
            streams: (0..table.count()).map(|_| None).collect(),
            buffering: Vec::new(),
            queued: Vec::new(),
            jobs: VecDeque::new(),
            notices: Arc::new(ReadySet::new(table.count())),
            window: ReceiveWindow::new(config.window_bytes),
            inflated: Vec::new(),
            table,
            config,
        })
    }

    /// Starts to follow a partition from the replica's position. An event reports the result.
    ///
    /// A new replica is saved as not [whole](crate::PartitionInfo::is_whole) before the stream is
    /// requested, and stays so until it has what its source had when the stream began.
    ///
    /// # Errors
    ///
    /// If the partition is not a replica, or has a stream, or a controller has yet to open the
    /// consumer.
    pub fn add_stream(&mut self, partition: PartitionId) -> Result<(), StreamFailure> {
        self.add_for_host(partition, StreamFlags::empty())
    }

    /// Closes any stream of the partition, and takes the partition over from the producer.
    /// When that stream ends, see [`finish_move`](super::finish_move).
    ///
    /// # Errors
    ///
    /// As [`add_stream`](Self::add_stream), where the stream is another consumer's.
    pub fn take_over(&mut self, partition: PartitionId) -> Result<(), StreamFailure> {
        self.close_stream(partition);
        self.add_for_host(partition, StreamFlags::TAKEOVER)
    }

    /// Closes the stream of a partition at both ends, if there is one.
    pub fn close_stream(&mut self, partition: PartitionId) {
        if self.close(partition).is_ok() {
            let opaque = self.fresh_opaque();
            self.connection
                .request(partition, opaque, Body::CloseStream);
        }
    }

    /// Whether a partition has a stream that is live, or starting. An event about its end can come
    /// after the next one has been added.
    pub fn has_stream(&self, partition: PartitionId) -> bool {
        let stream = self.streams.get(usize::from(partition));
        stream.is_some_and(|stream| stream.as_ref().is_some_and(|s| s.is_live()))
    }

    /// Handles bytes from the peer.
    ///
    /// # Errors
    ///
    /// If the connection must be closed.
    pub fn receive(&mut self, bytes: &[u8], now: Instant) -> Result<(), Disconnect> {
        self.handle_bytes(bytes, now)
    }

    /// As `receive`, for a caller that has the frame already. Like `wire`, it is not in the API.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn receive_frame(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), Disconnect> {
        self.handle_frame(frame, now)
    }

    /// Passes what has arrived to the writer thread, and appends whole frames to `out`, for the
    /// peer. Returns `Pending` if there are none, and wakes the task when there may be, or when
    /// there are events. Call it again after every other call, and at the deadline.
    ///
    /// # Errors
    ///
    /// If the connection must be closed.
    pub fn poll_transmit(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Poll<Result<(), Disconnect>> {
        self.transmit_with(out, |consumer, out| {
            consumer.poll_work(context, now)?;
            consumer.connection.flush(out);
            Ok(())
        })
    }

    /// Returns when an ack or a heartbeat is due, or the producer will have been silent too long.
    pub fn deadline(&self) -> Option<Instant> {
        let silent_at = self.connection.silent_at(self.silence_allowed());
        let deadlines = [self.window.deadline(), silent_at, self.heartbeat_due()];
        deadlines.into_iter().flatten().min()
    }

    /// Returns the oldest event not yet taken. The newest 16,384 are kept.
    pub fn next_event(&mut self) -> Option<ConsumerEvent> {
        self.connection.next_event()
    }

    fn poll_work(&mut self, context: &mut Context<'_>, now: Instant) -> Result<(), Disconnect> {
        // WAKE: a notice wakes this task. Models: `seqno_ack_vs_sync`, `promotion_vs_consumer`.
        self.notices.waker_slot.prepare_to_sleep(context.waker());
        let notices = Vec::from_iter((0..self.table.count()).map_while(|_| self.notices.pop()));
        self.connection
            .check_health(&self.table, self.silence_allowed(), now)?;
        // Results come first, so that a store failure is not reported as the detach that it causes.
        self.poll_jobs(context.waker())?;
        for partition in notices {
            self.acknowledge(partition);
            self.answer_subscribers(partition);
        }
        self.poll_jobs(context.waker())?;
        while let Some(bytes) = self.window.take_ack(now) {
            self.connection.request(0, 0, Body::BufferAck { bytes });
        }
        let is_due = self.heartbeat_due().is_some_and(|due| due <= now);
        if is_due {
            self.connection.request(0, 0, Body::BufferAck { bytes: 0 });
        }
        if is_due || self.last_heartbeat.is_none() {
            self.last_heartbeat = Some(now);
        }
        Ok(())
    }

    fn heartbeat_due(&self) -> Option<Instant> {
        (self.last_heartbeat?).checked_add(self.config.heartbeat_interval()?)
    }

    /// Records that bytes have arrived from the peer, though perhaps no whole frame.
    #[cfg(feature = "net")]
    pub(crate) fn record_activity(&mut self, now: Instant) {
        self.connection.record_activity(now);
    }

    fn silence_allowed(&self) -> Option<Duration> {
        let interval = self.config.noop_interval.filter(|_| self.has_sent_controls);
        silence_allowed(self.config.idle_timeout, interval)
    }

    fn fresh_opaque(&mut self) -> u32 {
        self.last_opaque = self.last_opaque.wrapping_add(1);
        self.last_opaque
    }

    fn add_for_host(
        &mut self,
        partition: PartitionId,
        flags: StreamFlags,
    ) -> Result<(), StreamFailure> {
        if !self.is_open {
            return Err(StreamFailure::NotOpen);
        }
        self.add(partition, flags, None)
            .map_err(|status| match status {
                Status::NOT_MY_VBUCKET => StreamFailure::NotAReplica,
                Status::KEY_EEXISTS => StreamFailure::HasAStream,
                other => StreamFailure::Refused(other),
            })
    }
}

impl DcpEndpoint for Consumer {
    type Event = ConsumerEvent;

    fn connection(&mut self) -> &mut ConnectionState<ConsumerEvent> {
        &mut self.connection
    }

    fn on_request(
        &mut self,
        frame: &Frame<'_>,
        partition: PartitionId,
        _: Instant,
    ) -> Result<(), Disconnect> {
        let (opcode, opaque) = (frame.opcode, frame.opaque);
        if let Some(message) = MessageClass::of(opcode).filter(|_| self.is_open) {
            return self.on_stream_message(frame, partition, message);
        }
        let parsed = DcpRequest::parse(frame, self.config.features.collections);
        let outcome = match parsed.map(|request| (request.stream_id, request.body)) {
            Err(invalid) => Err(invalid.status),
            Ok((_, Body::GetAllSeqnos { state, collection })) => {
                self.connection
                    .reply_all_seqnos(&self.table, opaque, state, collection);
                return Ok(());
            }
            Ok((_, Body::Open(open))) => self.on_open(&open),
            Ok((stream_id, _)) if stream_id.is_some() || !self.is_open => Err(Status::EINVAL),
            Ok((_, Body::AddStream(flags))) => match self.add(partition, flags, Some(opaque)) {
                // The reply waits until the producer has answered the stream request.
                Ok(()) => return Ok(()),
                refused => refused,
            },
            Ok((_, Body::CloseStream)) => self.close(partition),
            Ok((_, Body::Noop)) => Ok(()),
            Ok((_, Body::Report { report, .. })) if self.has_reports => {
                return self.on_report(partition, opaque, report);
            }
            Ok((_, Body::Subscribers(places))) if self.has_reports => {
                return self.on_subscribers(partition, opaque, places);
            }
            Ok(_) => return Err(Disconnect::Unexpected(opcode)),
        };
        let status = outcome.err().unwrap_or(Status::SUCCESS);
        self.connection.reply(opcode, status, opaque);
        Ok(())
    }

    fn on_response(&mut self, frame: &Frame<'_>, status: Status) -> Result<(), Disconnect> {
        let reply =
            DcpResponse::parse(frame).map_err(|invalid| Disconnect::Protocol(invalid.reason))?;
        match frame.opcode {
            Opcode::OPEN | Opcode::CONTROL => self.on_setup_reply(&reply, frame.value),
            Opcode::REPAIR if self.has_reports => self.on_repair_reply(&reply),
            Opcode::STREAM_REQUEST => self.on_stream_reply(&reply),
            // The producer may have ended the stream first.
            Opcode::CLOSE_STREAM => Ok(()),
            Opcode::BUFFER_ACK | Opcode::SEQNO_ACK if status == Status::SUCCESS => Ok(()),
            opcode @ (Opcode::BUFFER_ACK | Opcode::SEQNO_ACK) => {
                Err(Disconnect::Refused { opcode, status })
            }
            opcode => Err(Disconnect::Unexpected(opcode)),
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        (0..self.table.count()).for_each(|partition| self.stop(partition, Status::KEY_ENOENT));
        self.submit();
        self.notices.waker_slot.forget_waker();
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("config", &self.config)
            .field("streams", &self.streams.iter().flatten().count())
            .finish_non_exhaustive()
    }
}
