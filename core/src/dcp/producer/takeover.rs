//! The source's side of a takeover. It catches the destination up, asks it to become pending,
//! fences its own copy (makes it dead), sends the last changes, and asks the destination to become
//! active. `stream`, `responses` and the results of `state_changes` move it from stage to stage.
//!
//! Each round of sending is an ordinary bounded stream, so it ends at a known seqno however fast
//! the host writes, and no writer is ever throttled. The last round is bounded by the high seqno of
//! a partition that is already dead, so nothing can come after it.

use std::time::{Duration, Instant};

use super::Producer;
use super::event::{ProducerEvent, TakeoverStep};
use super::state_changes::{ChangePurpose, EpochAfterChange};
use crate::change::{PartitionId, Seqno};
use crate::cluster::step::hand_over;
use crate::dcp::wire::{Body, Opcode, StreamEndReason, VbucketState};
use crate::history::Position;
use crate::partition::StateChange;

/// Each round leaves less to send while writes are refused. Past either of these limits, the source
/// stops catching the destination up, and goes on to the fence.
const CATCH_UP_ROUNDS: u32 = 8;
const CATCH_UP_TIME: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct TakeoverProgress {
    stage: TakeoverStage,
    /// Where the last round of sending ended.
    position: Option<Position>,
    rounds: u32,
    began: Instant,
}

#[derive(Debug)]
enum TakeoverStage {
    /// The source is sending the changes that must precede a set-state to this state.
    Sending(VbucketState),
    /// The source waits for its markers' acks, and will then send the set-state.
    AwaitingMarkerAcks(VbucketState),
    /// The source waits for the set-state's ack.
    AwaitingSetStateAck(VbucketState),
    /// The source waits for the writer thread to fence its copy.
    Fencing,
}

impl TakeoverProgress {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            stage: TakeoverStage::Sending(VbucketState::Pending),
            position: None,
            rounds: 0,
            began: now,
        }
    }
}

impl Producer {
    pub(super) fn takeover(&mut self, partition: PartitionId) -> Option<&mut TakeoverProgress> {
        self.live_stream(partition)?.takeover.as_mut()
    }

    fn emit_step(&mut self, partition: PartitionId, step: TakeoverStep) {
        tracing::info!(partition, ?step, "a takeover goes on");
        self.connection
            .emit(ProducerEvent::Takeover { partition, step });
    }

    pub(super) fn on_takeover_round_end(&mut self, position: Position, now: Instant) {
        let (partition, reached) = (position.partition(), position.seqno());
        let is_behind = reached < self.table.head(partition).high();
        let Some(takeover) = self.takeover(partition) else {
            return;
        };
        let TakeoverStage::Sending(state) = takeover.stage else {
            return;
        };
        takeover.position = Some(position);
        takeover.rounds += 1;
        let has_time = takeover.rounds < CATCH_UP_ROUNDS
            && now.saturating_duration_since(takeover.began) < CATCH_UP_TIME;
        if is_behind && has_time && state == VbucketState::Pending {
            return self.start_round(partition, state);
        }
        takeover.stage = TakeoverStage::AwaitingMarkerAcks(state);
        self.send_set_state_if_acked(partition);
    }

    fn start_round(&mut self, partition: PartitionId, before: VbucketState) {
        let high = self.table.head(partition).high();
        if let Some(stream) = self.live_stream(partition)
            && let Some(takeover) = &mut stream.takeover
            && let Some(position) = takeover.position.take()
        {
            (stream.options.end, takeover.stage) = (high, TakeoverStage::Sending(before));
            self.read_from(partition.into(), position);
        }
    }

    fn send_set_state_if_acked(&mut self, partition: PartitionId) {
        let (epoch, node) = (self.table.epoch(partition), self.settings.node_name());
        let can_move = epoch.can_move_to(node);
        let stream = self.live_stream(partition);
        let Some(stream) = stream.filter(|stream| stream.snapshots.unanswered == 0) else {
            return;
        };
        let Some(takeover) = &mut stream.takeover else {
            return;
        };
        let TakeoverStage::AwaitingMarkerAcks(state) = takeover.stage else {
            return;
        };
        // The partition may have changed unnoticed, since nothing read it while the acks were due.
        let origin = stream.options.origin.as_ref();
        if !can_move || !origin.is_some_and(|origin| epoch.continues(origin)) {
            return self.end_stream(partition, StreamEndReason::STATE_CHANGED);
        }
        takeover.stage = TakeoverStage::AwaitingSetStateAck(state);
        let id = stream.id;
        // The destination becomes active in the term that the fenced source has granted it.
        self.update_report(partition);
        self.send_subscribers(partition);
        self.outbox
            .stage_bare(id, Seqno::ZERO, Body::SetVbucketState(state));
        let step = match state {
            VbucketState::Active => TakeoverStep::ActiveSent,
            _ => TakeoverStep::PendingSent,
        };
        self.emit_step(partition, step);
    }

    /// Handles the peer's ack of a marker or a set-state.
    pub(super) fn on_takeover_ack(&mut self, partition: PartitionId, opcode: Opcode) {
        let Some(stream) = self.live_stream(partition) else {
            return;
        };
        if opcode == Opcode::SNAPSHOT_MARKER {
            stream.snapshots.unanswered = stream.snapshots.unanswered.saturating_sub(1);
            return self.send_set_state_if_acked(partition);
        }
        let stage = stream.takeover.as_ref().map(|takeover| &takeover.stage);
        match (stage, stream.options.origin.clone()) {
            (Some(TakeoverStage::AwaitingSetStateAck(VbucketState::Pending)), Some(origin)) => {
                let reason = ChangePurpose::HandOver(stream.id.serial);
                let node = self.settings.node_name().to_owned();
                let has_terms = self.settings.has_reports;
                let fence: StateChange =
                    Box::new(move |copy, _| hand_over(copy, (&node, has_terms), &origin.state));
                self.state_changes.push(partition, reason, fence);
                if let Some(takeover) = self.takeover(partition) {
                    takeover.stage = TakeoverStage::Fencing;
                }
            }
            (Some(TakeoverStage::AwaitingSetStateAck(_)), _) => {
                self.emit_step(partition, TakeoverStep::ActiveAnswered);
                self.end_stream(partition, StreamEndReason::OK);
            }
            _ => {}
        }
    }

    pub(super) fn on_fenced(
        &mut self,
        partition: PartitionId,
        serial: u64,
        dead: EpochAfterChange,
    ) {
        let stream = self.live_stream(partition);
        let Some(stream) = stream.filter(|stream| stream.id.serial == serial) else {
            return;
        };
        // The host may have undone the move since the fence.
        let is_fenced = match (&dead, &stream.options.origin) {
            (Some(dead), Some(origin)) => {
                dead.state.moving_to.is_some() && dead.has_the_history_of(origin)
            }
            _ => false,
        };
        if !is_fenced {
            tracing::warn!(partition, "the source of a takeover could not be fenced");
            return self.end_stream(partition, StreamEndReason::STATE_CHANGED);
        }
        stream.options.origin = dead;
        self.emit_step(partition, TakeoverStep::SourceFenced);
        self.start_round(partition, VbucketState::Active);
    }
}
