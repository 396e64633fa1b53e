//! The life of one of a producer's streams, from its request to its end.

use std::time::Instant;

use super::Producer;
use super::admission::{Refusal, admit};
use super::event::ProducerEvent;
use super::outbox::StreamId;
use super::snapshots::Snapshots;
use super::takeover::Takeover;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Report;
use crate::dcp::error::Disconnect;
use crate::dcp::wire::{
    Body, Opcode, ResponseBody, Status, StreamEndReason, StreamFlags, StreamRequest,
};
use crate::durability::Quorum;
use crate::event::{EndReason, Event, RecvError};
use crate::history::Position;
use crate::stream::{Stream, StreamOptions};

#[derive(Debug)]
pub(super) struct Served {
    pub(super) id: StreamId,
    pub(super) terms: StreamOptions,
    pub(super) snapshots: Snapshots,
    pub(super) takeover: Option<Takeover>,
    /// The last seqno that has left the outbox.
    pub(super) sent: Seqno,
    /// Its end is in the outbox.
    pub(super) ended: bool,
}

impl Producer {
    pub(super) fn live(&mut self, partition: PartitionId) -> Option<&mut Served> {
        self.served
            .get_mut(usize::from(partition))?
            .as_deref_mut()
            .filter(|served| !served.ended)
    }

    /// A response names no partition, and a peer may give many streams one opaque.
    pub(super) fn with_opaque(&mut self, opaque: u32, mut act: impl FnMut(&mut Self, PartitionId)) {
        for partition in 0..self.table.count() {
            if self.served[usize::from(partition)]
                .as_ref()
                .is_some_and(|served| served.id.opaque == opaque)
            {
                act(self, partition);
            }
        }
    }

    /// `replica` is the report that came with the request, from a replica of our own.
    pub(super) fn answer_stream_request(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        request: &StreamRequest<'_>,
        replica: Option<&Report>,
        now: Instant,
    ) {
        const OPCODE: Opcode = Opcode::STREAM_REQUEST;
        let is_live = self.live(partition).is_some();
        let admitted = admit(&self.table, &self.settings, partition, request, is_live);
        // After the checks, so that the report is at least as new as all that they saw.
        let may_follow = replica.is_none_or(|it| self.exchange_reports(partition, opaque, it));
        let (position, terms) = match admitted {
            Ok(_) | Err(Refusal::Rollback(_)) if !may_follow => {
                return self.link.reply(OPCODE, Status::ETMPFAIL, opaque);
            }
            Ok(admitted) => admitted,
            Err(Refusal::Status(status)) => return self.link.reply(OPCODE, status, opaque),
            Err(Refusal::Rollback(to)) => {
                self.streams.count_rollback();
                return self.link.reply_with(
                    OPCODE,
                    Status::ROLLBACK,
                    opaque,
                    ResponseBody::Rollback(to),
                );
            }
        };
        let log = terms
            .origin
            .as_ref()
            .map_or(&[][..], |epoch| epoch.state.failover.branches());
        self.link.reply_with(
            OPCODE,
            Status::SUCCESS,
            opaque,
            ResponseBody::FailoverLog(log.into()),
        );
        self.link.emit(ProducerEvent::StreamStarted { partition });

        self.streams_started += 1;
        let (start, takeover) = (
            position.seqno(),
            request.flags.contains(StreamFlags::TAKEOVER),
        );
        self.served[usize::from(partition)] = Some(Box::new(Served {
            id: StreamId {
                partition,
                opaque,
                serial: self.streams_started,
            },
            terms,
            snapshots: Snapshots::new(&position, takeover),
            takeover: takeover.then(|| Takeover::new(now)),
            sent: start,
            ended: false,
        }));
        self.with_quorum(partition, |quorum, node| quorum.stream_started(node, start));
        if let Some(name) = self.settings.replica_name() {
            self.table.replication(partition).replica_joined(name);
        }
        self.read_from(position);
    }

    /// Starts reading the partition of `position`, under the terms that its stream has now.
    pub(super) fn read_from(&mut self, position: Position) {
        if let Some(terms) = self
            .live(position.partition())
            .map(|served| served.terms.clone())
        {
            self.streams.add(position.partition(), |reader| {
                Stream::new(reader, position, terms)
            });
        }
    }

    pub(super) fn on_event(&mut self, event: Event, now: Instant) -> Result<(), Disconnect> {
        match event {
            Event::Batch(batch) => {
                let partition = batch.partition();
                let Some(served) = &mut self.served[usize::from(partition)] else {
                    return Ok(());
                };
                let encoded = served.snapshots.encode(
                    &batch,
                    served.id,
                    &self.settings,
                    &mut self.scratch,
                    &mut self.outbox,
                );
                if let Err(cause) = encoded {
                    tracing::error!(partition, %cause, "a stream cannot go on");
                    self.cut_stream(partition, StreamEndReason::BACKFILL_FAILED);
                }
            }
            Event::Rollback(rollback) => {
                self.end_stream(rollback.partition(), StreamEndReason::ROLLBACK)
            }
            Event::End(end) => {
                let partition = end.partition();
                let reason = match end.reason() {
                    EndReason::Reached
                        if self
                            .live(partition)
                            .is_some_and(|served| served.takeover.is_some()) =>
                    {
                        self.on_takeover_drained(end.position, now);
                        return Ok(());
                    }
                    EndReason::Reached => StreamEndReason::OK,
                    EndReason::FilterEmpty => StreamEndReason::FILTER_EMPTY,
                    EndReason::Deleted | EndReason::StateChanged => StreamEndReason::STATE_CHANGED,
                    EndReason::Closed => return Err(Disconnect::EngineClosed),
                };
                self.end_stream(partition, reason);
            }
        }
        Ok(())
    }

    pub(super) fn on_stream_error(&mut self, error: &RecvError) {
        tracing::error!(?error, "a stream cannot go on");
        self.end_stream(error.partition(), StreamEndReason::BACKFILL_FAILED);
    }

    pub(super) fn on_close(&mut self, partition: PartitionId) -> Result<(), Status> {
        let missing = if self.settings.v7_statuses {
            Status::STREAM_NOT_FOUND
        } else {
            Status::KEY_ENOENT
        };
        self.refuse_deferred(partition);
        let id = self.live(partition).ok_or(missing)?.id;
        self.cut_stream(partition, StreamEndReason::CLOSED);
        if !self.settings.end_on_close {
            self.outbox.discard(id);
            self.served[usize::from(partition)] = None;
        }
        Ok(())
    }

    pub(super) fn on_seqno_ack(
        &mut self,
        partition: PartitionId,
        prepared: Seqno,
    ) -> Result<(), Disconnect> {
        if self
            .live(partition)
            .is_some_and(|served| prepared > served.sent)
        {
            return Err(Disconnect::Protocol(
                "it acknowledged a seqno that it has not been sent",
            ));
        }
        let collections = self.settings.features.collections;
        self.with_quorum(partition, |quorum, node| {
            quorum.acknowledge(node, prepared, collections)
        });
        Ok(())
    }

    fn with_quorum(&mut self, partition: PartitionId, change: impl FnOnce(&mut Quorum, &str)) {
        let origin = self
            .live(partition)
            .and_then(|served| served.terms.origin.clone());
        if let Some((origin, node)) = origin.zip(self.settings.replica_name()) {
            self.table
                .replication(partition)
                .with_quorum(&origin, |quorum| change(quorum, node));
        }
    }

    /// Ends a stream without sending the rest of what it has in the outbox.
    pub(super) fn cut_stream(&mut self, partition: PartitionId, reason: StreamEndReason) {
        if let Some(served) = &mut self.served[usize::from(partition)] {
            self.outbox.discard(served.id);
            // An end that was waiting there may have said that all had been sent.
            match served.ended {
                true => self
                    .outbox
                    .stage_bare(served.id, Seqno::ZERO, Body::StreamEnd(reason)),
                false => self.end_stream(partition, reason),
            }
        }
    }

    pub(super) fn end_stream(&mut self, partition: PartitionId, reason: StreamEndReason) {
        let Some(id) = self.live(partition).map(|served| served.id) else {
            return;
        };
        self.stop_serving(partition);
        // No peer expects to be sent the true reason for a rollback.
        let sent = if reason == StreamEndReason::ROLLBACK {
            StreamEndReason::STATE_CHANGED
        } else {
            reason
        };
        self.outbox
            .stage_bare(id, Seqno::ZERO, Body::StreamEnd(sent));
        self.link
            .emit(ProducerEvent::StreamEnded { partition, reason });
    }

    pub(super) fn stop_serving(&mut self, partition: PartitionId) {
        self.with_quorum(partition, |quorum, node| quorum.stream_ended(node));
        if let Some(served) = self.live(partition) {
            (served.ended, served.takeover) = (true, None);
            let sent = served.sent;
            self.streams.remove(partition);
            if let Some(name) = self.settings.replica_name() {
                self.table.replication(partition).replica_left(name, sent);
            }
        }
    }

    pub(super) fn release(&mut self, out: &mut Vec<u8>, enough: usize) {
        self.outbox.release(out, enough, |frame| {
            let slot = &mut self.served[usize::from(frame.stream.partition)];
            if let Some(served) = slot.as_mut().filter(|served| served.id == frame.stream) {
                served.sent = served.sent.max(frame.seqno);
                if frame.opcode == Opcode::STREAM_END {
                    *slot = None;
                }
            }
        });
    }
}
