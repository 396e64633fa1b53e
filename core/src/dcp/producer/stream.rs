//! The life cycle of a producer's stream: its start, its batches, the peer's seqno acks and its
//! end. `replica` passes on the stream requests, and `poll_transmit` the subscription's events.
//!
//! A partition has at most one live stream for each stream id. An ended stream keeps its slot until
//! its end is sent, or a new stream needs the slot.

use std::time::Instant;

use super::Producer;
use super::event::ProducerEvent;
use super::outbox::StreamIdentity;
use super::request_checks::{AcceptedRequest, RequestRefusal, check_stream_request};
use super::snapshots::SnapshotState;
use super::stream_table::Slot;
use super::takeover::TakeoverProgress;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Report;
use crate::dcp::connection::no_stream_status;
use crate::dcp::error::Disconnect;
use crate::dcp::wire::{
    Body, Opcode, ResponseBody, Status, StreamEndReason, StreamFlags, StreamRequest,
};
use crate::durability::{NodeAck, Quorum};
use crate::event::{EndReason, Event, RecvError};
use crate::history::Position;
use crate::stream::{Stream, StreamOptions};

#[derive(Debug)]
pub(super) struct ProducerStream {
    pub(super) id: StreamIdentity,
    pub(super) options: StreamOptions,
    pub(super) snapshots: SnapshotState,
    pub(super) takeover: Option<TakeoverProgress>,
    /// The last seqno that has left the outbox.
    pub(super) sent: Seqno,
    /// The last consistent seqno through which all has left the outbox.
    pub(super) sent_whole: Seqno,
    /// Whether a named reader waits for the replica to have later changes.
    pub(super) is_awaited: bool,
    /// Whether the stream's end is in the outbox.
    pub(super) ended: bool,
}

impl Producer {
    pub(super) fn live_stream(&mut self, slot: impl Into<Slot>) -> Option<&mut ProducerStream> {
        (self.streams.get_mut(slot.into())).filter(|stream| !stream.ended)
    }

    /// Calls `act` for each stream with this opaque. A response names no partition, and a peer may
    /// use one opaque for many streams.
    pub(super) fn with_opaque(&mut self, opaque: u32, mut act: impl FnMut(&mut Self, Slot)) {
        let ids = self.streams.iter().map(|stream| stream.id);
        for id in Vec::from_iter(ids.filter(|id| id.opaque == opaque)) {
            act(self, id.slot);
        }
    }

    /// Starts or refuses a stream. `replica` is the report that a seqfeed replica sent with it.
    pub(super) fn answer_stream_request(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        request: &StreamRequest<'_>,
        replica: Option<&Report>,
        now: Instant,
    ) {
        const OPCODE: Opcode = Opcode::STREAM_REQUEST;
        self.refuse_repair(partition, Status::ETMPFAIL);
        let checked = check_stream_request(
            &self.table,
            &self.settings,
            partition,
            request,
            &self.streams,
        );
        // The report is read after the checks, so it is at least as new as all that they saw.
        let may_follow =
            replica.is_none_or(|report| self.exchange_reports(partition, opaque, report));
        let AcceptedRequest {
            position,
            options,
            stream_id,
        } = match checked {
            Ok(_) | Err(RequestRefusal::Rollback(_)) if !may_follow => {
                return self.connection.reply(OPCODE, Status::ETMPFAIL, opaque);
            }
            Ok(checked) => checked,
            Err(RequestRefusal::Status(status)) => {
                return self.connection.reply(OPCODE, status, opaque);
            }
            Err(RequestRefusal::Rollback(to)) => {
                self.streams.subscription(partition).count_rollback();
                let body = ResponseBody::Rollback(to);
                return self
                    .connection
                    .reply_with(OPCODE, Status::ROLLBACK, opaque, body);
            }
        };
        let slot = match self.streams.make_room(partition) {
            Ok(slot) => slot,
            Err(status) => return self.connection.reply(OPCODE, status, opaque),
        };
        let origin = options.origin.as_ref();
        let branch = origin.map_or(0, |epoch| epoch.state.failover.newest_uuid());
        self.watch_subscribers(partition, opaque, branch);
        let log = origin.map_or(&[][..], |epoch| epoch.state.failover.branches());
        let body = ResponseBody::FailoverLog(log.into());
        self.connection
            .reply_with(OPCODE, Status::SUCCESS, opaque, body);
        self.connection
            .emit(ProducerEvent::StreamStarted { partition });

        self.streams_started += 1;
        let start = position.seqno();
        // A replica that is inside a snapshot has nothing whole above that snapshot's start.
        let whole = position.reader_state().snapshot_start;
        let takeover = request.flags.contains(StreamFlags::TAKEOVER);
        self.streams.insert(ProducerStream {
            id: StreamIdentity {
                slot,
                stream_id,
                opaque,
                serial: self.streams_started,
            },
            options,
            snapshots: SnapshotState::new(&position, takeover),
            takeover: takeover.then(|| TakeoverProgress::new(now)),
            sent: start,
            sent_whole: whole,
            is_awaited: false,
            ended: false,
        });
        let kinds = self.settings.prepare_kinds();
        self.with_quorum(partition, |quorum, node| {
            quorum.stream_started(node, (whole, start), kinds)
        });
        if let Some(name) = self.settings.replica_name() {
            self.table.replication(partition).replica_joined(name);
        }
        self.read_from(slot, position);
        self.update_subscribers(partition);
    }

    /// Starts reading from `position` for a stream, with its current options.
    pub(super) fn read_from(&mut self, slot: Slot, position: Position) {
        if let Some(options) = self.live_stream(slot).map(|stream| stream.options.clone()) {
            let subscription = self.streams.subscription(slot);
            subscription.add(slot.partition, |reader| {
                Stream::new(reader, position, options)
            });
        }
    }

    pub(super) fn on_event(
        &mut self,
        layer: u8,
        event: Event,
        now: Instant,
    ) -> Result<(), Disconnect> {
        let partition = match &event {
            Event::Batch(batch) => batch.partition(),
            Event::Rollback(rollback) => rollback.partition(),
            Event::MissingVersions(missing) => missing.partition(),
            Event::End(end) => end.partition(),
        };
        if self.repairs.has(partition) {
            self.on_repair_event(partition, &event);
            return Ok(());
        }
        let slot = Slot { partition, layer };
        match event {
            Event::Batch(batch) => {
                self.recheck_name_before(&batch);
                let Some(stream) = self.streams.get_mut(slot) else {
                    return Ok(());
                };
                let whole = batch.position().reader_state().snapshot_start;
                self.staged_whole = Some((stream.id, whole));
                let encoded = stream.snapshots.encode(
                    &batch,
                    stream.id,
                    &self.settings,
                    &mut self.buffers,
                    &mut self.outbox,
                );
                if let Err(cause) = encoded {
                    tracing::error!(partition, %cause, "a stream cannot go on");
                    self.abort_stream(slot, StreamEndReason::BACKFILL_FAILED);
                }
            }
            // The batches of that range are compacted, and their marker tells the peer so.
            Event::MissingVersions(_) => {}
            Event::Rollback(_) => self.end_stream(slot, StreamEndReason::ROLLBACK),
            Event::End(end) => {
                let is_takeover = self.takeover(partition).is_some();
                let reason = match end.reason() {
                    EndReason::Reached if is_takeover => {
                        self.on_takeover_round_end(end.position, now);
                        return Ok(());
                    }
                    EndReason::Reached => StreamEndReason::OK,
                    EndReason::FilterEmpty => StreamEndReason::FILTER_EMPTY,
                    EndReason::Deleted | EndReason::StateChanged => StreamEndReason::STATE_CHANGED,
                    EndReason::Closed => return Err(Disconnect::EngineClosed),
                };
                self.end_stream(slot, reason);
            }
        }
        Ok(())
    }

    pub(super) fn on_stream_error(&mut self, layer: u8, error: &RecvError) {
        tracing::error!(?error, "a stream cannot go on");
        let partition = error.partition();
        self.refuse_repair(partition, Status::EINTERNAL);
        self.end_stream(Slot { partition, layer }, StreamEndReason::BACKFILL_FAILED);
    }

    pub(super) fn on_close(
        &mut self,
        partition: PartitionId,
        stream_id: Option<u16>,
    ) -> Result<(), Status> {
        self.settings.check_stream_id(stream_id)?;
        let missing = no_stream_status(self.settings.v7_statuses);
        self.refuse_deferred(partition);
        self.refuse_repair(partition, Status::ETMPFAIL);
        let slot = self.streams.find(partition, stream_id).ok_or(missing)?;
        let id = self.live_stream(slot).ok_or(missing)?.id;
        let reason = StreamEndReason::CLOSED;
        if self.settings.end_on_close {
            self.abort_stream(slot, reason);
        } else {
            self.outbox.discard(id);
            self.stop_serving(slot);
            self.streams.remove(slot);
            self.connection
                .emit(ProducerEvent::StreamEnded { partition, reason });
        }
        Ok(())
    }

    pub(super) fn on_seqno_ack(
        &mut self,
        partition: PartitionId,
        prepared: Seqno,
    ) -> Result<(), Disconnect> {
        let sent = self.live_stream(partition).map(|stream| stream.sent);
        if sent.is_some_and(|sent| prepared > sent) {
            return Err(Disconnect::Protocol(
                "it acknowledged a seqno that it has not been sent",
            ));
        }
        let ack = NodeAck {
            through: prepared,
            kinds: self.settings.prepare_kinds(),
        };
        self.with_quorum(partition, |quorum, node| quorum.acknowledge(node, ack));
        Ok(())
    }

    fn with_quorum(&mut self, partition: PartitionId, change: impl FnOnce(&mut Quorum, &str)) {
        let origin = self
            .live_stream(partition)
            .and_then(|stream| stream.options.origin.clone());
        if let Some((origin, node)) = origin.zip(self.settings.replica_name()) {
            self.table
                .replication(partition)
                .with_quorum(&origin, |quorum| change(quorum, node));
        }
    }

    /// Ends a stream without sending the rest of what it has in the outbox.
    pub(super) fn abort_stream(&mut self, slot: Slot, reason: StreamEndReason) {
        if let Some(stream) = self.streams.get_mut(slot) {
            self.outbox.discard(stream.id);
            // A discarded end may have claimed that all was sent, so a new end replaces it.
            match stream.ended {
                true => self
                    .outbox
                    .stage_bare(stream.id, Seqno::ZERO, Body::StreamEnd(reason)),
                false => self.end_stream(slot, reason),
            }
        }
    }

    /// Ends a stream after what it has in the outbox.
    pub(super) fn end_stream(&mut self, slot: impl Into<Slot>, reason: StreamEndReason) {
        let Some(id) = self.live_stream(slot).map(|stream| stream.id) else {
            return;
        };
        let partition = id.slot.partition;
        self.stop_serving(id.slot);
        // No peer expects to be sent the true reason for a rollback.
        let sent = match reason {
            StreamEndReason::ROLLBACK => StreamEndReason::STATE_CHANGED,
            other => other,
        };
        self.outbox
            .stage_bare(id, Seqno::ZERO, Body::StreamEnd(sent));
        self.connection
            .emit(ProducerEvent::StreamEnded { partition, reason });
    }

    pub(super) fn stop_serving(&mut self, slot: Slot) {
        let partition = slot.partition;
        if let Some(sent) = self.live_stream(slot).map(|stream| stream.sent) {
            self.with_quorum(partition, |quorum, node| quorum.stream_ended(node, sent));
        }
        if let Some(stream) = self.live_stream(slot) {
            (stream.ended, stream.takeover) = (true, None);
            let (sent, opaque) = (stream.sent, stream.id.opaque);
            self.unwatch_subscribers(partition, opaque);
            self.streams.subscription(slot).remove(partition);
            if let Some(name) = self.settings.replica_name() {
                self.table.replication(partition).replica_left(name, sent);
            }
        }
    }

    /// Moves frames from the outbox to `out`, and records how far each stream has been sent.
    pub(super) fn release(&mut self, out: &mut Vec<u8>, max_len: usize) {
        self.outbox.release(out, max_len, |frame| {
            let stream = self.streams.get_mut(frame.slot);
            if let Some(stream) = stream.filter(|stream| stream.id.serial == frame.serial) {
                stream.sent = stream.sent.max(frame.seqno);
                if frame.opcode == Opcode::STREAM_END {
                    self.streams.remove(frame.slot);
                }
            }
        });
    }
}
