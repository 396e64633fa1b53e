//! Submits a consumer's `ReplicaCommand`s to the writer thread, and handles their results. The
//! other files queue commands, and `poll_transmit` calls `poll_jobs`.
//!
//! One job, which is a list of commands, normally runs while the next is queued. A message's *credit* (its
//! bytes in the flow-control window) is released only once the store has the message, so a slow store slows
//! the producer, and nothing is dropped.

use std::task::{Poll, Waker};

use super::Consumer;
use super::event::{ConsumerEvent, StreamFailure};
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::dcp::error::Disconnect;
use crate::dcp::wire::{Opcode, ResponseBody, Status, StreamEndReason};
use crate::partition::replica::{
    CommandFailure, CommandResult, ReplicaAction, ReplicaCommand, apply_commands,
};
use crate::ready::OneshotReceiver;

/// The reply or event that is due when a command completes.
#[derive(Debug)]
pub(super) enum Completion {
    Nothing,
    /// The stream has started. If a controller sent `ADD_STREAM`, this holds the opaque to reply with.
    Started(Option<u32>),
    RolledBack(Seqno),
    AckMarkers(u32),
    AckSetState(Role),
    AckSubscribers,
    Ended(StreamEndReason),
}

/// What the consumer keeps about a command, in order to handle its result.
#[derive(Debug)]
pub(super) struct CommandContext {
    partition: PartitionId,
    opaque: u32,
    credit: u64,
    completion: Completion,
}

/// Commands that have been submitted together. The results come in the same order.
#[derive(Debug)]
pub(super) struct SubmittedJob {
    receiver: OneshotReceiver<Vec<CommandResult>>,
    contexts: Vec<CommandContext>,
}

impl Consumer {
    /// Queues `action` for the stream of `partition`, behind the actions that its snapshot buffer has
    /// flushed.
    pub(super) fn queue_command(
        &mut self,
        partition: PartitionId,
        action: ReplicaAction,
        credit: u64,
        completion: Completion,
    ) {
        self.queue_flushed(partition);
        self.queue(partition, action, credit, completion);
    }

    fn queue(
        &mut self,
        partition: PartitionId,
        action: ReplicaAction,
        credit: u64,
        completion: Completion,
    ) {
        if let Some(stream) = self.stream(partition) {
            let (opaque, generation) = (stream.opaque, stream.generation);
            let command = ReplicaCommand {
                partition,
                generation,
                action,
            };
            let context = CommandContext {
                partition,
                opaque,
                credit,
                completion,
            };
            self.queued.push((command, context));
        }
    }

    pub(super) fn queue_flushed(&mut self, partition: PartitionId) {
        if let Some(stream) = self.stream(partition) {
            for flushed in std::mem::take(&mut stream.buffer.flushed) {
                let completion = Completion::AckMarkers(flushed.marker_acks);
                self.queue(partition, flushed.action, flushed.credit, completion);
            }
        }
    }

    /// Flushes the snapshot buffers, and submits every queued command to the writer thread.
    pub(super) fn submit(&mut self) {
        let mut buffering = std::mem::take(&mut self.buffering);
        buffering.sort_unstable();
        buffering.dedup();
        let unfinished = (buffering.iter())
            .filter_map(|&partition| self.streams[usize::from(partition)].as_ref())
            .map(|stream| stream.buffer.unfinished_bytes());
        let is_over_limit = unfinished.sum::<u64>() >= self.config.partial_bytes();
        buffering.retain(|&partition| {
            let Some(stream) = self.stream(partition) else {
                return false;
            };
            match is_over_limit {
                true => stream.buffer.flush_all(),
                false => stream.buffer.flush_whole(),
            }
            stream.is_buffering = stream.buffer.unfinished_bytes() > 0;
            let is_buffering = stream.is_buffering;
            self.queue_flushed(partition);
            is_buffering
        });
        self.buffering = buffering;
        if !self.queued.is_empty() {
            let (commands, contexts) = self.queued.drain(..).unzip();
            let receiver = self
                .table
                .writer_queue
                .submit(|table, store| apply_commands(table, store, commands));
            self.jobs.push_back(SubmittedJob { receiver, contexts });
        }
    }

    pub(super) fn poll_jobs(&mut self, waker: &Waker) -> Result<(), Disconnect> {
        loop {
            if self.jobs.is_empty() {
                self.submit();
            }
            let Some(Poll::Ready(results)) = self.jobs.front().map(|job| job.receiver.poll(waker))
            else {
                return Ok(());
            };
            let contexts = self.jobs.pop_front().map(|job| job.contexts);
            let results = results.ok_or(Disconnect::EngineClosed)?;
            for (context, result) in contexts.into_iter().flatten().zip(results) {
                self.on_result(context, result);
            }
        }
    }

    fn on_result(&mut self, context: CommandContext, result: CommandResult) {
        let (partition, opaque) = (context.partition, context.opaque);
        self.window.release(context.credit);
        let status = match &result {
            Ok(_) => Status::SUCCESS,
            Err(CommandFailure::Stale) => Status::NOT_MY_VBUCKET,
            Err(CommandFailure::Refused(_) | CommandFailure::Store(_)) => Status::ETMPFAIL,
        };
        // The stream may have been stopped or replaced while the command ran.
        let is_live = self.live_stream(partition, opaque).is_some();
        match context.completion {
            Completion::Started(controller) if result.is_ok() => {
                if let Some(controller) = controller {
                    let body = ResponseBody::StreamOpaque(opaque);
                    self.connection
                        .reply_with(Opcode::ADD_STREAM, status, controller, body);
                }
                self.connection
                    .emit(ConsumerEvent::StreamStarted { partition });
                // Acks are cumulative, so this one makes up for any that an earlier stream lost.
                if let Some(stream) = self.live_stream(partition, opaque) {
                    stream.may_ack = true;
                    self.acknowledge(partition);
                }
            }
            Completion::Started(Some(controller)) => {
                self.connection
                    .reply(Opcode::ADD_STREAM, status, controller)
            }
            Completion::RolledBack(bound) if matches!(&result, Ok(Some(resume)) if resume.repair.is_none()) =>
            {
                self.connection
                    .emit(ConsumerEvent::RollingBack { partition, bound });
            }
            Completion::AckMarkers(count) => {
                for _ in 0..count {
                    self.connection
                        .reply(Opcode::SNAPSHOT_MARKER, status, opaque);
                }
            }
            // After a failure the stream ends, and the producer waits for no answer.
            Completion::AckSubscribers if result.is_ok() => {
                self.on_subscribers_applied(partition, opaque)
            }
            Completion::AckSetState(role) => {
                self.connection
                    .reply(Opcode::SET_VBUCKET_STATE, status, opaque);
                if result.is_ok() {
                    self.connection
                        .emit(ConsumerEvent::RoleChanged { partition, role });
                }
            }
            Completion::Ended(reason) => self
                .connection
                .emit(ConsumerEvent::StreamEnded { partition, reason }),
            Completion::Nothing
            | Completion::AckSubscribers
            | Completion::Started(None)
            | Completion::RolledBack(_) => {}
        }
        let cause = match result {
            Ok(Some(resume)) if is_live => return self.on_resume_point(partition, *resume),
            Ok(_) => return,
            Err(CommandFailure::Stale) => StreamFailure::NotAReplica,
            Err(CommandFailure::Refused(cause)) => StreamFailure::Guard(cause),
            Err(CommandFailure::Store(cause)) => StreamFailure::Store(cause),
        };
        if is_live {
            self.fail_stream(partition, status, cause);
        } else if matches!(cause, StreamFailure::Store(_)) {
            self.connection
                .emit(ConsumerEvent::StreamFailed { partition, cause });
        }
    }
}
