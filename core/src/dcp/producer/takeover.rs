//! The source's side of a takeover.
//!
//! Each stage of sending is an ordinary bounded stream, so it ends at a known seqno however fast
//! the host writes, and no writer is ever throttled. The last is bounded by the high seqno of a
//! partition that is already dead, so nothing can come after it.

use std::time::{Duration, Instant};

use super::Producer;
use super::changes::{Changed, Reason};
use super::event::{ProducerEvent, TakeoverStep};
use crate::change::{PartitionId, Seqno};
use crate::cluster::step::hand_over;
use crate::dcp::wire::{Body, Opcode, StreamEndReason, VbucketState};
use crate::history::Position;
use crate::partition::{Epoch, StateChange};
use crate::sync::Arc;

/// Each round leaves less for the time in which writes are refused. After these, it is not worth
/// chasing the writer any further.
const CATCH_UP_ROUNDS: u32 = 8;
const CATCH_UP_TIME: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Takeover {
    stage: Stage,
    /// Where the last stage of sending ended.
    position: Option<Position>,
    rounds: u32,
    began: Instant,
}

#[derive(Debug)]
enum Stage {
    /// Sending what must come before this state.
    Sending(VbucketState),
    /// Waiting for the answers to its markers.
    Drained(VbucketState),
    Told(VbucketState),
    /// Waiting for the engine's thread to fence the source.
    Fencing,
}

impl Takeover {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            stage: Stage::Sending(VbucketState::Pending),
            position: None,
            rounds: 0,
            began: now,
        }
    }
}

impl Producer {
    fn takeover(&mut self, partition: PartitionId) -> Option<&mut Takeover> {
        self.live(partition)?.takeover.as_mut()
    }

    fn report(&mut self, partition: PartitionId, step: TakeoverStep) {
        tracing::info!(partition, ?step, "a takeover goes on");
        self.link.emit(ProducerEvent::Takeover { partition, step });
    }

    pub(super) fn on_takeover_drained(&mut self, position: Position, now: Instant) {
        let (partition, reached) = (position.partition(), position.seqno());
        let is_behind = reached < self.table.head(partition).high();
        let Some(takeover) = self.takeover(partition) else {
            return;
        };
        let Stage::Sending(state) = takeover.stage else {
            return;
        };
        takeover.position = Some(position);
        takeover.rounds += 1;
        let has_time = takeover.rounds < CATCH_UP_ROUNDS
            && now.saturating_duration_since(takeover.began) < CATCH_UP_TIME;
        if is_behind && has_time && state == VbucketState::Pending {
            return self.send_the_rest(partition, state);
        }
        takeover.stage = Stage::Drained(state);
        self.tell_when_answered(partition);
    }

    fn send_the_rest(&mut self, partition: PartitionId, before: VbucketState) {
        let high = self.table.head(partition).high();
        if let Some(served) = self.live(partition)
            && let Some(takeover) = &mut served.takeover
            && let Some(position) = takeover.position.take()
        {
            (served.terms.end, takeover.stage) = (high, Stage::Sending(before));
            self.read_from(position);
        }
    }

    fn tell_when_answered(&mut self, partition: PartitionId) {
        let (epoch, node) = (self.table.epoch(partition), self.settings.node_name());
        let can_move = epoch.can_move_to(node);
        let Some(served) = self
            .live(partition)
            .filter(|served| served.snapshots.unanswered == 0)
        else {
            return;
        };
        let Some(takeover) = &mut served.takeover else {
            return;
        };
        let Stage::Drained(state) = takeover.stage else {
            return;
        };
        // No stream was listening while the answers were awaited.
        if !can_move
            || !served
                .terms
                .origin
                .as_ref()
                .is_some_and(|origin| epoch.continues(origin))
        {
            return self.end_stream(partition, StreamEndReason::STATE_CHANGED);
        }
        takeover.stage = Stage::Told(state);
        let id = served.id;
        // The destination becomes active in the term that the fenced source has granted it.
        self.update_report(partition);
        self.outbox
            .stage_bare(id, Seqno::ZERO, Body::SetVbucketState(state));
        let step = if state == VbucketState::Active {
            TakeoverStep::ActiveSent
        } else {
            TakeoverStep::PendingSent
        };
        self.report(partition, step);
    }

    /// The peer has accepted a marker or a set-state.
    pub(super) fn on_takeover_ack(&mut self, partition: PartitionId, opcode: Opcode) {
        let Some(served) = self.live(partition) else {
            return;
        };
        if opcode == Opcode::SNAPSHOT_MARKER {
            served.snapshots.unanswered = served.snapshots.unanswered.saturating_sub(1);
            return self.tell_when_answered(partition);
        }
        match (
            served.takeover.as_ref().map(|takeover| &takeover.stage),
            served.terms.origin.clone(),
        ) {
            (Some(Stage::Told(VbucketState::Pending)), Some(origin)) => {
                let reason = Reason::HandOver(served.id.serial);
                let (node, has_terms) = (
                    self.settings.node_name().to_owned(),
                    self.settings.has_reports,
                );
                let fence: StateChange =
                    Box::new(move |copy, _| hand_over(copy, (&node, has_terms), &origin.state));
                self.changes.push(partition, reason, fence);
                if let Some(takeover) = self.takeover(partition) {
                    takeover.stage = Stage::Fencing;
                }
            }
            (Some(Stage::Told(_)), _) => {
                self.report(partition, TakeoverStep::ActiveAnswered);
                self.end_stream(partition, StreamEndReason::OK);
            }
            _ => {}
        }
    }

    pub(super) fn on_fenced(&mut self, partition: PartitionId, serial: u64, dead: Changed) {
        let Some(served) = self
            .live(partition)
            .filter(|served| served.id.serial == serial)
        else {
            return;
        };
        // The host may have undone the move between the fence and this look.
        let is_fenced = |(dead, origin): (&Arc<Epoch>, &Arc<Epoch>)| {
            dead.state.moving_to.is_some() && dead.has_the_history_of(origin)
        };
        if !dead
            .as_ref()
            .zip(served.terms.origin.as_ref())
            .is_some_and(is_fenced)
        {
            tracing::warn!(partition, "the source of a takeover could not be fenced");
            return self.end_stream(partition, StreamEndReason::STATE_CHANGED);
        }
        served.terms.origin = dead;
        self.report(partition, TakeoverStep::SourceFenced);
        self.send_the_rest(partition, VbucketState::Active);
    }
}
