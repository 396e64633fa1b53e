//! A subscriber's copy of one partition, which is checked against the model at every batch.

use std::collections::VecDeque;

use seqfeed::{Batch, CollectionChange, PartitionId, Position, Request, Rollback};

use super::Dice;
use super::invariant::check;
use super::model::Model;
use super::state::{COLLECTIONS, Commit, Key, State, Version};

const SAVES_KEPT: usize = 12;

#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    pub collections: Option<&'static [u32]>,
    pub key_prefix: &'static str,
}

impl Filter {
    pub fn draw(dice: &mut Dice<'_>) -> Self {
        let some: [&[u32]; 3] = [&[0], &[COLLECTIONS[0]], &[0, COLLECTIONS[1]]];
        Self {
            collections: dice.one_in(3).then(|| dice.pick(&some)),
            key_prefix: dice.pick(&["", "", "", "a"]),
        }
    }

    pub fn passes(self, key: Key) -> bool {
        self.collections
            .is_none_or(|ids| ids.contains(&key.collection))
            && key.name().starts_with(self.key_prefix)
    }

    pub fn narrow(self, request: Request) -> Request {
        match self.collections {
            Some(ids) => request.collections(ids.iter().copied()),
            None => request,
        }
        .key_prefix(self.key_prefix)
    }

    /// Whether `copy` is all of `truth` that passes, and nothing else.
    pub fn agrees(self, copy: &State, truth: &State) -> bool {
        let passing = truth
            .values()
            .filter(|version| self.passes(version.write.key));
        passing.eq(copy.values())
    }
}

pub(super) struct Mirror {
    pub position: Position,
    state: State,
    /// Earlier positions, with the state at each, oldest first.
    saves: VecDeque<(Position, State)>,
}

impl Mirror {
    pub fn new(partition: PartitionId) -> Self {
        Self {
            position: Position::start(partition),
            state: State::default(),
            saves: VecDeque::new(),
        }
    }

    /// For a subscriber that starts from now, and has got the past some other way.
    pub fn starting_at(position: Position, filter: Filter, model: &Model) -> Self {
        let mut state = model.point(position.uuid(), position.seqno()).state.clone();
        state.versions.retain(|&key, _| filter.passes(key));
        Self {
            position,
            state,
            saves: VecDeque::new(),
        }
    }

    /// Returns the batch's changes.
    pub fn apply(&mut self, batch: &Batch, filter: Filter, model: &Model) -> Vec<Version> {
        let (from, to) = (&self.position, batch.position());
        let changes = Vec::from_iter(batch.changes().map(Version::from));
        let seqnos = changes.iter().map(|version| version.seqno);
        check!(
            Snapshots,
            from.seqno() < to.seqno()
                && [from.seqno()]
                    .into_iter()
                    .chain(seqnos.clone())
                    .is_sorted_by(|a, b| a < b)
                && seqnos.max() <= Some(to.seqno()),
            "{changes:?} came between {from:?} and {to:?}"
        );
        let saved = Position::from_bytes(&to.to_bytes());
        check!(
            Snapshots,
            saved.as_ref() == Ok(to),
            "{to:?} is saved as {saved:?}"
        );
        for change in &changes {
            let is_real = model.has_change(to.uuid(), change) && filter.passes(change.write.key);
            check!(History, is_real, "{change:?} is not on the way to {to:?}");
        }

        if self.saves.len() == SAVES_KEPT {
            self.saves.pop_front();
        }
        let from = std::mem::replace(&mut self.position, to.clone());
        self.saves.push_back((from, self.state.clone()));
        let dropped = batch
            .collection_changes()
            .filter_map(|change| match change {
                CollectionChange::Dropped { id } => Some(id),
                _ => None,
            });
        let commit = Commit {
            changes,
            dropped: dropped.collect(),
            records: Vec::new(),
            high: to.seqno(),
        };
        self.state.apply(&commit);
        if batch.is_consistent() {
            self.check_equals(&model.point(to.uuid(), to.seqno()).state, filter);
        }
        commit.changes
    }

    pub fn check_equals(&self, truth: &State, filter: Filter) {
        check!(
            Completeness,
            filter.agrees(&self.state, truth),
            "a subscriber at {:?} holds {:?}, not {truth:?}",
            self.position,
            self.state
        );
    }

    /// Loses the last batch, as a subscriber does that dies before it has saved it.
    pub fn undo(&mut self) {
        let start = (Position::start(self.position.partition()), State::default());
        (self.position, self.state) = self.saves.pop_back().unwrap_or(start);
    }

    pub fn roll_back(&mut self, rollback: Rollback) {
        let position = &self.position;
        let goes_back = rollback.bound() < position.seqno();
        check!(History, goes_back, "{position:?} was told {rollback:?}");
        while !rollback.allows(&self.position) {
            self.undo();
        }
    }
}
