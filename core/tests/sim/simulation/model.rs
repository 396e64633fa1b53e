//! The reference model: every state that a partition has had, on every branch. The audit appends
//! the commits of active copies, and all copies and readers are compared with the result. Nothing
//! is ever removed.

use std::collections::BTreeMap;
use std::rc::Rc;

use seqfeed::{Branch, Seqno};

use super::invariant::{broken, check};
use super::state::{Commit, KvState, Version};

/// The state at the end of a transaction. Branches that share it hold the same `Rc`.
#[derive(Default)]
pub(super) struct CommitPoint {
    pub state: KvState,
    changes: Vec<Version>,
}

pub(super) struct Model {
    /// Each branch's points from seqno zero on, by uuid.
    branches: BTreeMap<u64, Vec<Rc<CommitPoint>>>,
    /// For each partition, the highest seqno through which any copy may have been purged.
    pub ever_purged: Vec<Seqno>,
}

/// Returns the uuid of the branch of `log` that a copy at `seqno` is on.
pub(super) fn branch_at(log: &[Branch], seqno: Seqno) -> u64 {
    let begun = log.iter().find(|branch| branch.start <= seqno);
    begun.map_or(0, |branch| branch.uuid)
}

/// Returns the seqno at which the next branch of `log` forks from `uuid`, or `high` if none does.
pub(super) fn end_of_branch(log: &[Branch], uuid: u64, high: Seqno) -> Option<Seqno> {
    let place = log.iter().position(|branch| branch.uuid == uuid)?;
    Some(log[..place].last().map_or(high, |next| next.start))
}

impl Model {
    /// Uuid zero stands for the empty history, from which every branch descends.
    pub fn new(partitions: u16) -> Self {
        Self {
            branches: [(0, vec![Rc::default()])].into(),
            ever_purged: vec![Seqno::ZERO; partitions.into()],
        }
    }

    fn points(&self, uuid: u64) -> &[Rc<CommitPoint>] {
        let points = self.branches.get(&uuid);
        points.unwrap_or_else(|| broken!(History, "no node has had the branch {uuid:x}"))
    }

    /// Returns the branch's points at or above `seqno`.
    pub fn points_from(&self, uuid: u64, seqno: Seqno) -> &[Rc<CommitPoint>] {
        let points = self.points(uuid);
        &points[points.partition_point(|point| point.state.high < seqno)..]
    }

    pub fn find(&self, uuid: u64, seqno: Seqno) -> Option<&Rc<CommitPoint>> {
        let next = self.points_from(uuid, seqno).first();
        next.filter(|point| point.state.high == seqno)
    }

    /// Returns the point at a seqno that the engine has reported as consistent, so it must exist.
    pub fn point(&self, uuid: u64, seqno: Seqno) -> &Rc<CommitPoint> {
        self.find(uuid, seqno)
            .unwrap_or_else(|| broken!(Snapshots, "no transaction of {uuid:x} ends at {seqno}"))
    }

    pub fn tip(&self, uuid: u64) -> &Rc<CommitPoint> {
        self.points(uuid).last().expect("it has seqno zero")
    }

    pub fn passes_through(&self, uuid: u64, point: &Rc<CommitPoint>) -> bool {
        self.find(uuid, point.state.high)
            .is_some_and(|ours| Rc::ptr_eq(ours, point))
    }

    pub fn has_change(&self, uuid: u64, version: &Version) -> bool {
        let point = self.points_from(uuid, version.seqno).first();
        point.is_some_and(|point| point.changes.contains(version))
    }

    /// Adds the new branches of a failover log, and checks the known ones.
    pub fn add_branches(&mut self, log: &[Branch]) {
        let mut parent = 0;
        for &Branch { uuid, start } in log.iter().rev() {
            let fork = self.point(parent, start);
            if self.branches.contains_key(&uuid) {
                let matches = self.passes_through(uuid, fork);
                check!(History, matches, "{uuid:x} has another past in {log:x?}");
            } else {
                let shared = self.points(parent).iter();
                let shared = shared.take_while(|point| point.state.high <= start);
                self.branches.insert(uuid, shared.cloned().collect());
            }
            parent = uuid;
        }
    }

    /// Records a transaction that an active copy has committed on top of seqno `after`.
    pub fn append(&mut self, uuid: u64, after: Seqno, commit: Commit) {
        let mut state = self.tip(uuid).state.clone();
        check!(
            History,
            state.high == after && after < commit.high,
            "{uuid:x} is at {}, and was written from {after} to {}",
            state.high,
            commit.high
        );
        state.apply(&commit);
        self.push(uuid, state, commit.changes);
    }

    /// Records that a promotion has made a partial snapshot the first transaction of a branch.
    pub fn append_partial(&mut self, uuid: u64, state: &KvState) {
        let start = self.tip(uuid).state.high;
        let changes = state.versions.values().filter(|v| v.seqno > start);
        self.push(uuid, state.clone(), changes.copied().collect());
    }

    fn push(&mut self, uuid: u64, state: KvState, changes: Vec<Version>) {
        let points = self.branches.entry(uuid).or_default();
        points.push(Rc::new(CommitPoint { state, changes }));
    }
}
