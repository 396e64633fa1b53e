//! The failover log: the points at which a partition's seqnos may have been reused.
//!
//! The log is saved with the partition's state, and replicas copy it from their source. Branches
//! are kept newest first, their starts never rise along the list, and no uuid is zero.

use crate::change::Seqno;
use crate::encoding::{DecodeError, Fields};
use crate::sync::Arc;

/// Every open starts a branch, so this is how many restarts a saved position outlives.
const MAX_BRANCHES: usize = 1024;

/// One entry of a failover log. A uuid and a seqno together name one history, for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    /// The branch's id, which is random and never zero.
    pub uuid: u64,
    /// The last seqno that this branch shares with the one before it.
    pub start: Seqno,
}

/// A partition's branches, newest first. The log is empty only while the partition does not exist.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FailoverLog(Arc<[Branch]>);

impl FailoverLog {
    pub(crate) fn branches(&self) -> &[Branch] {
        &self.0
    }

    /// Returns zero if there is no branch.
    pub(crate) fn newest_uuid(&self) -> u64 {
        self.0.first().map_or(0, |branch| branch.uuid)
    }

    pub(crate) fn has_branch(&self, uuid: u64) -> bool {
        self.0.iter().any(|branch| branch.uuid == uuid)
    }

    /// Returns the newest branch that starts at or below `high`, or else the oldest. A replica
    /// knows of branches that it has yet to reach, and would drop them if it were promoted.
    pub(crate) fn newest_uuid_by(&self, high: Seqno) -> u64 {
        let begun = self.0.iter().find(|branch| branch.start <= high);
        begun.or(self.0.last()).map_or(0, |branch| branch.uuid)
    }

    /// Returns the branch on which `seqno` was written, which other copies are likeliest to know.
    pub(crate) fn oldest_uuid_with(&self, seqno: Seqno) -> u64 {
        match seqno {
            Seqno::ZERO => 0,
            Seqno(seqno) => self.newest_uuid_by(Seqno(seqno - 1)),
        }
    }

    /// Returns this log with a new branch at `start`. Branches that start above `start` are
    /// dropped, because they no longer describe the data.
    pub(crate) fn branch(&self, start: Seqno, mut random: impl FnMut() -> u64) -> Self {
        let uuid = loop {
            let uuid = random();
            if uuid != 0 && !self.has_branch(uuid) {
                break uuid;
            }
        };
        let start = if self.0.is_empty() {
            Seqno::ZERO
        } else {
            start
        };
        let kept = self.0.iter().filter(|branch| branch.start <= start);
        let branches = [Branch { uuid, start }].into_iter().chain(kept.copied());
        Self(branches.take(MAX_BRANCHES).collect())
    }

    /// Returns the last seqno that branch `uuid` shares with the current history, which ends at
    /// `high`. Returns `None` for an unknown branch.
    pub(crate) fn shared_through(&self, uuid: u64, high: Seqno) -> Option<Seqno> {
        let index = self.0.iter().position(|branch| branch.uuid == uuid)?;
        Some(index.checked_sub(1).map_or(high, |next| self.0[next].start))
    }

    /// Returns the last seqno that the two histories can have in common.
    pub(crate) fn shared_with(&self, other: &Self) -> Seqno {
        let in_both = |branch: &Branch| {
            let ours = self.shared_through(branch.uuid, Seqno::MAX)?;
            Some(ours.min(other.shared_through(branch.uuid, Seqno::MAX)?))
        };
        other.0.iter().find_map(in_both).unwrap_or_default()
    }

    /// Writes the newest branches that fit in `room_bytes`.
    pub(crate) fn encode(&self, room_bytes: usize, bytes: &mut Vec<u8>) {
        for branch in self.0.iter().take(room_bytes / size_of::<[u64; 2]>()) {
            bytes.extend(branch.uuid.to_be_bytes());
            bytes.extend(branch.start.0.to_be_bytes());
        }
    }

    /// Takes all the remaining fields.
    pub(crate) fn decode(fields: &mut Fields<'_>) -> Result<Self, DecodeError> {
        let mut branches = Vec::new();
        while !fields.is_empty() && branches.len() < MAX_BRANCHES {
            let (uuid, start) = (fields.u64()?, fields.seqno()?);
            branches.push(Branch { uuid, start });
        }
        Self::from_branches(branches).ok_or(DecodeError::Damaged("the failover log is impossible"))
    }

    /// Makes a log of the newest `branches`. Returns `None` if no partition could have such a log.
    pub(crate) fn from_branches(branches: impl IntoIterator<Item = Branch>) -> Option<Self> {
        let branches = Vec::from_iter(branches.into_iter().take(MAX_BRANCHES));
        let in_order = branches.is_sorted_by(|newer, older| newer.start >= older.start);
        let named = !branches.is_empty() && branches.iter().all(|branch| branch.uuid != 0);
        (in_order && named).then(|| Self(branches.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(branches: &[(u64, u64)]) -> FailoverLog {
        let add = |log: FailoverLog, &(uuid, start)| log.branch(Seqno(start), || uuid);
        branches.iter().fold(FailoverLog::default(), add)
    }

    fn entries(log: &FailoverLog) -> Vec<(u64, u64)> {
        log.0.iter().map(|b| (b.uuid, b.start.0)).collect()
    }

    #[test]
    fn the_first_branch_covers_adopted_data() {
        assert_eq!(entries(&log_of(&[(1, 500)])), [(1, 0)]);
    }

    #[test]
    fn a_branch_drops_those_above_it() {
        let log = log_of(&[(1, 0), (2, 100), (3, 200), (4, 100)]);
        assert_eq!(entries(&log), [(4, 100), (2, 100), (1, 0)]);
    }

    #[test]
    fn a_uuid_is_never_zero_nor_used_twice() {
        let mut draws = [0, 1, 7].into_iter();
        let log = log_of(&[(1, 0)]).branch(Seqno(5), || draws.next().unwrap());
        assert_eq!(entries(&log), [(7, 5), (1, 0)]);
    }

    #[test]
    fn the_oldest_branches_fall_off() {
        let log = log_of(&(1..=1030).map(|n| (n, n)).collect::<Vec<_>>());
        assert_eq!(log.0.len(), 1024);
        assert_eq!(log.shared_through(6, Seqno(2000)), None);
        assert_eq!(log.shared_through(7, Seqno(2000)), Some(Seqno(8)));
    }
}
