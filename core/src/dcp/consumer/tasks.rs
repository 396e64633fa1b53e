//! A consumer's orders to the engine's thread, and what it does when each is done.
//!
//! One job is under way at a time, while the next gathers. Credit for a message is due only once
//! the store has it, so a slow store slows the producer, and nothing is ever dropped.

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

#[derive(Debug)]
pub(super) enum Then {
    Nothing,
    /// The stream is under way. Answer the controller's add stream, if this is its opaque.
    Accept(Option<u32>),
    RolledBack(Seqno),
    AnswerMarkers(u32),
    AnswerSetState(Role),
    Ended(StreamEndReason),
}

#[derive(Debug)]
pub(super) struct FollowUp {
    partition: PartitionId,
    opaque: u32,
    credit: u64,
    then: Then,
}

#[derive(Debug)]
pub(super) struct Job {
    receiver: OneshotReceiver<Vec<CommandResult>>,
    follow_ups: Vec<FollowUp>,
}

impl Consumer {
    /// Queues `action` for the stream of `partition`, after all that it has sealed.
    pub(super) fn order(
        &mut self,
        partition: PartitionId,
        action: ReplicaAction,
        credit: u64,
        then: Then,
    ) {
        self.queue_sealed(partition);
        self.queue(partition, action, credit, then);
    }

    fn queue(&mut self, partition: PartitionId, action: ReplicaAction, credit: u64, then: Then) {
        if let Some((opaque, generation)) = self
            .stream(partition)
            .map(|stream| (stream.opaque, stream.generation))
        {
            let order = ReplicaCommand {
                partition,
                generation,
                action,
            };
            self.queued.push((
                order,
                FollowUp {
                    partition,
                    opaque,
                    credit,
                    then,
                },
            ));
        }
    }

    pub(super) fn queue_sealed(&mut self, partition: PartitionId) {
        let sealed = self
            .stream(partition)
            .map(|stream| std::mem::take(&mut stream.intake.sealed));
        for sealed in sealed.into_iter().flatten() {
            self.queue(
                partition,
                sealed.action,
                sealed.credit,
                Then::AnswerMarkers(sealed.answers),
            );
        }
    }

    /// Gives the engine's thread all that is ready.
    pub(super) fn submit(&mut self) {
        let mut gathering = std::mem::take(&mut self.gathering);
        gathering.sort_unstable();
        gathering.dedup();
        let unfinished = |&id: &PartitionId| {
            Some(
                self.streams[usize::from(id)]
                    .as_ref()?
                    .intake
                    .unfinished_bytes(),
            )
        };
        let cannot_wait =
            gathering.iter().filter_map(unfinished).sum::<u64>() >= self.config.partial_bytes();
        gathering.retain(|&partition| {
            let Some(stream) = self.stream(partition) else {
                return false;
            };
            match cannot_wait {
                true => stream.intake.seal_all(),
                false => stream.intake.seal_whole(),
            }
            stream.is_gathering = stream.intake.unfinished_bytes() > 0;
            let is_gathering = stream.is_gathering;
            self.queue_sealed(partition);
            is_gathering
        });
        self.gathering = gathering;
        if !self.queued.is_empty() {
            let (orders, follow_ups) = self.queued.drain(..).unzip();
            let receiver = self
                .table
                .writer_queue
                .submit(|table, store| apply_commands(table, store, orders));
            self.jobs.push_back(Job {
                receiver,
                follow_ups,
            });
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
            let follow_ups = self
                .jobs
                .pop_front()
                .into_iter()
                .flat_map(|job| job.follow_ups);
            for (follow_up, result) in follow_ups.zip(results.ok_or(Disconnect::EngineClosed)?) {
                self.follow_up(follow_up, result);
            }
        }
    }

    fn follow_up(
        &mut self,
        FollowUp {
            partition,
            opaque,
            credit,
            then,
        }: FollowUp,
        result: CommandResult,
    ) {
        self.window.release(credit);
        let status = match &result {
            Ok(_) => Status::SUCCESS,
            Err(CommandFailure::Stale) => Status::NOT_MY_VBUCKET,
            Err(CommandFailure::Refused(_) | CommandFailure::Store(_)) => Status::ETMPFAIL,
        };
        let is_ours = self
            .stream(partition)
            .is_some_and(|stream| stream.opaque == opaque && stream.is_live());
        match then {
            Then::Nothing => {}
            Then::Accept(controller) => {
                if let Some(controller) = controller {
                    let body = if result.is_ok() {
                        ResponseBody::StreamOpaque(opaque)
                    } else {
                        ResponseBody::Empty
                    };
                    self.link
                        .reply_with(Opcode::ADD_STREAM, status, controller, body);
                }
                if result.is_ok() {
                    self.link.emit(ConsumerEvent::StreamStarted { partition });
                }
                // Acks are cumulative, so this one makes up for any that an earlier stream lost.
                if is_ours && result.is_ok() {
                    self.stream(partition)
                        .into_iter()
                        .for_each(|stream| stream.may_ack = true);
                    self.acknowledge(partition);
                }
            }
            Then::RolledBack(bound) if result.is_ok() => self
                .link
                .emit(ConsumerEvent::RollingBack { partition, bound }),
            Then::RolledBack(_) => {}
            Then::AnswerMarkers(count) => {
                (0..count).for_each(|_| self.link.reply(Opcode::SNAPSHOT_MARKER, status, opaque))
            }
            Then::AnswerSetState(role) => {
                self.link.reply(Opcode::SET_VBUCKET_STATE, status, opaque);
                if result.is_ok() {
                    self.link
                        .emit(ConsumerEvent::RoleChanged { partition, role });
                }
            }
            Then::Ended(reason) => self
                .link
                .emit(ConsumerEvent::StreamEnded { partition, reason }),
        }
        match result {
            Ok(Some(resume)) if is_ours => self.on_located(partition, *resume),
            Err(CommandFailure::Stale) if is_ours => {
                self.give_up(partition, status, StreamFailure::NotAReplica)
            }
            Err(CommandFailure::Refused(cause)) if is_ours => {
                self.give_up(partition, status, StreamFailure::Guard(cause))
            }
            Err(CommandFailure::Store(cause)) if is_ours => {
                self.give_up(partition, status, StreamFailure::Store(cause))
            }
            Err(CommandFailure::Store(cause)) => {
                self.link.emit(ConsumerEvent::StreamFailed {
                    partition,
                    cause: StreamFailure::Store(cause),
                });
            }
            Ok(_) | Err(CommandFailure::Stale | CommandFailure::Refused(_)) => {}
        }
    }
}
