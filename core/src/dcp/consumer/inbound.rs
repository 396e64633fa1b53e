//! The life of one of a consumer's streams, from its add to its end.

use super::Consumer;
use super::answer::{Answer, Message, Situation, answer, no_stream};
use super::event::{ConsumerEvent, StreamFailure};
use super::intake::{Intake, Refusal};
use super::reports::Reports;
use super::tasks::Then;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::cluster::stream::AcceptedStream;
use crate::dcp::error::Disconnect;
use crate::dcp::wire::{
    Body, DcpRequest, DcpResponse, Frame, Opcode, ResponseBody, Status, StreamFlags, StreamRequest,
    VbucketState,
};
use crate::history::{FailoverLog, ReaderState};
use crate::partition::ConsumerRefused;
use crate::partition::replica::{ReplicaAction, ResumePoint};

/// Past this, an add stream is refused until the engine's thread has caught up.
const MAX_QUEUED_ORDERS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The engine's thread is finding where the replica stands, or taking it back.
    Locating,
    /// The producer has controls to answer first.
    Located,
    Requested,
    Reading,
    /// Kept until its end comes, so that what is still on its way is recognised.
    Dead,
}

#[derive(Debug)]
pub(super) struct Inbound {
    pub(super) opaque: u32,
    state: State,
    pub(super) generation: u64,
    pub(super) intake: Intake,
    /// Whether it is in the consumer's `gathering`.
    pub(super) is_gathering: bool,
    pub(super) may_ack: bool,
    acked: Seqno,
    flags: StreamFlags,
    claim: ReaderState,
    pub(super) reports: Reports,
    /// The opaque of a controller's add stream that has not been answered.
    controller: Option<u32>,
}

impl Inbound {
    pub(super) fn is_live(&self) -> bool {
        self.state != State::Dead
    }

    pub(super) fn is_reading(&self) -> bool {
        self.state == State::Reading
    }
}

impl Consumer {
    pub(super) fn stream(&mut self, partition: PartitionId) -> Option<&mut Inbound> {
        self.streams.get_mut(usize::from(partition))?.as_deref_mut()
    }

    pub(super) fn add(
        &mut self,
        partition: PartitionId,
        flags: StreamFlags,
        controller: Option<u32>,
    ) -> Result<(), Status> {
        // A replica that skipped changes or tombstones would never know what it lacks.
        if !(StreamFlags::TAKEOVER
            | StreamFlags::ACTIVE_ONLY
            | StreamFlags::TO_LATEST
            | StreamFlags::DISK_ONLY)
            .contains(flags)
        {
            return Err(Status::NOT_SUPPORTED);
        }
        if self.queued.len() + self.jobs.len() >= MAX_QUEUED_ORDERS {
            return Err(Status::ETMPFAIL);
        }
        // One that has been dismissed, and has not heard yet, must not pass for this one.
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
        self.send_wishes();
        self.streams[usize::from(partition)] = Some(Box::new(Inbound {
            opaque: self.fresh_opaque(),
            state: State::Locating,
            generation: 0,
            intake: Intake::default(),
            is_gathering: false,
            may_ack: false,
            acked: Seqno::ZERO,
            flags,
            claim: ReaderState::default(),
            reports: Reports::default(),
            controller,
        }));
        self.order(partition, ReplicaAction::Begin, 0, Then::Nothing);
        Ok(())
    }

    pub(super) fn on_located(
        &mut self,
        partition: PartitionId,
        ResumePoint {
            generation,
            reader_state: claim,
            engine_records,
            report,
        }: ResumePoint,
    ) {
        let (features, limits) = (self.config.features, self.table.limits);
        if let Some(stream) = self.stream(partition) {
            (stream.state, stream.generation, stream.claim) = (State::Located, generation, claim);
            stream.intake = Intake::new(&claim, engine_records, features, limits);
            stream.reports = Reports {
                own: Some(Box::new(report)),
                source: None,
            };
        }
        self.request(partition);
    }

    pub(super) fn request(&mut self, partition: PartitionId) {
        let (is_ready, collections) =
            (self.unanswered.is_empty(), self.config.features.collections);
        let Some(stream) = self
            .stream(partition)
            .filter(|stream| is_ready && stream.state == State::Located)
        else {
            return;
        };
        stream.state = State::Requested;
        let (opaque, flags, claim) = (stream.opaque, stream.flags, stream.claim);
        // Without this, a first copy that was cut would start again after any purge.
        let json = match claim.purge_waived_through {
            purged if collections && purged > claim.seqno => {
                format!(r#"{{"purge_seqno":"{purged}"}}"#)
            }
            _ => String::new(),
        };
        let request = StreamRequest {
            flags,
            start: claim.seqno,
            end: Seqno::MAX,
            uuid: claim.uuid,
            snapshot_start: claim.snapshot_start,
            snapshot_end: claim.snapshot_end,
            json: json.as_bytes(),
        };
        self.send_report(partition);
        self.link
            .request(partition, opaque, Body::StreamRequest(request));
    }

    pub(super) fn on_stream_reply(&mut self, reply: &DcpResponse<'_>) -> Result<(), Disconnect> {
        let has_opaque = |&id: &PartitionId| {
            self.streams[usize::from(id)]
                .as_ref()
                .is_some_and(|s| s.opaque == reply.opaque)
        };
        let found = (0..self.table.count()).find(has_opaque);
        let Some((partition, stream)) =
            found.and_then(|id| Some((id, self.streams[usize::from(id)].as_deref_mut()?)))
        else {
            // A stream can be closed and replaced before its reply comes.
            let was_issued = (1..=self.last_opaque).contains(&reply.opaque);
            return was_issued.then_some(()).ok_or(Disconnect::Protocol(
                "it answered a stream request that was never sent",
            ));
        };
        let source = stream.reports.source.clone();
        let lacks_report = self.has_reports && source.is_none();
        match (stream.state, reply.body) {
            (State::Requested, ResponseBody::FailoverLog(_) | ResponseBody::Rollback(_))
                if lacks_report =>
            {
                return Err(Disconnect::Protocol(
                    "it answered a stream request without its report",
                ));
            }
            (State::Dead, ResponseBody::FailoverLog(_)) => {}
            (State::Dead, _) => self.streams[usize::from(partition)] = None,
            (State::Requested, ResponseBody::FailoverLog(log)) => {
                let log = FailoverLog::from_branches(log.iter());
                let log = log.ok_or(Disconnect::Protocol(
                    "its failover log is out of order, or has a zero uuid",
                ))?;
                stream.state = State::Reading;
                let controller = stream.controller.take();
                let adopt = ReplicaAction::Adopt(Box::new(AcceptedStream {
                    failover: log,
                    source: source.map(|source| *source),
                    is_takeover: stream.flags.contains(StreamFlags::TAKEOVER),
                }));
                self.order(partition, adopt, 0, Then::Accept(controller));
            }
            (State::Requested, ResponseBody::Rollback(bound)) if bound < stream.claim.seqno => {
                stream.state = State::Locating;
                let roll_back = ReplicaAction::RollBack { bound, source };
                self.order(partition, roll_back, 0, Then::RolledBack(bound));
            }
            // That includes a rollback which would leave the replica where it is, to ask for ever.
            (State::Requested, _) => {
                stream.state = State::Located;
                let cause = stream.reports.explain(reply.status, self.has_reports);
                self.give_up(partition, reply.status, cause);
            }
            _ => return Err(Disconnect::Protocol("it answered a stream request twice")),
        }
        Ok(())
    }

    pub(super) fn on_stream_message(
        &mut self,
        frame: &Frame<'_>,
        partition: PartitionId,
        message: Message,
    ) -> Result<(), Disconnect> {
        if !self.window.has_room() {
            return Err(Disconnect::Protocol(
                "it sent more than the flow-control window",
            ));
        }
        let credit = u64::from(frame.credit());
        self.window.hold(credit);
        let situation = match self.stream(partition) {
            None => Situation::NoStream,
            Some(stream) if stream.opaque != frame.opaque => Situation::OtherOpaque,
            Some(stream) if !stream.is_live() => Situation::Dead,
            Some(_) => Situation::Live,
        };
        let parsed = DcpRequest::parse(frame, self.config.features.collections)
            .map_err(|invalid| invalid.status);
        let body = parsed.and_then(|request| {
            request
                .stream_id
                .map_or(Ok(request.body), |_| Err(Status::EINVAL))
        });
        let outcome = body.map_err(Refusal::from).and_then(|body| {
            match (answer(situation, message, self.v7_statuses), body) {
                (Answer::Apply, body) => return self.apply(partition, &body, credit),
                (Answer::Remove, Body::StreamEnd(reason)) => {
                    self.stop(partition, Status::KEY_ENOENT);
                    let then = Then::Ended(reason);
                    self.order(partition, ReplicaAction::Confirm, credit, then);
                    self.streams[usize::from(partition)] = None;
                    return Ok(());
                }
                (Answer::Reply(status), _) => self.link.reply(frame.opcode, status, frame.opaque),
                (Answer::Ignore | Answer::Remove, _) => {}
            }
            self.window.release(credit);
            Ok(())
        });
        if let Err(refusal) = outcome {
            self.window.release(credit);
            self.link.reply(frame.opcode, refusal.status, frame.opaque);
            if situation == Situation::Live {
                self.refuse(partition, frame.opcode, refusal);
            }
        }
        Ok(())
    }

    #[inline]
    fn apply(
        &mut self,
        partition: PartitionId,
        body: &Body<'_>,
        credit: u64,
    ) -> Result<(), Refusal> {
        let stream = self.streams[usize::from(partition)]
            .as_mut()
            .filter(|stream| stream.state == State::Reading);
        let stream = stream.ok_or(Status::EINVAL)?;
        if let Body::SetVbucketState(state) = *body {
            let is_due =
                stream.flags.contains(StreamFlags::TAKEOVER) && stream.intake.is_consistent();
            let (name, source) = (self.config.name.clone(), stream.reports.source.clone());
            let (role, action) = match state {
                VbucketState::Pending if is_due => (Role::Pending, ReplicaAction::BecomePending),
                VbucketState::Active if is_due => {
                    (Role::Active, ReplicaAction::BecomeActive { name, source })
                }
                _ => return Err(Status::EINVAL.into()),
            };
            stream.intake.seal_whole();
            self.order(partition, action, credit, Then::AnswerSetState(role));
            return Ok(());
        }
        stream.intake.accept(body, credit, &mut self.scratch)?;
        if !std::mem::replace(&mut stream.is_gathering, true) {
            self.gathering.push(partition);
        }
        Ok(())
    }

    fn refuse(
        &mut self,
        partition: PartitionId,
        opcode: Opcode,
        Refusal {
            status,
            missing_prepare,
        }: Refusal,
    ) {
        tracing::warn!(
            partition,
            ?opcode,
            ?status,
            "a message was refused, so its stream stops"
        );
        let previous_high = self
            .stream(partition)
            .map_or(Seqno::ZERO, |stream| stream.intake.last_seqno());
        self.stop(partition, status);
        if let Some(prepared) = missing_prepare {
            // Otherwise the next stream would start after the prepare too, and fail as this one has.
            let bound = Seqno(prepared.0.saturating_sub(1));
            let refetch = ReplicaAction::Refetch {
                bound,
                previous_high,
            };
            self.order(partition, refetch, 0, Then::Nothing);
            self.submit();
        }
        let cause = StreamFailure::BadMessage { opcode, status };
        self.link
            .emit(ConsumerEvent::StreamFailed { partition, cause });
    }

    pub(super) fn close(&mut self, partition: PartitionId) -> Result<(), Status> {
        let missing = no_stream(self.v7_statuses);
        let state = self.stream(partition).ok_or(missing)?.state;
        self.stop(partition, Status::KEY_ENOENT);
        // The producer has no stream, so no end will come.
        if matches!(state, State::Locating | State::Located) {
            self.streams[usize::from(partition)] = None;
        }
        Ok(())
    }

    /// Ends a stream for a reason that no message of the producer's is to blame for.
    pub(super) fn give_up(&mut self, partition: PartitionId, status: Status, cause: StreamFailure) {
        let Some((opaque, state)) = self
            .stream(partition)
            .map(|stream| (stream.opaque, stream.state))
        else {
            return;
        };
        self.stop(partition, status);
        match state {
            // A refused mutation is the only way that there is to have the producer end a stream.
            State::Requested | State::Reading => self.link.reply(Opcode::MUTATION, status, opaque),
            State::Locating | State::Located | State::Dead => {
                self.streams[usize::from(partition)] = None
            }
        }
        self.link
            .emit(ConsumerEvent::StreamFailed { partition, cause });
    }

    /// The whole snapshots that it has accepted are still applied, and nothing else. A controller
    /// that still waits for the stream is given `status`.
    pub(super) fn stop(&mut self, partition: PartitionId, status: Status) {
        let Some(stream) = self.stream(partition).filter(|stream| stream.is_live()) else {
            return;
        };
        stream.state = State::Dead;
        let (credit, controller) = (stream.intake.stop(), stream.controller.take());
        self.window.release(credit);
        self.queue_sealed(partition);
        self.table
            .replication(partition)
            .detach_consumer(&self.notices);
        if let Some(controller) = controller {
            self.link.reply(Opcode::ADD_STREAM, status, controller);
        }
    }

    /// Sends a seqno ack if one is due, or ends the stream if the partition has dismissed it.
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
            Some(prepared) if stream.may_ack && prepared > stream.acked => {
                stream.acked = prepared;
                self.link
                    .request(partition, stream.opaque, Body::SeqnoAck(prepared));
            }
            Some(_) => {}
            None => self.give_up(
                partition,
                Status::NOT_MY_VBUCKET,
                StreamFailure::NotAReplica,
            ),
        }
    }
}
