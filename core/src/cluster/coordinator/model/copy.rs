//! One copy of the partition. Its data is a list of prepares with a synced prefix, and its role and
//! history change only through `step` and `stream`, as they do in `partition`.

use super::shared::{Shared, cached};
use crate::change::Seqno;
use crate::cluster::coordinator::NodeId;
use crate::cluster::stream::{self, AcceptedStream};
use crate::cluster::{BranchOrigin, PartitionState, Precondition, Report, Role, RoleStep, step};
use crate::history::{FailoverLog, HistoryBounds, ReaderState, rollback_bound};

/// A prepare. Its term and its place in the list identify it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Write {
    term: u64,
    /// The commits that precede it. A commit has no seqno here, so it travels with the next write.
    committed: Seqno,
}

#[derive(Clone, Debug)]
pub(super) struct ModelCopy {
    pub(super) node: NodeId,
    pub(super) report: Report,
    pub(super) writes: Vec<Write>,
    pub(super) synced: usize,
    /// What a rollback removed though the source has it, until the copy has synced as much again.
    pub(super) emptied: Vec<Write>,
    /// The term of the active copy that it streams from.
    pub(super) stream: Option<u8>,
}

pub(super) type CopyRef = Shared<ModelCopy>;

/// A step, and the state of the copy that it was decided on.
#[derive(Debug)]
pub(super) struct DecidedStep(pub(super) Precondition, pub(super) RoleStep);

impl DecidedStep {
    pub(super) fn new(copy: CopyRef, step: RoleStep) -> Shared<Self> {
        Shared::new(Self(Precondition::of(&copy.report), step))
    }
}

/// A change to one copy. A `CopyRef` is the source of its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Edit {
    Write,
    SyncThrough(usize),
    CommitThrough(usize),
    CrashKeeping(usize),
    Step(Shared<DecidedStep>),
    RollBack(CopyRef),
    RollBackToZero(CopyRef),
    Adopt(CopyRef),
    AdoptForTakeover(CopyRef),
    Receive(CopyRef),
    UpdateMembership(CopyRef),
    HandOver(NodeId),
    TakeOver(CopyRef),
}

pub(super) fn name(node: NodeId) -> String {
    format!("n{node}")
}

cached! {
    /// Returns the copy after `edit`, or `None` if the edit is refused.
    pub(super) fn edited(copy: CopyRef, edit: Edit) -> Option<CopyRef> {
        let mut copy = ModelCopy::clone(&copy);
        copy.apply(edit)?;
        copy.update_report();
        Some(Shared::new(copy))
    }
}

impl ModelCopy {
    /// Returns a replica that has never had a source.
    pub(super) fn new(node: NodeId) -> CopyRef {
        let mut report = Report::sample(Role::Replica, 0);
        report.instance = u64::from(node) + 1;
        report.state.failover = FailoverLog::default().branch(Seqno::ZERO, || report.instance);
        Shared::new(Self {
            node,
            report,
            writes: Vec::new(),
            synced: 0,
            emptied: Vec::new(),
            stream: None,
        })
    }

    pub(super) fn committed(&self) -> usize {
        self.report.committed.0 as usize
    }

    fn apply(&mut self, edit: Edit) -> Option<()> {
        let (old, node) = (self.report.clone(), self.node);
        let uuid = |term: u64| move || term * 10 + u64::from(node);
        let report = &mut self.report;
        match edit {
            Edit::Write => self.writes.push(Write {
                term: old.state.term,
                committed: old.committed,
            }),
            Edit::Receive(source) => self.writes.push(*source.writes.get(self.writes.len())?),
            Edit::SyncThrough(count) => self.synced = self.synced.max(count),
            Edit::CommitThrough(count) => {
                (report.committed, self.synced) = (Seqno(count as u64), self.synced.max(count));
            }
            Edit::CrashKeeping(count) => {
                report.instance += 10;
                // Even a copy with no peer takes no writes until its node has seen the map.
                report.state.unconfirmed = old.state.role == Role::Active;
                self.reload(count);
            }
            Edit::Step(step) => {
                step.0.check(report).ok()?;
                step.1.clone().apply(report, &uuid(old.state.term)).ok()?;
                let summary = |it: &Report| (it.role(), it.state.term, it.state.accepted_loss);
                if summary(&old) != summary(report) || old.source() != report.source() {
                    self.stream = None;
                }
                if matches!(step.1, RoleStep::Clear(_)) {
                    self.emptied.clear();
                    self.reload(0);
                }
            }
            Edit::RollBack(source) | Edit::RollBackToZero(source) => {
                let bound = bound(&old, &source.report)?;
                let shared = stream::roll_back(report, Some(&source.report), bound).ok()?;
                let shared = self.writes.len().min(shared.0 as usize);
                if shared > self.emptied.len() {
                    self.emptied = self.writes[..shared].to_vec();
                }
                let is_emptied = edit == Edit::RollBackToZero(source);
                self.reload(if is_emptied { 0 } else { bound.0 as usize });
            }
            Edit::Adopt(source) | Edit::AdoptForTakeover(source) => {
                bound(&old, &source.report).is_none().then_some(())?;
                let is_takeover = edit == Edit::AdoptForTakeover(source);
                let accepted = AcceptedStream {
                    failover: source.report.state.failover.clone(),
                    source: Some(source.report.clone()),
                    is_takeover,
                };
                stream::adopt(report, accepted).ok()?;
                if is_takeover {
                    report.state.role = Role::Pending;
                }
                self.stream = Some(source.report.state.history_term as u8);
            }
            Edit::UpdateMembership(source) => {
                stream::update_membership(report, source.report.clone());
                // No decision reads a replica's own topology, so a change of that alone can wait.
                let names = |it: &Report| it.membership.names.newest();
                (report.state != old.state || names(report) != names(&old)).then_some(())?;
            }
            Edit::HandOver(to) => {
                let at_start = PartitionState {
                    role: Role::Active,
                    ..old.state.clone()
                };
                step::hand_over(report, (&name(to), true), &at_start).ok()?;
            }
            Edit::TakeOver(source) => {
                let uuid = uuid(source.report.state.term);
                stream::take_over(report, &name(node), Some(&source.report), true, &uuid).ok()?;
                self.stream = None;
            }
        }
        // The engine saves a state only if it has changed, and syncs the data first.
        if (&old.state, &old.membership) != (&self.report.state, &self.report.membership) {
            self.synced = self.writes.len();
        }
        Some(())
    }

    /// Reads the copy again from a store that has kept `count` writes.
    fn reload(&mut self, count: usize) {
        self.writes.truncate(count);
        (self.synced, self.stream) = (self.writes.len(), None);
        (self.report.committed, self.report.reopened) = (Seqno::ZERO, Seqno(self.synced as u64));
    }

    /// Derives the seqnos of the report from the data, as `Report::read` does.
    fn update_report(&mut self) {
        let (report, high) = (&mut self.report, Seqno(self.writes.len() as u64));
        let carried = self.writes.last().map(|write| write.committed);
        let committed = report.committed.max(carried.unwrap_or_default());
        let if_open = |seqno| {
            if seqno > committed {
                seqno
            } else {
                Seqno::ZERO
            }
        };
        (report.high, report.sendable, report.committed) = (high, high, committed);
        (report.inherited, report.reopened) = match report.state.origin {
            BranchOrigin::Own => {
                let start = report.state.failover.branches()[0].start;
                (if_open(start.min(high)), if_open(report.reopened))
            }
            // Every open prepare is inherited, so `reopened` would add nothing.
            _ => (if_open(high), Seqno::ZERO),
        };
        if self.synced >= self.emptied.len() {
            self.emptied.clear();
        }
    }
}

/// Returns the seqno that `source` has `replica` roll back to, if any.
fn bound(replica: &Report, source: &Report) -> Option<Seqno> {
    let reader = ReaderState {
        uuid: replica.state.failover.oldest_uuid_with(replica.high),
        seqno: replica.high,
        snapshot_start: replica.high,
        snapshot_end: replica.high,
        ..ReaderState::default()
    };
    let history = HistoryBounds {
        failover: &source.state.failover,
        high: source.high,
        purged: Seqno::ZERO,
    };
    rollback_bound(&reader, history)
}
