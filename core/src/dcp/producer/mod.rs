//! The producer: a subscription, and an encoder.

mod admission;
mod changes;
mod config;
mod event;
mod outbox;
mod reaction;
mod replica;
mod served;
mod settings;
mod snapshots;
mod takeover;
mod values;

pub use config::ProducerConfig;
pub use event::{ProducerEvent, TakeoverStep};

use std::fmt;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::error::{Disconnect, SetupError};
use super::link::{ConnectionState, End, MAX_UNSENT_BYTES, silence_allowed};
use super::wire::{Body, DcpRequest, Frame, OpenRequest, ResponseBody, Status, StreamEndReason};
use crate::change::{PartitionId, Seqno};
use crate::engine::Engine;
use crate::partition::PartitionTable;
use crate::stream::{BatchMode, EngineInternals};
use crate::subscription::Streams;
use crate::sync::Arc;
use changes::{Changes, Reason};
use outbox::Outbox;
use reaction::{Reaction, reaction};
use replica::Replica;
use served::Served;
use settings::Settings;
use values::Scratch;

const FIRST_NOOP_OPAQUE: u32 = 10_000_001;
/// Batches that may be passed over in one call, when none of them has anything for the peer.
const BATCHES_PER_CALL: usize = 1024;

/// Serves an engine's partitions to one DCP peer. See [the module](super) for how to drive it.
///
/// No method blocks. Dropping it ends its streams.
pub struct Producer {
    table: Arc<PartitionTable>,
    link: ConnectionState<ProducerEvent>,
    settings: Settings,
    streams: Streams,
    /// Indexed by partition.
    served: Box<[Option<Box<Served>>]>,
    streams_started: u64,
    changes: Changes,
    replica: Replica,
    /// Whether a later term from the peer stops this copy.
    takes_terms: bool,
    remembers_peers: bool,
    outbox: Outbox,
    scratch: Scratch,
    idle_timeout: Duration,
    last_noop: Option<Instant>,
    noop_opaque: u32,
    noop_unanswered: bool,
}

impl Producer {
    /// A producer that waits for its open.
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
            streams: Streams::new(internals, table.replica_visibility(), BatchMode::Raw)?,
            served: (0..table.count()).map(|_| None).collect(),
            table,
            link: ConnectionState::new(),
            settings: Settings::new(config.features),
            streams_started: 0,
            changes: Changes::default(),
            replica: Replica::default(),
            takes_terms: config.takes_terms,
            remembers_peers: config.remembers_peers,
            outbox: Outbox::default(),
            scratch: Scratch::default(),
            idle_timeout: config.idle_timeout,
            last_noop: None,
            noop_opaque: FIRST_NOOP_OPAQUE - 1,
            noop_unanswered: false,
        })
    }

    /// Takes bytes from the peer.
    ///
    /// # Errors
    ///
    /// If the connection must be closed.
    pub fn receive(&mut self, bytes: &[u8], now: Instant) -> Result<(), Disconnect> {
        self.take_bytes(bytes, now)
    }

    /// As `receive`, for a caller that has the frame already. Like `wire`, it is not in the API.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn receive_frame(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), Disconnect> {
        self.take_frame(frame, now)
    }

    /// Appends whole frames to `out`, for the peer. Pending if there are none, and then the task
    /// is woken when there may be. Call it again after every `receive`, and at the deadline.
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
        self.give_bytes(out, |producer, out| producer.transmit(context, now, out))
    }

    /// When the next noop is due, or the peer will have been silent for too long.
    pub fn deadline(&self) -> Option<Instant> {
        self.noop_due()
            .into_iter()
            .chain(self.link.silent_at(self.silence_allowed()))
            .min()
    }

    /// The oldest event not yet taken. The newest 16,384 are kept.
    pub fn next_event(&mut self) -> Option<ProducerEvent> {
        self.link.next_event()
    }

    /// The partition of each live stream, and the seqno through which it has been sent.
    pub fn progress(&self) -> impl Iterator<Item = (PartitionId, Seqno)> {
        let live = self.served.iter().flatten().filter(|served| !served.ended);
        live.map(|served| {
            let partition = served.id.partition;
            // What the peer does not get has no message, but is behind it all the same.
            let passed = self
                .streams
                .get(partition)
                .filter(|_| self.outbox.is_empty());
            let passed = passed.map_or(Seqno::ZERO, |stream| stream.position().seqno());
            (partition, served.sent.max(passed))
        })
    }

    fn transmit(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Disconnect> {
        let enough = out.len() + self.settings.bytes_per_turn;
        self.link
            .check_health(&self.table, self.silence_allowed(), now)?;
        self.send_noop(now);
        self.poll_changes(context.waker(), now)?;
        self.wait_for_updates(context.waker());
        for _ in 0..BATCHES_PER_CALL {
            self.update_reports();
            self.link.flush(out);
            self.release(out, enough);
            if !self.outbox.wants_more() || out.len() >= enough {
                return Ok(());
            }
            match self.streams.poll_or_sleep(context.waker(), |_| ()) {
                Poll::Ready(Ok(Some(event))) => self.on_event(event, now)?,
                Poll::Ready(Err(error)) => self.on_stream_error(&error),
                // With no stream to wait on, the next thing to happen is the peer's.
                Poll::Ready(Ok(None)) | Poll::Pending => return Ok(()),
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }

    fn poll_changes(&mut self, waker: &Waker, now: Instant) -> Result<(), Disconnect> {
        loop {
            let outcomes = self.changes.poll(&self.table, waker)?;
            if outcomes.is_empty() {
                return Ok(());
            }
            for ((partition, reason), changed) in outcomes {
                match reason {
                    Reason::Seal => {}
                    Reason::HandOver(serial) => self.on_fenced(partition, serial, changed),
                    Reason::AddPeer => self.on_peer_saved(partition, changed.is_some(), now),
                }
            }
        }
    }

    fn silence_allowed(&self) -> Option<Duration> {
        let timeout = self.settings.heartbeat_timeout;
        let timeout = timeout.map_or(self.idle_timeout, |it| it.min(self.idle_timeout));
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
            self.link.request(0, self.noop_opaque, Body::Noop);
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
                self.link
                    .reply_all_seqnos(&self.table, opaque, state, collection);
                return Ok(());
            }
            Body::Open(open) => self.on_open(&open),
            _ if !self.settings.is_open() => Err(Status::EINVAL),
            Body::StreamRequest(_) | Body::CloseStream if request.stream_id.is_some() => {
                Err(Status::STREAM_ID_INVALID)
            }
            Body::Control(control) => {
                let applied = self
                    .settings
                    .control(&control, self.served.iter().any(Option::is_some));
                self.outbox.set_window(self.settings.window_bytes);
                applied
            }
            Body::StreamRequest(stream) => {
                return self.on_stream_request(partition, opaque, &stream, now);
            }
            Body::Report { address, report } if self.settings.has_reports => {
                return self.on_report(partition, address, report);
            }
            Body::CloseStream => self.on_close(partition),
            Body::FailoverLog => match self
                .table
                .check(partition)
                .ok()
                .map(|()| self.table.epoch(partition))
            {
                Some(epoch) if epoch.role().is_some() => {
                    let log = ResponseBody::FailoverLog(epoch.state.failover.branches().into());
                    self.link.reply_with(opcode, Status::SUCCESS, opaque, log);
                    return Ok(());
                }
                _ => Err(Status::NOT_MY_VBUCKET),
            },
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
        self.link
            .reply(opcode, outcome.err().unwrap_or(Status::SUCCESS), opaque);
        Ok(())
    }
}

impl End for Producer {
    type Event = ProducerEvent;

    fn link(&mut self) -> &mut ConnectionState<ProducerEvent> {
        &mut self.link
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
                self.link.reply(frame.opcode, invalid.status, frame.opaque);
                Ok(())
            }
        }
    }

    fn on_response(&mut self, frame: &Frame<'_>, status: Status) -> Result<(), Disconnect> {
        let (opcode, opaque) = (frame.opcode, frame.opaque);
        match reaction(opcode, status) {
            Reaction::Ignore => {}
            Reaction::CheckNoop if opaque == self.noop_opaque && self.last_noop.is_some() => {
                self.noop_unanswered = false
            }
            Reaction::CheckNoop => {
                return Err(Disconnect::Protocol(
                    "it answered a noop that was not the last one sent",
                ));
            }
            Reaction::Acknowledge => {
                self.with_opaque(opaque, |producer, id| producer.on_takeover_ack(id, opcode))
            }
            Reaction::EndStream => {
                self.refuse_deferred_with(opaque);
                self.with_opaque(opaque, |producer, partition| {
                    tracing::warn!(
                        partition,
                        ?opcode,
                        ?status,
                        "the peer refused a message, so its stream ends"
                    );
                    producer.cut_stream(partition, StreamEndReason::STATE_CHANGED);
                })
            }
            Reaction::Disconnect if status == Status::SUCCESS => {
                return Err(Disconnect::Unexpected(opcode));
            }
            Reaction::Disconnect => return Err(Disconnect::Refused { opcode, status }),
        }
        Ok(())
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        (0..self.table.count()).for_each(|partition| self.stop_serving(partition));
        self.stop_listening();
        self.changes.finish(&self.table);
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer")
            .field("settings", &self.settings)
            .field("streams", &self.served.iter().flatten().count())
            .finish_non_exhaustive()
    }
}
