//! How a copy of a partition describes itself.

use super::role::Role;
use super::state::{Membership, Origin, PartitionState};
use crate::change::Seqno;

/// One copy of a partition at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Drawn at each open, so it tells a copy from its clone, and from itself before a restart.
    pub(crate) instance: u64,
    /// False if it is absent, recovering or fenced.
    pub(crate) is_open: bool,
    pub(crate) state: PartitionState,
    pub(crate) membership: Membership,
    /// Its last consistent seqno.
    pub(crate) high: Seqno,
    /// The last seqno that it sends to replicas. A crash may take the rest before any has it.
    pub(crate) sendable: Seqno,
    /// Its store also holds part of the snapshot after `high`.
    pub(crate) is_partial: bool,
    /// The prepare of the last synchronous write that it has committed.
    pub(crate) committed: Seqno,
    /// Its last open prepare that an earlier active copy wrote, and may have acknowledged.
    pub(crate) inherited: Seqno,
    /// Its last open prepare that it wrote itself before a restart, which may have lost the commit.
    pub(crate) reopened: Seqno,
    /// It has caught up with an active copy since it was opened, so it holds all that it ever
    /// acknowledged. Otherwise a crash or a restore may have taken some of that.
    pub(crate) is_witness: bool,
    pub(crate) stream: Option<SourceStream>,
    /// The replicas that stream from it, and the members of its chain that have. This is not sent.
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
    /// How far the last one that ended had been sent.
    pub(crate) sent: Seqno,
}

impl Report {
    /// The role in which it acts. `None` if it is out of service.
    pub fn role(&self) -> Option<Role> {
        self.is_open.then(|| self.state.acting_role())
    }

    /// The address that it follows, while it is a replica.
    pub fn source(&self) -> Option<&str> {
        (self.membership.source.as_deref()).filter(|_| self.state.role.follows())
    }

    pub(crate) fn is_active(&self) -> bool {
        self.role() == Some(Role::Active)
    }

    pub(crate) fn follows(&self) -> bool {
        self.role().is_some_and(Role::follows)
    }

    /// Whether it holds a state that the partition had, and all that it is known to need.
    pub(crate) fn is_whole(&self) -> bool {
        !self.is_partial && self.high >= self.state.whole_at
    }

    /// Whether it knows how far it must get. If not, its report says nothing of what it once had.
    pub(crate) fn knows_its_end(&self) -> bool {
        self.state.whole_at != PartitionState::UNKNOWN
    }

    /// The last seqno of its history that it has, or knows to exist.
    pub(crate) fn recorded(&self) -> Seqno {
        let needed = Some(self.state.whole_at).filter(|_| self.knows_its_end());
        let held = Seqno(self.high.0.saturating_add(self.is_partial.into()));
        held.max(needed.unwrap_or_default())
    }

    /// The last of its prepares that may have been acknowledged, as far as it has got.
    pub(crate) fn durable_through(&self) -> Seqno {
        self.committed.max(self.inherited).min(self.sendable)
    }

    /// Whether it has neither had a stream nor been written to.
    pub(crate) fn is_new(&self) -> bool {
        self.state.origin == Origin::Created && self.high == Seqno::ZERO
    }

    /// Whether it is active only because it was created so.
    pub(crate) fn is_unused(&self) -> bool {
        let has_no_past = self.state.history_term == 0
            && matches!(self.state.origin, Origin::Created | Origin::Own);
        has_no_past && self.recorded() == Seqno::ZERO && !self.follows()
    }

    /// Whether it is active, with inherited prepares that no topology will ever commit.
    pub(crate) fn has_stranded_prepares(&self) -> bool {
        self.is_active() && self.membership.topology.is_none() && self.inherited > Seqno::ZERO
    }

    /// Whether `name` has a stream from it.
    pub(crate) fn streams_to(&self, name: &str) -> bool {
        (self.replicas.iter()).any(|replica| replica.name == name && replica.streams > 0)
    }

    /// The replicas in an active copy's chain that have no stream, each with the number of seqnos
    /// that it has yet to be sent. All of them count if it has had no stream since the open.
    pub(crate) fn absent_replicas(&self) -> Vec<(String, u64)> {
        let topology = self
            .membership
            .topology
            .as_ref()
            .filter(|_| self.is_active());
        let absent = (topology.map(|topology| topology.replicas()).into_iter())
            .flatten()
            .filter(|name| !self.streams_to(name));
        let lag = |name: &str| {
            let known = self.replicas.iter().find(|replica| replica.name == name);
            (self.high.0).saturating_sub(known.map_or(0, |replica| replica.sent.0))
        };
        absent.map(|name| (name.to_owned(), lag(name))).collect()
    }
}

#[cfg(test)]
impl Report {
    /// A copy of the one history that all of them share.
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
