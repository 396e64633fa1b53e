//! The report: a copy's description of its own role, history and seqnos.
//!
//! `partition` builds reports, nodes exchange them, and every decision in `cluster` reads them.

use super::role::Role;
use super::state::{BranchOrigin, Membership, PartitionState};
use crate::change::Seqno;
use crate::durability::NamesVersion;

/// One copy of a partition at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// A random id, new at each open. It distinguishes a copy from its clone, and across restarts.
    pub(crate) instance: u64,
    /// False if the copy is absent, recovering or fenced (stopped after a failure).
    pub(crate) is_open: bool,
    pub(crate) state: PartitionState,
    pub(crate) membership: Membership,
    /// The last seqno at which the copy is consistent.
    pub(crate) high: Seqno,
    /// The last seqno that may be sent to replicas. A crash may lose later ones before any is sent.
    pub(crate) sendable: Seqno,
    /// Whether the store also holds part of the snapshot after `high`.
    pub(crate) is_partial: bool,
    /// The prepare seqno of the last synchronous write that the copy has committed.
    pub(crate) committed: Seqno,
    /// The last open prepare that an earlier active copy wrote, and may have acknowledged.
    pub(crate) inherited: Seqno,
    /// The last open prepare that this copy wrote before a restart, which may have lost the commit.
    pub(crate) reopened: Seqno,
    /// Whether the copy has caught up with an active copy since it was opened, and so holds all
    /// that it ever acknowledged. Otherwise a crash or a restore may have lost some of that.
    pub(crate) is_witness: bool,
    pub(crate) stream: Option<SourceStream>,
    /// The replicas that stream from this copy, and the chain members that used to. Never sent.
    pub(crate) replicas: Vec<ReplicaStream>,
}

/// The stream that a replica has from its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceStream {
    /// The source's instance, or zero for a stock DCP source.
    pub(crate) instance: u64,
    pub(crate) is_active: bool,
}

/// What a source knows of one of its replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaStream {
    pub(crate) name: String,
    /// How many streams are open under that name.
    pub(crate) streams: u32,
    /// The last seqno that was sent on the last stream that ended.
    pub(crate) sent: Seqno,
}

impl Report {
    /// Returns the role in which the copy acts, or `None` if it is out of service.
    pub fn role(&self) -> Option<Role> {
        self.is_open.then(|| self.state.acting_role())
    }

    /// Returns the address that the copy follows, while it is a replica.
    pub fn source(&self) -> Option<&str> {
        (self.membership.source.as_deref()).filter(|_| self.state.role.follows())
    }

    pub(crate) fn is_active(&self) -> bool {
        self.role() == Some(Role::Active)
    }

    pub(crate) fn follows(&self) -> bool {
        self.role().is_some_and(Role::follows)
    }

    /// Whether the copy is at a consistent point, and has reached every seqno that it must have.
    pub(crate) fn is_whole(&self) -> bool {
        !self.is_partial && self.high >= self.state.whole_at
    }

    /// Whether the copy knows which seqno makes it whole. If not, its report is no evidence of what
    /// it once had.
    pub(crate) fn knows_whole_at(&self) -> bool {
        self.state.whole_at != PartitionState::UNKNOWN
    }

    /// Returns the last seqno of its history that the copy has, or knows to exist.
    pub(crate) fn known_high(&self) -> Seqno {
        let needed = Some(self.state.whole_at).filter(|_| self.knows_whole_at());
        let held = Seqno(self.high.0.saturating_add(self.is_partial.into()));
        held.max(needed.unwrap_or_default())
    }

    /// Returns the last prepare that may have been acknowledged, but no more than `sendable`.
    pub(crate) fn durable_through(&self) -> Seqno {
        self.committed.max(self.inherited).min(self.sendable)
    }

    /// Whether the copy has neither had a stream nor been written to.
    pub(crate) fn is_new(&self) -> bool {
        self.state.origin == BranchOrigin::Created && self.high == Seqno::ZERO
    }

    /// Whether the copy is a replica that follows nothing, and is no evidence of any write.
    pub(crate) fn is_detached(&self) -> bool {
        self.follows() && self.source().is_none() && !self.knows_whole_at()
    }

    /// Whether the copy is active only because it was created so.
    pub(crate) fn is_unused(&self) -> bool {
        let has_no_past = self.state.history_term == 0
            && matches!(self.state.origin, BranchOrigin::Created | BranchOrigin::Own);
        has_no_past && self.known_high() == Seqno::ZERO && !self.follows()
    }

    /// Whether the copy is active, with inherited prepares and no topology to commit them.
    pub(crate) fn must_commit_inherited(&self) -> bool {
        self.is_active() && self.membership.topology.is_none() && self.inherited > Seqno::ZERO
    }

    /// Returns the version of the named subscribers' places that this copy sends after this report.
    /// A replica gives version zero, since its own source may replace them with older ones at any
    /// time.
    pub(crate) fn sent_names(&self) -> NamesVersion {
        match self.state.role.follows() {
            true => NamesVersion::default(),
            false => self.membership.names.held,
        }
    }

    /// Whether `other` knows of a later version of the named subscribers than this copy holds.
    pub fn lacks_names_of(&self, other: &Self) -> bool {
        other.membership.names.newest() > self.membership.names.held
    }

    /// Whether the replica `name` has a stream from this copy.
    pub(crate) fn streams_to(&self, name: &str) -> bool {
        (self.replicas.iter()).any(|replica| replica.name == name && replica.streams > 0)
    }

    /// Returns the replicas in an active copy's chain that have no stream, each with its number of
    /// unsent seqnos. Every seqno counts for a replica that has had no stream since the open.
    pub(crate) fn absent_replicas(&self) -> Vec<(String, u64)> {
        let topology = (self.membership.topology.iter()).filter(|_| self.is_active());
        let replicas = topology.flat_map(|topology| topology.replicas());
        let absent = replicas.filter(|name| !self.streams_to(name));
        let lag = |name: &str| {
            let known = self.replicas.iter().find(|replica| replica.name == name);
            (self.high.0).saturating_sub(known.map_or(0, |replica| replica.sent.0))
        };
        absent.map(|name| (name.to_owned(), lag(name))).collect()
    }
}

#[cfg(test)]
impl Report {
    /// Returns a report for tests. All samples share one history.
    pub(super) fn sample(role: Role, high: u64) -> Self {
        Self {
            instance: 1,
            is_open: true,
            state: PartitionState {
                failover: crate::history::FailoverLog::default().branch(Seqno::ZERO, || 1),
                ..PartitionState::new(role)
            },
            membership: Membership::default(),
            high: Seqno(high),
            sendable: Seqno(high),
            is_partial: false,
            committed: Seqno(high),
            inherited: Seqno::ZERO,
            reopened: Seqno::ZERO,
            is_witness: false,
            stream: None,
            replicas: Vec::new(),
        }
    }
}
