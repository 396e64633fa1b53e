//! What a copy of a partition saves about its role, its history and the other copies.
//!
//! `step` and `stream` change these values, `codec` encodes them, and `partition` stores them.

use super::role::Role;
use crate::change::Seqno;
use crate::durability::{NamesState, Topology};
use crate::history::FailoverLog;

/// This is enough for two chains, and for as many other replicas.
pub(super) const MAX_PEERS: usize = 8;
/// This fits a host name, brackets and a port.
pub(crate) const MAX_ADDRESS_BYTES: usize = 262;

/// A copy's role and history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionState {
    pub(crate) role: Role,
    /// The copy restarted as active, and takes no writes until it is confirmed. Never saved.
    pub(crate) unconfirmed: bool,
    /// Another copy has resumed as active since this one was sealed, so the promotion that sealed
    /// this one may not activate it. Never saved, since a restart ends that promotion too.
    pub(crate) is_overruled: bool,
    pub(crate) failover: FailoverLog,
    pub(crate) origin: BranchOrigin,
    /// The highest term that the copy has granted or followed.
    pub(crate) term: u64,
    /// The term of the active copy that the failover log is from. Never above `term`.
    pub(crate) history_term: u64,
    /// The copy is not whole until it reaches this seqno. The value is [`UNKNOWN`](Self::UNKNOWN)
    /// until the source of a new replica has reported its own seqnos.
    pub(crate) whole_at: Seqno,
    /// The node whose takeover made this copy dead. No other node may finish the takeover.
    pub(crate) moving_to: Option<String>,
    pub(crate) accepted_loss: Option<AcceptedLoss>,
    pub(crate) promotion: Option<Promotion>,
}

/// Where a copy's newest branch comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BranchOrigin {
    /// The copy has neither followed a source nor been written to.
    Created,
    /// The copy started the branch while it was active.
    Own,
    /// The copy took the failover log of a source.
    Adopted,
    /// As `Adopted`, but only replicas have ever sent the copy this history. Its node may have lost
    /// files with later writes, which it acknowledged under the same name.
    AdoptedFromReplicas,
}

/// A loss of writes that the operator has accepted. It expires when the next stream starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
pub struct AcceptedLoss {
    /// Only a source with this branch in its failover log may cause the loss.
    pub(crate) branch: u64,
    /// That source must still hold the copy's changes through this seqno.
    pub(crate) keeps: Seqno,
}

/// The last promotion in a history. The old active copy learns from it which writes had no
/// majority.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Promotion {
    /// The branch that the promotion ended.
    pub(crate) branch: u64,
    /// The sealed replicas whose acknowledged writes were all on the promoted copy.
    pub(crate) witnesses: Vec<String>,
}

impl PartitionState {
    pub(crate) const UNKNOWN: Seqno = Seqno::MAX;

    /// Returns the state of a new partition, which has no history yet.
    pub(crate) fn new(role: Role) -> Self {
        Self {
            role,
            unconfirmed: false,
            is_overruled: false,
            failover: FailoverLog::default(),
            origin: match role {
                Role::Active => BranchOrigin::Own,
                _ => BranchOrigin::Created,
            },
            term: 0,
            history_term: 0,
            whole_at: Seqno::ZERO,
            moving_to: None,
            accepted_loss: None,
            promotion: None,
        }
    }

    /// Returns the role in which the copy acts. An unconfirmed copy acts as a dead one.
    pub(crate) fn acting_role(&self) -> Role {
        match self.unconfirmed {
            true => Role::Dead,
            false => self.role,
        }
    }

    /// Whether `node` may start or finish a takeover of this copy.
    pub(crate) fn can_move_to(&self, node: &str) -> bool {
        self.acting_role() == Role::Active || self.moving_to.as_deref() == Some(node)
    }

    /// Whether the copy was active until it learned of a later term.
    pub(crate) fn is_replaced(&self) -> bool {
        !self.role.follows() && self.is_sealed() && self.moving_to.is_none()
    }

    /// Whether the copy was active, and follows now, but has not taken a source's history yet.
    pub(crate) fn follows_with_own_branch(&self) -> bool {
        self.role.follows() && self.origin == BranchOrigin::Own
    }

    /// Whether the copy has granted a term whose history it does not have yet.
    pub(crate) fn is_sealed(&self) -> bool {
        self.term > self.history_term
    }
}

/// A node that has a copy of the partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
pub struct Peer {
    /// The node's name in a topology.
    pub name: String,
    /// The address at which the node can be reached.
    pub address: String,
}

/// What a copy knows of the other copies. A replica gets the chain and the peers from its source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub(crate) topology: Option<Topology>,
    /// The other copies, oldest first.
    pub(crate) peers: Vec<Peer>,
    /// The address that the copy follows, while it is a replica.
    pub(crate) source: Option<String>,
    pub(crate) names: NamesState,
}

impl Membership {
    /// Whether another copy may have been promoted while this one was down.
    pub(crate) fn has_other_copies(&self) -> bool {
        !self.peers.is_empty() || self.topology.as_ref().is_some_and(Topology::has_replicas)
    }

    pub(crate) fn is_in_chain(&self, name: &str) -> bool {
        (self.topology.iter().flat_map(Topology::nodes)).any(|member| member == name)
    }

    pub(crate) fn address_of(&self, name: &str) -> Option<&str> {
        let peer = self.peers.iter().find(|peer| peer.name == name)?;
        Some(&peer.address)
    }

    /// Adds or updates `peer`. A full list drops its oldest peer outside the chain.
    pub(crate) fn add_peer(&mut self, peer: Peer) {
        if let Some(known) = self.peers.iter_mut().find(|known| known.name == peer.name) {
            return *known = peer;
        }
        if self.peers.len() == MAX_PEERS {
            let outsider = (self.peers.iter()).position(|known| !self.is_in_chain(&known.name));
            self.peers.remove(outsider.unwrap_or(0));
        }
        self.peers.push(peer);
    }
}
