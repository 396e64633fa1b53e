//! The life cycle of a consumer's stream: add, request, rollback, seqno acks and stop. The host or
//! a controller adds and closes streams, and the producer's replies and the writer thread's results
//! move them from phase to phase. `messages` handles what a stream carries.
//!
//! A partition has at most one live stream among all consumers. Each stream has a new *opaque*, the id that
//! its frames carry. A *controller* is a third party that opens both ends and relays between them.

use super::Consumer;
use super::commands::Completion;
use super::event::{ConsumerEvent, StreamFailure};
use super::repair::PendingRollback;
use super::reports::StreamReports;
use super::snapshot_buffer::SnapshotBuffer;
use crate::change::{PartitionId, Seqno};
use crate::cluster::stream::AcceptedStream;
use crate::dcp::connection::no_stream_status;
use crate::dcp::error::Disconnect;
use crate::dcp::wire::{
    Body, DcpResponse, Opcode, ResponseBody, Status, StreamFlags, StreamRequest,
};
use crate::history::{FailoverLog, ReaderState};
use crate::partition::ConsumerRefused;
use crate::partition::replica::{ReplicaAction, ResumePoint, RollbackCause};
use crate::sync::Arc;

/// With this many commands waiting, an add stream is refused until the writer thread catches up.
const MAX_QUEUED_COMMANDS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ConsumerPhase {
    /// The writer thread is finding the replica's position, or rolling the replica back.
    FindingPosition,
    /// The producer has been asked for the keys that a rollback needs.
    Repairing,
    /// The request is ready, but the producer has yet to answer the connection's `CONTROL` messages.
    ReadyToRequest,
    Requested,
    Receiving,
    /// The stream is kept until its end arrives, so that messages in flight are recognised.
    Stopped,
}

#[derive(Debug)]
pub(super) struct ConsumerStream {
    pub(super) opaque: u32,
    pub(super) phase: ConsumerPhase,
    /// Tags the stream's commands, so that the replica refuses those that follow a failed one.
    pub(super) generation: u64,
    pub(super) buffer: SnapshotBuffer,
    /// Whether the partition is in the consumer's `buffering` list.
    pub(super) is_buffering: bool,
    /// Seqno acks start only once the replica has saved the producer's failover log.
    pub(super) may_ack: bool,
    acked: Seqno,
    pub(super) flags: StreamFlags,
    reader: ReaderState,
    /// The replica must be emptied before it takes the stream.
    must_rewind: bool,
    pub(super) reports: StreamReports,
    pub(super) rollback: Option<PendingRollback>,
    /// The opaque of a controller's add stream that has not been answered.
    controller: Option<u32>,
}

impl ConsumerStream {
    pub(super) fn is_live(&self) -> bool {
        self.phase != ConsumerPhase::Stopped
    }

    pub(super) fn is_receiving(&self) -> bool {
        self.phase == ConsumerPhase::Receiving
    }
}

impl Consumer {
    pub(super) fn stream(&mut self, partition: PartitionId) -> Option<&mut ConsumerStream> {
        self.streams.get_mut(usize::from(partition))?.as_deref_mut()
    }

    pub(super) fn live_stream(
        &mut self,
        partition: PartitionId,
        opaque: u32,
    ) -> Option<&mut ConsumerStream> {
        self.stream(partition)
            .filter(|stream| stream.opaque == opaque && stream.is_live())
    }

    pub(super) fn add(
        &mut self,
        partition: PartitionId,
        flags: StreamFlags,
        controller: Option<u32>,
    ) -> Result<(), Status> {
        // A replica that skipped changes or tombstones would never know what it lacks.
        let supported = StreamFlags::TAKEOVER
            | StreamFlags::ACTIVE_ONLY
            | StreamFlags::TO_LATEST
            | StreamFlags::DISK_ONLY;
        if !supported.contains(flags) {
            return Err(Status::NOT_SUPPORTED);
        }
        if self.queued.len() + self.jobs.len() >= MAX_QUEUED_COMMANDS {
            return Err(Status::ETMPFAIL);
        }
        // This ends an old stream that the partition has dismissed. After the attach below, it would look
        // live.
        self.acknowledge(partition);
        if self.table.check(partition).is_err() {
            return Err(Status::NOT_MY_VBUCKET);
        }
        self.table
            .replication(partition)
            .attach_consumer(&self.notices)
            .map_err(|refused| match refused {
                ConsumerRefused::NotAReplica => Status::NOT_MY_VBUCKET,
                ConsumerRefused::Taken => Status::KEY_EEXISTS,
            })?;
        self.send_controls();
        self.streams[usize::from(partition)] = Some(Box::new(ConsumerStream {
            opaque: self.fresh_opaque(),
            phase: ConsumerPhase::FindingPosition,
            generation: 0,
            buffer: SnapshotBuffer::default(),
            is_buffering: false,
            may_ack: false,
            acked: Seqno::ZERO,
            flags,
            reader: ReaderState::default(),
            must_rewind: false,
            reports: StreamReports::default(),
            rollback: None,
            controller,
        }));
        self.queue_command(partition, ReplicaAction::Begin, 0, Completion::Nothing);
        Ok(())
    }

    /// Prepares the stream request, once the writer thread has found the replica's position.
    pub(super) fn on_resume_point(&mut self, partition: PartitionId, resume: ResumePoint) {
        let (features, limits) = (self.config.features, self.table.limits);
        if let Some(stream) = self.stream(partition) {
            stream.generation = resume.generation;
            if let Some(request) = resume.repair {
                return self.request_repair(partition, request);
            }
            stream.phase = ConsumerPhase::ReadyToRequest;
            (stream.rollback, stream.reader) = (None, resume.reader_state);
            stream.must_rewind = resume.must_rewind;
            stream.buffer =
                SnapshotBuffer::new(&stream.reader, resume.engine_records, features, limits);
            stream.reports = StreamReports {
                own: Some(Box::new(resume.report)),
                ..StreamReports::default()
            };
        }
        if let Some(name) = resume.default_collection_name {
            self.send_default_collection(name);
        }
        self.request_stream(partition);
    }

    /// Sends the stream request, if it is ready and every control has been answered.
    pub(super) fn request_stream(&mut self, partition: PartitionId) {
        let is_ready = self.unanswered.is_empty();
        let collections = self.config.features.collections;
        let theirs = self.other_default_collection.clone();
        let names = theirs.and_then(|theirs| Some((self.default_collection.clone()?, theirs)));
        let other_name =
            names.map(|(ours, theirs)| StreamFailure::OtherDefaultCollection { ours, theirs });
        let refusal = other_name.or(self.schema_mismatch.clone().map(StreamFailure::Schema));
        let stream = self.stream(partition);
        let Some(stream) =
            stream.filter(|stream| is_ready && stream.phase == ConsumerPhase::ReadyToRequest)
        else {
            return;
        };
        if let Some(cause) = refusal {
            return self.fail_stream(partition, Status::UNKNOWN_COLLECTION, cause);
        }
        stream.phase = ConsumerPhase::Requested;
        let (opaque, flags, reader) = (stream.opaque, stream.flags, stream.reader);
        // Without the purge seqno, an interrupted first copy would start again after any purge.
        let json = match reader.purge_waived_through {
            purged if collections && purged > reader.seqno => {
                format!(r#"{{"purge_seqno":"{purged}"}}"#)
            }
            _ => String::new(),
        };
        let request = StreamRequest {
            flags,
            start: reader.seqno,
            end: Seqno::MAX,
            uuid: reader.uuid,
            snapshot_start: reader.snapshot_start,
            snapshot_end: reader.snapshot_end,
            json: json.as_bytes(),
        };
        self.send_report(partition);
        self.connection
            .request(partition, opaque, Body::StreamRequest(request));
    }

    pub(super) fn stream_with_opaque(
        &mut self,
        opaque: u32,
    ) -> Option<(PartitionId, &mut ConsumerStream)> {
        (0..self.table.count())
            .zip(&mut self.streams)
            .find_map(|(partition, slot)| {
                let stream = slot.as_deref_mut()?;
                (stream.opaque == opaque).then_some((partition, stream))
            })
    }

    pub(super) fn on_stream_reply(&mut self, reply: &DcpResponse<'_>) -> Result<(), Disconnect> {
        let (table, has_reports) = (Arc::clone(&self.table), self.has_reports);
        let Some((partition, stream)) = self.stream_with_opaque(reply.opaque) else {
            // A stream can be closed and replaced before its reply comes.
            let was_issued = (1..=self.last_opaque).contains(&reply.opaque);
            return was_issued.then_some(()).ok_or(Disconnect::Protocol(
                "it answered a stream request that was never sent",
            ));
        };
        let source = stream.reports.source.clone();
        let lacks_report = has_reports && source.is_none();
        match (stream.phase, reply.body) {
            (
                ConsumerPhase::Requested,
                ResponseBody::FailoverLog(_) | ResponseBody::Rollback(_),
            ) if lacks_report => {
                return Err(Disconnect::Protocol(
                    "it answered a stream request without its report",
                ));
            }
            (ConsumerPhase::Stopped, ResponseBody::FailoverLog(_)) => {}
            (ConsumerPhase::Stopped, _) => self.streams[usize::from(partition)] = None,
            (ConsumerPhase::Requested, ResponseBody::FailoverLog(_)) if stream.must_rewind => {
                self.close_and_roll_back(partition, Seqno::ZERO, RollbackCause::Diverged);
            }
            (ConsumerPhase::Requested, ResponseBody::FailoverLog(_))
                if table.replication(partition).has_stale_keys() =>
            {
                // The acceptance shows that the source has all of the replica's history.
                let bound = stream.reader.snapshot_start;
                self.close_and_roll_back(partition, bound, RollbackCause::StaleKeys);
            }
            (ConsumerPhase::Requested, ResponseBody::FailoverLog(log)) => {
                let log = FailoverLog::from_branches(log.iter());
                let log = log.ok_or(Disconnect::Protocol(
                    "its failover log is out of order, or has a zero uuid",
                ))?;
                stream.phase = ConsumerPhase::Receiving;
                let controller = stream.controller.take();
                let adopt = ReplicaAction::Adopt(Box::new(AcceptedStream {
                    failover: log,
                    source: source.map(|source| *source),
                    is_takeover: stream.flags.contains(StreamFlags::TAKEOVER),
                }));
                self.queue_command(partition, adopt, 0, Completion::Started(controller));
                self.adopt_subscribers(partition);
            }
            (ConsumerPhase::Requested, ResponseBody::Rollback(bound))
                if bound < stream.reader.seqno =>
            {
                self.roll_back(partition, bound, RollbackCause::Diverged);
            }
            // A rollback that would not move the replica is a refusal too, or it would repeat.
            (ConsumerPhase::Requested, _) => {
                stream.phase = ConsumerPhase::ReadyToRequest;
                let cause = stream.reports.explain(reply.status, has_reports);
                self.fail_stream(partition, reply.status, cause);
            }
            _ => return Err(Disconnect::Protocol("it answered a stream request twice")),
        }
        Ok(())
    }

    pub(super) fn close(&mut self, partition: PartitionId) -> Result<(), Status> {
        let missing = no_stream_status(self.v7_statuses);
        let phase = self.stream(partition).ok_or(missing)?.phase;
        self.stop(partition, Status::KEY_ENOENT);
        // The producer has no stream, so no end will come.
        if matches!(
            phase,
            ConsumerPhase::FindingPosition
                | ConsumerPhase::Repairing
                | ConsumerPhase::ReadyToRequest
        ) {
            self.streams[usize::from(partition)] = None;
        }
        Ok(())
    }

    /// Fails a stream for a reason other than a bad message from the producer.
    pub(super) fn fail_stream(
        &mut self,
        partition: PartitionId,
        status: Status,
        cause: StreamFailure,
    ) {
        let Some(&mut ConsumerStream { opaque, phase, .. }) = self.stream(partition) else {
            return;
        };
        self.stop(partition, status);
        match phase {
            // Refusing a mutation is the only way to make the producer end a stream.
            ConsumerPhase::Requested | ConsumerPhase::Receiving => {
                self.connection.reply(Opcode::MUTATION, status, opaque)
            }
            ConsumerPhase::FindingPosition
            | ConsumerPhase::Repairing
            | ConsumerPhase::ReadyToRequest
            | ConsumerPhase::Stopped => self.streams[usize::from(partition)] = None,
        }
        self.connection
            .emit(ConsumerEvent::StreamFailed { partition, cause });
    }

    /// Stops a stream. The whole snapshots that it has accepted are still applied, and nothing else
    /// is. A controller that still waits for the stream is sent `status`.
    pub(super) fn stop(&mut self, partition: PartitionId, status: Status) {
        let Some(stream) = self.stream(partition).filter(|stream| stream.is_live()) else {
            return;
        };
        stream.phase = ConsumerPhase::Stopped;
        let (credit, controller) = (stream.buffer.stop(), stream.controller.take());
        self.window.release(credit);
        self.queue_flushed(partition);
        self.table
            .replication(partition)
            .detach_consumer(&self.notices);
        if let Some(controller) = controller {
            self.connection
                .reply(Opcode::ADD_STREAM, status, controller);
        }
    }

    /// Sends a seqno ack if one is due, or fails the stream if the partition has dismissed this consumer or
    /// has keys to fetch again.
    pub(super) fn acknowledge(&mut self, partition: PartitionId) {
        let stream = self
            .streams
            .get_mut(usize::from(partition))
            .and_then(Option::as_mut);
        let Some(stream) = stream.filter(|stream| stream.is_live()) else {
            return;
        };
        let replication = self.table.replication(partition);
        match replication.seqno_to_ack(&self.notices) {
            Some(_) if stream.may_ack && replication.has_stale_keys() => {
                self.fail_stream(partition, Status::ETMPFAIL, StreamFailure::StaleKeys)
            }
            Some(prepared) if stream.may_ack && prepared > stream.acked => {
                stream.acked = prepared;
                self.connection
                    .request(partition, stream.opaque, Body::SeqnoAck(prepared));
            }
            Some(_) => {}
            None => self.fail_stream(
                partition,
                Status::NOT_MY_VBUCKET,
                StreamFailure::NotAReplica,
            ),
        }
    }
}
