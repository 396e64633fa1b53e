//! An exhaustive test of `rollback_bound`, on every history of up to `STEPS` steps.
//!
//! The model does not rely on uuids. It gives each change an identity, and records which changes a
//! reader's position depends on, so it can decide for itself whether the reader has diverged.

use super::{FailoverLog, HistoryBounds, Position, ReaderState, rollback_bound};
use crate::change::Seqno;

const STEPS: usize = 7;
const KEYS: usize = 2;

/// The identity of the change that gave each key its value.
type KeyValues = [Option<usize>; KEYS];

#[derive(Clone, Copy, Debug)]
enum ModelStep {
    Put(usize),
    Delete(usize),
    Purge,
    /// A restart or a promotion, which keeps this many changes.
    Branch(usize),
    ReadFromMemory,
    /// The reader takes one change from a new view.
    ReadFromStore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ModelChange {
    identity: usize,
    key: usize,
    is_put: bool,
}

#[derive(Clone, Debug)]
struct ModelPartition {
    /// The change at index `n` has seqno `n + 1`.
    changes: Vec<ModelChange>,
    purged: usize,
    failover: FailoverLog,
}

/// A reader at one moment.
#[derive(Clone, Debug)]
struct ModelReader {
    position: Position,
    values: KeyValues,
    /// The partition's changes through the end of its snapshot, as they were when it read.
    history: Vec<ModelChange>,
    /// The fewest changes that any `Branch` step has kept since the reader's last read.
    fewest_kept: usize,
}

#[derive(Clone, Debug)]
struct Model {
    partition: ModelPartition,
    /// Every state that the reader can roll back to. The last is its current state.
    reader: Vec<ModelReader>,
}

impl ModelPartition {
    fn values(&self) -> KeyValues {
        let mut values = KeyValues::default();
        for change in &self.changes {
            values[change.key] = change.is_put.then_some(change.identity);
        }
        values
    }

    /// Returns the next seqno of a scan: a key's newest change, unless it is a purged tombstone.
    fn next_in_view(&self, after: usize) -> Option<usize> {
        (after + 1..=self.changes.len()).find(|&seqno| {
            let (ModelChange { key, is_put, .. }, later) =
                (self.changes[seqno - 1], &self.changes[seqno..]);
            later.iter().all(|change| change.key != key) && (is_put || seqno > self.purged)
        })
    }

    fn bound_for(&self, state: &ReaderState) -> Option<usize> {
        let source = HistoryBounds {
            failover: &self.failover,
            high: Seqno(self.changes.len() as u64),
            purged: Seqno(self.purged as u64),
        };
        rollback_bound(state, source).map(|bound| bound.0 as usize)
    }
}

impl ModelReader {
    fn seqno(&self) -> usize {
        self.position.seqno().0 as usize
    }

    fn shared_with(&self, partition: &ModelPartition) -> usize {
        let pairs = self.history.iter().zip(&partition.changes);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// Takes the change at `seqno`, if any, and otherwise the end of the snapshot.
    fn after_reading(&self, partition: &ModelPartition, seqno: Option<usize>, end: usize) -> Self {
        let (mut position, mut values) = (self.position.clone(), self.values);
        if let Some(change) = seqno.map(|seqno| partition.changes[seqno - 1]) {
            values[change.key] = change.is_put.then_some(change.identity);
        }
        position.advance_in_view(Seqno(seqno.unwrap_or(end) as u64), Seqno(end as u64));
        position.move_to_branch(partition.failover.newest_uuid());
        Self {
            position,
            values,
            history: partition.changes[..end].to_vec(),
            fewest_kept: usize::MAX,
        }
    }
}

impl Model {
    fn new() -> Self {
        Self {
            partition: ModelPartition {
                changes: Vec::new(),
                purged: 0,
                failover: FailoverLog::default().branch(Seqno::ZERO, || u64::MAX),
            },
            reader: vec![ModelReader {
                position: Position::start(0),
                values: KeyValues::default(),
                history: Vec::new(),
                fewest_kept: usize::MAX,
            }],
        }
    }

    /// Returns the reader's current state.
    fn held(&self) -> &ModelReader {
        self.reader.last().expect("zero is never given up")
    }

    /// Returns `None` if the step would do nothing. `identity` must differ from every earlier one.
    fn after(&self, step: ModelStep, identity: usize) -> Option<Self> {
        let mut model = self.clone();
        let Self { partition, reader } = &mut model;
        match step {
            ModelStep::Put(key) | ModelStep::Delete(key) => {
                let is_put = matches!(step, ModelStep::Put(_));
                if !is_put && partition.values()[key].is_none() {
                    return None;
                }
                partition.changes.push(ModelChange {
                    identity,
                    key,
                    is_put,
                });
            }
            ModelStep::Purge => {
                let is_delete = |change: &ModelChange| !change.is_put;
                let last = partition.changes.iter().rposition(is_delete)? + 1;
                if last <= partition.purged {
                    return None;
                }
                partition.purged = last;
            }
            ModelStep::Branch(kept) => {
                partition.changes.truncate(kept);
                partition.purged = partition.purged.min(kept);
                partition.failover =
                    (partition.failover).branch(Seqno(kept as u64), || identity as u64);
                for held in reader {
                    held.fewest_kept = held.fewest_kept.min(kept);
                }
            }
            ModelStep::ReadFromMemory | ModelStep::ReadFromStore => {
                model.roll_back();
                model.read(step)?;
            }
        }
        Some(model)
    }

    /// Rolls the reader back to the newest consistent position within each bound, until it can
    /// resume.
    fn roll_back(&mut self) {
        while let Some(bound) = self
            .partition
            .bound_for(&self.held().position.reader_state())
        {
            assert!(
                bound < self.held().seqno(),
                "the reader would roll back for ever"
            );
            (self.reader).retain(|held| held.position.is_consistent() && held.seqno() <= bound);
        }
    }

    fn read(&mut self, step: ModelStep) -> Option<()> {
        let (held, partition) = (self.held(), &self.partition);
        let (at, high) = (held.seqno(), partition.changes.len());
        let next = match step {
            _ if at == high => return None,
            ModelStep::ReadFromStore => {
                held.after_reading(partition, partition.next_in_view(at), high)
            }
            _ if !held.position.is_consistent() => return None,
            _ => held.after_reading(partition, Some(at + 1), at + 1),
        };
        self.reader.push(next);
        Some(())
    }

    /// Checks the reader's rollback bound against the model, and returns the bound.
    fn check(&self) -> Result<Option<usize>, &'static str> {
        let (held, partition) = (self.held(), &self.partition);
        let (state, shared) = (held.position.reader_state(), held.shared_with(partition));
        let answer = partition.bound_for(&state);
        match answer {
            None if shared < held.history.len() => return Err("a diverged reader may resume"),
            Some(bound) if bound > shared => {
                return Err("the reader may keep a change that is lost");
            }
            _ => {}
        }

        let is_known = |branch: &super::Branch| branch.uuid == state.uuid;
        let needs_no_tombstone =
            partition.purged as u64 <= state.seqno.max(state.purge_waived_through).0;
        if needs_no_tombstone && partition.failover.branches().iter().any(is_known) {
            let is_intact = held.fewest_kept >= held.history.len();
            let can_keep = held.fewest_kept.min(state.snapshot_start.0 as usize);
            if answer.is_some_and(|bound| is_intact || bound < can_keep) {
                return Err("the reader rolls back too far");
            }
        }

        // A peer may name the snapshot that it has just finished, or has yet to begin.
        let (zero, beyond) = (Seqno::ZERO, Seqno(state.seqno.0 + 2));
        let other_forms =
            [(zero, state.seqno), (state.seqno, beyond)].map(|(start, end)| ReaderState {
                snapshot_start: start,
                snapshot_end: end,
                ..state
            });
        let differs = |form| partition.bound_for(form) != answer;
        if held.position.is_consistent() && other_forms.iter().any(differs) {
            return Err("the same place has two answers");
        }

        let mut model = self.clone();
        model.roll_back();
        while model.read(ModelStep::ReadFromStore).is_some() {}
        match model.held().values == partition.values() {
            true => Ok(answer),
            false => Err("a reader that rolls back ends up different"),
        }
    }
}

/// How many histories had each kind of rollback.
#[derive(Debug, Default)]
struct RollbackCounts {
    resumed: u64,
    to_zero: u64,
    part_way: u64,
}

fn explore(model: &Model, steps: &mut Vec<ModelStep>, counts: &mut RollbackCounts) {
    match model.check() {
        Ok(None) => counts.resumed += 1,
        Ok(Some(0)) => counts.to_zero += 1,
        Ok(Some(_)) => counts.part_way += 1,
        Err(fault) => panic!("after {steps:?}, {fault}: {model:#?}"),
    }
    if steps.len() == STEPS {
        return;
    }
    let high = model.partition.changes.len();
    // The keys are alike, so the first write may as well be to the first of them.
    let keys = 0..if high == 0 { 1 } else { KEYS };
    let writes = keys.flat_map(|key| [ModelStep::Put(key), ModelStep::Delete(key)]);
    let others = [
        ModelStep::Purge,
        ModelStep::ReadFromMemory,
        ModelStep::ReadFromStore,
    ];
    for step in writes
        .chain(others)
        .chain((0..=high).map(ModelStep::Branch))
    {
        steps.push(step);
        if let Some(next) = model.after(step, steps.len()) {
            explore(&next, steps, counts);
        }
        steps.pop();
    }
}

#[test]
fn no_diverged_reader_resumes_and_every_reader_that_rolls_back_converges() {
    let mut counts = RollbackCounts::default();
    explore(&Model::new(), &mut Vec::new(), &mut counts);
    println!("{counts:?}");
    assert!(counts.to_zero > 0 && counts.part_way > 0);
}
