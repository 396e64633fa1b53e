//! The rollback function, on every history of a few steps.
//!
//! The model knows no uuids. It gives each change an identity, and remembers which changes a
//! reader's position stands on, so it can see for itself whether the reader has diverged.

use super::{FailoverLog, HistoryBounds, Position, ReaderState, rollback_bound};
use crate::change::Seqno;

const STEPS: usize = 7;
const KEYS: usize = 2;

/// The identity of the change that gave each key its value.
type Values = [Option<usize>; KEYS];

#[derive(Clone, Copy, Debug)]
enum Step {
    Put(usize),
    Delete(usize),
    Purge,
    /// A restart or a promotion, which keeps so many changes.
    Branch(usize),
    ReadFromMemory,
    /// One change of a new view.
    ReadFromStore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Change {
    identity: usize,
    key: usize,
    is_put: bool,
}

#[derive(Clone, Debug)]
struct Partition {
    /// The change with seqno one is the first.
    changes: Vec<Change>,
    purged: usize,
    failover: FailoverLog,
}

/// A reader at one moment.
#[derive(Clone, Debug)]
struct Held {
    position: Position,
    values: Values,
    /// The partition's changes through the end of its snapshot, as they were when it read.
    lineage: Vec<Change>,
    /// The fewest changes that a branch has kept since then.
    fewest_kept: usize,
}

#[derive(Clone, Debug)]
struct World {
    partition: Partition,
    /// All that the reader has held and can go back to. The last is what it holds now.
    reader: Vec<Held>,
}

impl Partition {
    fn values(&self) -> Values {
        let mut values = Values::default();
        for change in &self.changes {
            values[change.key] = change.is_put.then_some(change.identity);
        }
        values
    }

    /// The next seqno that a scan gives: a key's newest change, unless it is a purged tombstone.
    fn next_in_view(&self, after: usize) -> Option<usize> {
        (after + 1..=self.changes.len()).find(|&seqno| {
            let (Change { key, is_put, .. }, later) =
                (self.changes[seqno - 1], &self.changes[seqno..]);
            later.iter().all(|change| change.key != key) && (is_put || seqno > self.purged)
        })
    }

    fn answer(&self, claim: &ReaderState) -> Option<usize> {
        let source = HistoryBounds {
            failover: &self.failover,
            high: Seqno(self.changes.len() as u64),
            purged: Seqno(self.purged as u64),
        };
        rollback_bound(claim, source).map(|bound| bound.0 as usize)
    }
}

impl Held {
    fn seqno(&self) -> usize {
        self.position.seqno().0 as usize
    }

    fn shared_with(&self, partition: &Partition) -> usize {
        let pairs = self.lineage.iter().zip(&partition.changes);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// Takes the change at `seqno`, if any, and otherwise the end of the snapshot.
    fn after_reading(&self, partition: &Partition, seqno: Option<usize>, end: usize) -> Self {
        let (mut position, mut values) = (self.position.clone(), self.values);
        if let Some(change) = seqno.map(|seqno| partition.changes[seqno - 1]) {
            values[change.key] = change.is_put.then_some(change.identity);
        }
        position.advance_in_view(Seqno(seqno.unwrap_or(end) as u64), Seqno(end as u64));
        position.move_to_branch(partition.failover.newest_uuid());
        Self {
            position,
            values,
            lineage: partition.changes[..end].to_vec(),
            fewest_kept: usize::MAX,
        }
    }
}

impl World {
    fn new() -> Self {
        Self {
            partition: Partition {
                changes: Vec::new(),
                purged: 0,
                failover: FailoverLog::default().branch(Seqno::ZERO, || u64::MAX),
            },
            reader: vec![Held {
                position: Position::start(0),
                values: Values::default(),
                lineage: Vec::new(),
                fewest_kept: usize::MAX,
            }],
        }
    }

    fn held(&self) -> &Held {
        self.reader.last().expect("zero is never given up")
    }

    /// `None` if the step would do nothing. `identity` is one that no earlier step has had.
    fn after(&self, step: Step, identity: usize) -> Option<Self> {
        let mut world = self.clone();
        let Self { partition, reader } = &mut world;
        match step {
            Step::Put(key) | Step::Delete(key) => {
                let is_put = matches!(step, Step::Put(_));
                (is_put || partition.values()[key].is_some()).then_some(())?;
                partition.changes.push(Change {
                    identity,
                    key,
                    is_put,
                });
            }
            Step::Purge => {
                let last = partition
                    .changes
                    .iter()
                    .rposition(|change| !change.is_put)?;
                partition.purged = Some(last + 1).filter(|&seqno| seqno > partition.purged)?;
            }
            Step::Branch(kept) => {
                partition.changes.truncate(kept);
                partition.purged = partition.purged.min(kept);
                partition.failover =
                    (partition.failover).branch(Seqno(kept as u64), || identity as u64);
                for held in reader {
                    held.fewest_kept = held.fewest_kept.min(kept);
                }
            }
            Step::ReadFromMemory | Step::ReadFromStore => {
                world.apply_commands();
                world.read(step)?;
            }
        }
        Some(world)
    }

    /// Goes back to the newest consistent position that each answer allows, until there is none.
    fn apply_commands(&mut self) {
        while let Some(bound) = self.partition.answer(&self.held().position.claim()) {
            assert!(bound < self.held().seqno(), "it would ask for ever");
            (self.reader).retain(|held| held.position.is_consistent() && held.seqno() <= bound);
        }
    }

    fn read(&mut self, step: Step) -> Option<()> {
        let (held, partition) = (self.held(), &self.partition);
        let (at, high) = (held.seqno(), partition.changes.len());
        let next = match step {
            _ if at == high => return None,
            Step::ReadFromStore => held.after_reading(partition, partition.next_in_view(at), high),
            _ if !held.position.is_consistent() => return None,
            _ => held.after_reading(partition, Some(at + 1), at + 1),
        };
        self.reader.push(next);
        Some(())
    }

    /// Returns the answer that it has checked.
    fn check(&self) -> Result<Option<usize>, &'static str> {
        let (held, partition) = (self.held(), &self.partition);
        let (claim, shared) = (held.position.claim(), held.shared_with(partition));
        let answer = partition.answer(&claim);
        match answer {
            None if shared < held.lineage.len() => return Err("a diverged reader may go on"),
            Some(bound) if bound > shared => return Err("it may keep a change that is lost"),
            _ => {}
        }

        let is_known = |branch: &super::Branch| branch.uuid == claim.uuid;
        let needs_no_tombstone =
            partition.purged as u64 <= claim.seqno.max(claim.purge_waived_through).0;
        if needs_no_tombstone && partition.failover.branches().iter().any(is_known) {
            let is_intact = held.fewest_kept >= held.lineage.len();
            let can_keep = held.fewest_kept.min(claim.snapshot_start.0 as usize);
            if answer.is_some_and(|bound| is_intact || bound < can_keep) {
                return Err("it must give up more than it need");
            }
        }

        // A peer may name the snapshot that it has just finished, or has yet to begin.
        let (zero, beyond) = (Seqno::ZERO, Seqno(claim.seqno.0 + 2));
        let other_forms =
            [(zero, claim.seqno), (claim.seqno, beyond)].map(|(start, end)| ReaderState {
                snapshot_start: start,
                snapshot_end: end,
                ..claim
            });
        let differs = |form| partition.answer(form) != answer;
        if held.position.is_consistent() && other_forms.iter().any(differs) {
            return Err("the same place has two answers");
        }

        let mut world = self.clone();
        world.apply_commands();
        while world.read(Step::ReadFromStore).is_some() {}
        match world.held().values == partition.values() {
            true => Ok(answer),
            false => Err("a reader that obeys ends up different"),
        }
    }
}

/// How many histories had each kind of answer.
#[derive(Debug, Default)]
struct Answers {
    go_on: u64,
    back_to_zero: u64,
    back_part_way: u64,
}

fn explore(world: &World, steps: &mut Vec<Step>, answers: &mut Answers) {
    match world.check() {
        Ok(None) => answers.go_on += 1,
        Ok(Some(0)) => answers.back_to_zero += 1,
        Ok(Some(_)) => answers.back_part_way += 1,
        Err(fault) => panic!("after {steps:?}, {fault}: {world:#?}"),
    }
    if steps.len() == STEPS {
        return;
    }
    let high = world.partition.changes.len();
    // The keys are alike, so the first write may as well be to the first of them.
    let keys = 0..if high == 0 { 1 } else { KEYS };
    let writes = keys.flat_map(|key| [Step::Put(key), Step::Delete(key)]);
    let others = [Step::Purge, Step::ReadFromMemory, Step::ReadFromStore];
    for step in writes.chain(others).chain((0..=high).map(Step::Branch)) {
        steps.push(step);
        if let Some(next) = world.after(step, steps.len()) {
            explore(&next, steps, answers);
        }
        steps.pop();
    }
}

#[test]
fn no_diverged_reader_goes_on_and_every_reader_that_obeys_converges() {
    let mut answers = Answers::default();
    explore(&World::new(), &mut Vec::new(), &mut answers);
    println!("{answers:?}");
    assert!(answers.back_to_zero > 0 && answers.back_part_way > 0);
}
