//! What a subscriber has built from one partition's stream. Every batch is checked against the
//! model as it is applied, and a few earlier states are kept for rollbacks.

use std::collections::VecDeque;

use seqfeed::{Batch, PartitionId, Position, Rollback};

use super::filter::Filter;
use super::invariant::check;
use super::model::Model;
use super::state::{Commit, KvState, Version, seqnos_rise};

const SAVES_KEPT: usize = 12;

pub(super) struct ReaderCache {
    pub position: Position,
    state: KvState,
    /// Earlier positions, with the state at each, oldest first.
    saves: VecDeque<(Position, KvState)>,
}

impl ReaderCache {
    pub fn new(partition: PartitionId) -> Self {
        Self {
            position: Position::start(partition),
            state: KvState::default(),
            saves: VecDeque::new(),
        }
    }

    /// Fills the cache from the model, for a subscriber that starts from now.
    pub fn starting_at(position: Position, filter: Filter, model: &Model) -> Self {
        let mut state = model.point(position.uuid(), position.seqno()).state.clone();
        state.versions.retain(|&key, _| filter.passes(key));
        Self {
            position,
            state,
            saves: VecDeque::new(),
        }
    }

    /// Checks and applies a batch, and returns its changes.
    pub fn apply(&mut self, batch: &Batch, filter: Filter, model: &Model) -> Vec<Version> {
        let (from, to) = (&self.position, batch.position());
        let commit = Commit::from(batch);
        let changes = &commit.changes;
        check!(
            Snapshots,
            from.seqno() < to.seqno()
                && seqnos_rise(from.seqno(), changes)
                && changes.iter().all(|change| change.seqno <= to.seqno()),
            "{changes:?} came between {from:?} and {to:?}"
        );
        let saved = Position::from_bytes(&to.to_bytes());
        check!(
            Snapshots,
            saved.as_ref() == Ok(to),
            "{to:?} is saved as {saved:?}"
        );
        for change in changes {
            let is_real = model.has_change(to.uuid(), change) && filter.passes(change.write.key);
            check!(History, is_real, "{change:?} is not on the way to {to:?}");
        }

        if self.saves.len() == SAVES_KEPT {
            self.saves.pop_front();
        }
        let from = std::mem::replace(&mut self.position, to.clone());
        self.saves.push_back((from, self.state.clone()));
        self.state.apply(&commit);
        if batch.is_consistent() {
            self.check_equals(&model.point(to.uuid(), to.seqno()).state, filter);
        }
        commit.changes
    }

    pub fn check_equals(&self, expected: &KvState, filter: Filter) {
        check!(
            Completeness,
            filter.matches(&self.state, expected),
            "a subscriber at {:?} holds {:?}, not {expected:?}",
            self.position,
            self.state
        );
    }

    /// Forgets the last batch, like a subscriber that crashes before saving it.
    pub fn undo(&mut self) {
        let start = (
            Position::start(self.position.partition()),
            KvState::default(),
        );
        (self.position, self.state) = self.saves.pop_back().unwrap_or(start);
    }

    pub fn roll_back(&mut self, rollback: Rollback) {
        let position = &self.position;
        let goes_back = rollback.bound() < position.seqno();
        check!(History, goes_back, "{position:?} got {rollback:?}");
        while !rollback.allows(&self.position) {
            self.undo();
        }
    }
}
