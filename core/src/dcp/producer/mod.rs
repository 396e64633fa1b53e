//! The producer, which serves an engine's partitions to one peer. The host or `net` drives it.
//!
//! `receive` decodes the peer's frames. The open and the controls go to `settings`. A stream
//! request goes through `replica` (the peer's name and report) and `request_checks` to `stream`,
//! which starts it. A change then takes this path, in `poll_transmit`:
//!
//! 1. `transmit`, below, reads a batch from a subscription in `stream_table`, and `stream` routes it.
//! 2. `snapshots` encodes it as markers and messages, with each value as `values` converts it.
//! 3. `outbox` holds the frames until the flow-control window has room.
//! 4. `responses` handles the peer's reply, if there is one. A refusal ends the stream.
//!
//! `takeover` hands a partition over, `repair` finds the keys that a replica needs to roll back, and
//! `state_changes` has the writer thread save changes of role, term or peers. `subscribers` sends a
//! replica the named subscribers. The next batch is read only when the outbox is empty, which bounds memory.

mod config;
mod default_collection;
mod event;
mod outbox;
mod repair;
mod replica;
mod request_checks;
mod request_json;
mod responses;
mod settings;
mod snapshots;
mod state_changes;
mod stream;
mod stream_table;
mod subscribers;
mod takeover;
mod values;

pub use config::ProducerConfig;
pub use event::{ProducerEvent, TakeoverStep};

use std::fmt;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::connection::{
    ConnectionState, DEFAULT_COLLECTION_CONTROL, DcpEndpoint, MAX_UNSENT_BYTES, silence_allowed,
};
use super::error::{Disconnect, SetupError, require};
use super::schema::{ReplicaSchema, SCHEMA_CONTROL};
use super::wire::{Body, DcpRequest, Frame, OpenRequest, ResponseBody, Status};
use crate::change::{PartitionId, Seqno};
use crate::engine::Engine;
use crate::partition::PartitionTable;
use crate::stream::EngineInternals;
use crate::sync::Arc;
use default_collection::NameCheck;
use outbox::{StreamIdentity, StreamOutbox};
use repair::RepairScans;
use replica::ReplicaPeer;
use settings::PeerSettings;
use state_changes::{ChangePurpose, StateChangeQueue};
use stream_table::{Slot, StreamTable};
use subscribers::UnansweredPlaces;
use values::EncodeBuffers;

/// Every collection is in this scope.
const DEFAULT_SCOPE: u32 = 0;
const FIRST_NOOP_OPAQUE: u32 = 10_000_001;
/// The most batches that one call reads before it yields, if none has anything for the peer. A
/// loom model has only a few batches in all.
const BATCHES_PER_CALL: usize = if cfg!(seqfeed_loom) { 2 } else { 1024 };

/// Serves an engine's partitions to one DCP peer. See [the module](super) for how to drive it.
///
/// No method blocks. Dropping it ends its streams.
///
/// # Examples
///
/// A producer only answers, until its peer has asked for a stream.
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine, Role};
/// use std::time::Instant;
///
/// use seqfeed::dcp::{Producer, ProducerConfig};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # use std::task::{Context, Waker};
/// # use seqfeed::dcp::{Consumer, ConsumerConfig};
/// # let copy = seqfeed::stores::memory::MemoryStore::new();
/// # let replica = Engine::open(copy, Config::new().role(Role::Replica))?;
/// # let mut context = Context::from_waker(Waker::noop());
/// # let mut from_peer = Vec::new();
/// # let mut consumer = Consumer::connect(&replica, ConsumerConfig::new("b"))?;
/// # let _ = consumer.poll_transmit(&mut context, Instant::now(), &mut from_peer)?;
/// let mut producer = Producer::new(&engine, ProducerConfig::new())?;
/// let mut to_peer = Vec::new();
/// assert!(producer.poll_transmit(&mut context, Instant::now(), &mut to_peer)?.is_pending());
///
/// // `from_peer` holds the first bytes that a consumer sends.
/// producer.receive(&from_peer, Instant::now())?;
/// while producer.poll_transmit(&mut context, Instant::now(), &mut to_peer)?.is_ready() {}
/// assert!(!to_peer.is_empty());
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct Producer {
    table: Arc<PartitionTable>,
    connection: ConnectionState<ProducerEvent>,
    settings: PeerSettings,
    streams: StreamTable,
    streams_started: u64,
    state_changes: StateChangeQueue,
    replica: ReplicaPeer,
    unanswered_places: UnansweredPlaces,
    repairs: RepairScans,
    name_check: Option<NameCheck>,
    /// The peer's name for its default collection, if the store had none to compare it with.
    unchecked_name: Option<Vec<u8>>,
    /// What the peer has declared, if both ends have a schema.
    replica_schema: Option<ReplicaSchema>,
    /// Whether a later term in the peer's report seals this copy, and so stops it.
    accepts_later_terms: bool,
    remembers_peers: bool,
    outbox: StreamOutbox,
    /// The stream of the batch in the outbox, and the last consistent seqno at that batch's end.
    staged_whole: Option<(StreamIdentity, Seqno)>,
    buffers: EncodeBuffers,
    idle_timeout: Duration,
    last_noop: Option<Instant>,
    noop_opaque: u32,
    noop_unanswered: bool,
}

impl Producer {
    /// Creates a producer, which waits for the peer's open.
    ///
    /// # Errors
    ///
    /// If the engine is closed, or has too many subscriptions.
    pub fn new(engine: &Engine, config: ProducerConfig) -> Result<Self, SetupError> {
        Self::on(&engine.internals, config)
    }

    pub(crate) fn on(
        internals: &Arc<EngineInternals>,
        config: ProducerConfig,
    ) -> Result<Self, SetupError> {
        let table = Arc::clone(&internals.table);
        Ok(Self {
            streams: StreamTable::new(internals)?,
            table,
            connection: ConnectionState::new(),
            settings: PeerSettings::new(config.features, internals.kept_history),
            streams_started: 0,
            state_changes: StateChangeQueue::default(),
            replica: ReplicaPeer::default(),
            unanswered_places: UnansweredPlaces::new(),
            repairs: RepairScans::default(),
            name_check: None,
            unchecked_name: None,
            replica_schema: None,
            accepts_later_terms: config.accepts_later_terms,
            remembers_peers: config.remembers_peers,
            outbox: StreamOutbox::default(),
            staged_whole: None,
            buffers: EncodeBuffers::default(),
            idle_timeout: config.idle_timeout,
            last_noop: None,
            noop_opaque: FIRST_NOOP_OPAQUE - 1,
            noop_unanswered: false,
        })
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

    /// Appends whole frames to `out`, for the peer. Returns `Pending` if there are none, and wakes
    /// the task when there may be. Call it again after every `receive`, and at the deadline.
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
        self.transmit_with(out, |producer, out| producer.transmit(context, now, out))
    }

    /// Returns when the next noop is due, or the peer will have been silent for too long.
    pub fn deadline(&self) -> Option<Instant> {
        let silent_at = self.connection.silent_at(self.silence_allowed());
        self.noop_due().into_iter().chain(silent_at).min()
    }

    /// Returns the oldest event not yet taken. The newest 16,384 are kept.
    pub fn next_event(&mut self) -> Option<ProducerEvent> {
        self.connection.next_event()
    }

    /// Returns each partition that has a live stream, and the seqno through which it has been sent.
    /// If the peer has several streams of a partition, that is the lowest of their seqnos.
    pub fn progress(&self) -> impl Iterator<Item = (PartitionId, Seqno)> {
        let sent = |partition| self.streams.sent(partition, self.outbox.is_empty());
        (0..self.table.count()).filter_map(move |partition| Some((partition, sent(partition)?)))
    }

    fn transmit(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Disconnect> {
        let max_len = out.len() + self.settings.bytes_per_turn;
        self.connection
            .check_health(&self.table, self.silence_allowed(), now)?;
        self.send_noop(now);
        self.poll_changes(context.waker(), now)?;
        self.wait_for_updates(context.waker());
        for _ in 0..BATCHES_PER_CALL {
            self.poll_name_check(context.waker())?;
            self.update_reports();
            self.connection.flush(out);
            if self.is_rechecking_name() {
                return Ok(());
            }
            self.release(out, max_len);
            self.update_subscribers_after_batch(out);
            if !self.outbox.wants_more() || out.len() >= max_len {
                return Ok(());
            }
            match self.streams.poll(context.waker()) {
                Poll::Ready((layer, Ok(event))) => {
                    let schema = self.replica_schema.as_mut();
                    require(
                        schema.is_none_or(ReplicaSchema::still_agrees),
                        Disconnect::OtherTypes,
                    )?;
                    self.on_event(layer, event, now)?
                }
                Poll::Ready((layer, Err(error))) => self.on_stream_error(layer, &error),
                Poll::Pending => return Ok(()),
            }
        }
        // WAKE: the last batch may be staged or have more behind it, and nobody else will say so.
        // Models: `yield_vs_publish`.
        context.waker().wake_by_ref();
        Ok(())
    }

    fn poll_changes(&mut self, waker: &Waker, now: Instant) -> Result<(), Disconnect> {
        loop {
            let outcomes = self.state_changes.poll(&self.table, waker)?;
            if outcomes.is_empty() {
                return Ok(());
            }
            for ((partition, purpose), changed) in outcomes {
                match purpose {
                    ChangePurpose::Seal => {}
                    ChangePurpose::HandOver(serial) => self.on_fenced(partition, serial, changed),
                    ChangePurpose::AddPeer => self.on_peer_saved(partition, changed.is_some(), now),
                }
            }
        }
    }

    fn silence_allowed(&self) -> Option<Duration> {
        let timeout = self.settings.heartbeat_timeout;
        let timeout = timeout.map_or(self.idle_timeout, |limit| limit.min(self.idle_timeout));
        silence_allowed(timeout, self.settings.noop_interval())
    }

    fn noop_due(&self) -> Option<Instant> {
        self.last_noop
            .filter(|_| !self.noop_unanswered)?
            .checked_add(self.settings.noop_interval()?)
    }

    fn send_noop(&mut self, now: Instant) {
        if self.settings.noop_interval().is_some() {
            self.last_noop.get_or_insert(now);
        }
        if self.noop_due().is_some_and(|due| due <= now) {
            self.noop_opaque = self.noop_opaque.wrapping_add(1);
            (self.last_noop, self.noop_unanswered) = (Some(now), true);
            self.connection.request(0, self.noop_opaque, Body::Noop);
        }
    }

    pub(crate) fn on_open(&mut self, open: &OpenRequest<'_>) -> Result<(), Status> {
        self.settings.open(open)
    }

    fn on_valid_request(
        &mut self,
        request: &DcpRequest<'_>,
        now: Instant,
    ) -> Result<(), Disconnect> {
        let (partition, opcode, opaque) = (request.vbucket, request.body.opcode(), request.opaque);
        let outcome = match request.body {
            Body::GetAllSeqnos { state, collection } => {
                self.connection
                    .reply_all_seqnos(&self.table, opaque, state, collection);
                return Ok(());
            }
            Body::Open(open) => self.on_open(&open),
            _ if !self.settings.is_open() => Err(Status::EINVAL),
            Body::Control(control) if control.name == DEFAULT_COLLECTION_CONTROL.as_bytes() => {
                match self.start_name_check(opaque, control.setting) {
                    // The reply waits for the writer thread.
                    Ok(()) => return Ok(()),
                    refused => refused,
                }
            }
            Body::Control(control) if control.name == SCHEMA_CONTROL.as_bytes() => {
                let accept = |schema| ReplicaSchema::accept(schema, control.setting);
                match self.table.schema.get().map(accept).transpose() {
                    Ok(schema) => self.replica_schema = schema,
                    Err((status, text)) => {
                        self.connection
                            .reply_with_text(opcode, status, opaque, &text);
                        return Ok(());
                    }
                }
                Ok(())
            }
            Body::Control(control) => {
                let applied = self.settings.control(&control, self.streams.len() > 0);
                self.outbox.set_window(self.settings.window_bytes);
                applied
            }
            Body::StreamRequest(stream) => {
                return self.on_stream_request(partition, opaque, &stream, now);
            }
            Body::Report { address, report } if self.settings.has_reports => {
                return self.on_report(partition, address, report);
            }
            Body::Repair(request) if self.settings.has_reports => {
                match self.on_repair_request(partition, opaque, request) {
                    // The reply waits for the scan.
                    Ok(()) => return Ok(()),
                    refused => refused,
                }
            }
            Body::CloseStream => self.on_close(partition, request.stream_id),
            Body::FailoverLog if self.table.check(partition).is_err() => {
                Err(Status::NOT_MY_VBUCKET)
            }
            Body::FailoverLog => {
                let epoch = self.table.epoch(partition);
                if epoch.role().is_some() {
                    let log = ResponseBody::FailoverLog(epoch.state.failover.branches().into());
                    self.connection
                        .reply_with(opcode, Status::SUCCESS, opaque, log);
                    return Ok(());
                }
                Err(Status::NOT_MY_VBUCKET)
            }
            Body::BufferAck { bytes } => {
                self.outbox.credit(bytes);
                return Ok(());
            }
            Body::SeqnoAck(prepared) if self.settings.replica_name().is_some() => {
                return self.on_seqno_ack(partition, prepared);
            }
            Body::SeqnoAck(_) => Err(Status::EINVAL),
            _ => return Err(Disconnect::Unexpected(opcode)),
        };
        let status = outcome.err().unwrap_or(Status::SUCCESS);
        self.connection.reply(opcode, status, opaque);
        Ok(())
    }
}

impl DcpEndpoint for Producer {
    type Event = ProducerEvent;

    fn connection(&mut self) -> &mut ConnectionState<ProducerEvent> {
        &mut self.connection
    }

    fn on_request(
        &mut self,
        frame: &Frame<'_>,
        _: PartitionId,
        now: Instant,
    ) -> Result<(), Disconnect> {
        if self.outbox.stream_end_bytes() > MAX_UNSENT_BYTES / 64 {
            return Err(Disconnect::NotReading);
        }
        match DcpRequest::parse(frame, self.settings.features.collections) {
            Ok(request) => self.on_valid_request(&request, now),
            Err(invalid) => {
                tracing::debug!(
                    reason = invalid.reason,
                    "a request to a producer is invalid"
                );
                self.connection
                    .reply(frame.opcode, invalid.status, frame.opaque);
                Ok(())
            }
        }
    }

    fn on_response(&mut self, frame: &Frame<'_>, status: Status) -> Result<(), Disconnect> {
        self.handle_response(frame.opcode, frame.opaque, status)
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        let slots: Vec<Slot> = self.streams.iter().map(|stream| stream.id.slot).collect();
        slots.into_iter().for_each(|slot| self.stop_serving(slot));
        self.stop_listening();
        self.state_changes.finish(&self.table);
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer")
            .field("settings", &self.settings)
            .field("streams", &self.streams.len())
            .finish_non_exhaustive()
    }
}
