//! Handles each message of a stream, for `Consumer::on_request`: applies it, ignores it or refuses
//! it, according to the stream that its partition has. `action_for` is the decision table.
//!
//! Every message is credited to flow control exactly once: here if it is not applied, and otherwise
//! in `commands`, once the store has it.

use super::Consumer;
use super::commands::Completion;
use super::event::{ConsumerEvent, StreamFailure};
use super::snapshot_buffer::MessageRefusal;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::dcp::connection::no_stream_status;
use crate::dcp::error::Disconnect;
use crate::dcp::wire::{Body, DcpRequest, Frame, Opcode, Status, StreamFlags, VbucketState};
use crate::partition::replica::ReplicaAction;

/// How a message relates to the stream that the consumer has for its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum StreamMatch {
    NoStream,
    /// The partition has a stream, live or not, but the message is from an earlier one.
    OtherOpaque,
    /// The stream has been closed, or has refused a message, and its end has not arrived.
    Stopped,
    Live,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MessageClass {
    /// A marker, or anything with a seqno.
    Data,
    SetState,
    StreamEnd,
}

impl MessageClass {
    pub(super) fn of(opcode: Opcode) -> Option<Self> {
        match opcode {
            Opcode::SNAPSHOT_MARKER
            | Opcode::MUTATION
            | Opcode::DELETION
            | Opcode::EXPIRATION
            | Opcode::SYSTEM_EVENT
            | Opcode::PREPARE
            | Opcode::COMMIT
            | Opcode::ABORT
            | Opcode::SEQNO_ADVANCED
            | Opcode::OSO_SNAPSHOT => Some(Self::Data),
            Opcode::SET_VBUCKET_STATE => Some(Self::SetState),
            Opcode::STREAM_END => Some(Self::StreamEnd),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MessageAction {
    /// Replies with this status, and changes nothing.
    Reply(Status),
    /// Sends no reply, and changes nothing.
    Ignore,
    /// Removes the stream.
    Remove,
    Apply,
}

fn action_for(matched: StreamMatch, message: MessageClass, v7_statuses: bool) -> MessageAction {
    use MessageClass::{Data, SetState, StreamEnd};
    let stale = if v7_statuses {
        Status::OPAQUE_NO_MATCH
    } else {
        Status::KEY_EEXISTS
    };
    match (matched, message) {
        (StreamMatch::NoStream, Data | SetState | StreamEnd) => {
            MessageAction::Reply(no_stream_status(v7_statuses))
        }
        // KEY_ENOENT would make a producer disconnect in the middle of a takeover.
        (StreamMatch::OtherOpaque, Data | SetState) => MessageAction::Reply(stale),
        // This ends the stream that a takeover has replaced.
        (StreamMatch::OtherOpaque, StreamEnd) => MessageAction::Ignore,
        // A controller closes the consumer's stream first, so more data can be in flight.
        (StreamMatch::Stopped, Data) => MessageAction::Ignore,
        (StreamMatch::Stopped, SetState) => MessageAction::Reply(Status::SUCCESS),
        (StreamMatch::Stopped | StreamMatch::Live, StreamEnd) => MessageAction::Remove,
        (StreamMatch::Live, Data | SetState) => MessageAction::Apply,
    }
}

impl Consumer {
    pub(super) fn on_stream_message(
        &mut self,
        frame: &Frame<'_>,
        partition: PartitionId,
        message: MessageClass,
    ) -> Result<(), Disconnect> {
        if !self.window.has_room() {
            return Err(Disconnect::Protocol(
                "it sent more than the flow-control window",
            ));
        }
        let credit = u64::from(frame.credit());
        self.window.hold(credit);
        let matched = match self.stream(partition) {
            None => StreamMatch::NoStream,
            Some(stream) if stream.opaque != frame.opaque => StreamMatch::OtherOpaque,
            Some(stream) if !stream.is_live() => StreamMatch::Stopped,
            Some(_) => StreamMatch::Live,
        };
        let body = match DcpRequest::parse(frame, self.config.features.collections) {
            Ok(request) if request.stream_id.is_none() => Ok(request.body),
            Ok(_) => Err(Status::EINVAL),
            Err(invalid) => Err(invalid.status),
        };
        let outcome = body.map_err(MessageRefusal::from).and_then(|body| {
            match (action_for(matched, message, self.v7_statuses), body) {
                (MessageAction::Apply, body) => return self.apply(partition, &body, credit),
                (MessageAction::Remove, Body::StreamEnd(reason)) => {
                    self.stop(partition, Status::KEY_ENOENT);
                    let completion = Completion::Ended(reason);
                    self.queue_command(partition, ReplicaAction::Confirm, credit, completion);
                    self.streams[usize::from(partition)] = None;
                    return Ok(());
                }
                (MessageAction::Reply(status), _) => {
                    self.connection.reply(frame.opcode, status, frame.opaque)
                }
                (MessageAction::Ignore | MessageAction::Remove, _) => {}
            }
            self.window.release(credit);
            Ok(())
        });
        if let Err(refusal) = outcome {
            self.window.release(credit);
            self.connection
                .reply(frame.opcode, refusal.status, frame.opaque);
            if matched == StreamMatch::Live {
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
    ) -> Result<(), MessageRefusal> {
        let stream = self.streams[usize::from(partition)]
            .as_mut()
            .filter(|stream| stream.is_receiving());
        let stream = stream.ok_or(Status::EINVAL)?;
        if let Body::SetVbucketState(state) = *body {
            let is_due =
                stream.flags.contains(StreamFlags::TAKEOVER) && stream.buffer.is_consistent();
            let (name, source) = (self.config.name.clone(), stream.reports.source.clone());
            let (role, action) = match state {
                VbucketState::Pending if is_due => (Role::Pending, ReplicaAction::BecomePending),
                VbucketState::Active if is_due => {
                    (Role::Active, ReplicaAction::BecomeActive { name, source })
                }
                _ => return Err(Status::EINVAL.into()),
            };
            stream.buffer.flush_whole();
            self.queue_command(partition, action, credit, Completion::AckSetState(role));
            return Ok(());
        }
        stream
            .buffer
            .accept(body, credit, self.has_transactions, &mut self.inflated)?;
        if !std::mem::replace(&mut stream.is_buffering, true) {
            self.buffering.push(partition);
        }
        Ok(())
    }

    /// Fails a live stream, one of whose messages has been refused.
    fn refuse(&mut self, partition: PartitionId, opcode: Opcode, refusal: MessageRefusal) {
        let status = refusal.status;
        tracing::warn!(
            partition,
            ?opcode,
            ?status,
            "a message was refused, so its stream stops"
        );
        let previous_high = self
            .stream(partition)
            .map_or(Seqno::ZERO, |stream| stream.buffer.last_seqno());
        self.stop(partition, status);
        if let Some(prepared) = refusal.missing_prepare {
            // Without a rollback, the next stream would also start after the prepare, and fail.
            let bound = Seqno(prepared.0.saturating_sub(1));
            let refetch = ReplicaAction::Refetch {
                bound,
                previous_high,
            };
            self.queue_command(partition, refetch, 0, Completion::Nothing);
            self.submit();
        }
        let cause = StreamFailure::BadMessage { opcode, status };
        self.connection
            .emit(ConsumerEvent::StreamFailed { partition, cause });
    }
}
