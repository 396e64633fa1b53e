//! The steps that change one copy's role, term or membership, and the checks of each.
//!
//! A step edits the copy's [`Report`], and `partition` then saves the result. `dcp` calls the
//! takeover functions at the end. Steps are sent between nodes, so their serde names are fixed.

use super::codec::MAX_WITNESSES;
use super::error::RoleError;
use super::report::Report;
use super::role::Role;
use super::state::{
    AcceptedLoss, BranchOrigin, MAX_ADDRESS_BYTES, PartitionState, Peer, Promotion,
};
use crate::change::Seqno;
use crate::durability::{MAX_NODE_NAME_BYTES, Topology};

/// The state of a copy when a step was decided on. The step is refused if that has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
pub struct Precondition {
    instance: u64,
    role: Option<Role>,
    term: u64,
    branch: u64,
}

impl Precondition {
    /// Returns the precondition that the copy is still as `report` shows it.
    pub fn of(report: &Report) -> Self {
        Self {
            instance: report.instance,
            role: report.role(),
            term: report.state.term,
            branch: report.state.failover.newest_uuid(),
        }
    }

    pub(super) fn follows(&self) -> bool {
        self.role.is_some_and(Role::follows)
    }

    pub(crate) fn check(&self, report: &Report) -> Result<(), RoleError> {
        require(*self == Self::of(report), RoleError::Changed)
    }
}

/// One change to one copy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "net", serde(rename_all = "snake_case"))]
pub enum RoleStep {
    /// Grants this term. The copy then takes no writes, and no stream of an older term.
    Seal(u64),
    /// Cancels the promotion that has sealed the copy: `Activate` fails until the next seal.
    Overrule,
    /// Makes a copy active in the term that it was sealed for.
    Activate {
        /// The chain that the copy starts with.
        topology: Option<Topology>,
        /// The sealed replicas whose acknowledged writes are all on this copy.
        witnesses: Vec<String>,
        /// Whether the copy becomes active even if it is not whole.
        accepts_loss: bool,
        /// Whether named subscribers may resume, as `election::keeps_names` decides. If not, they
        /// roll back.
        keeps_names: bool,
    },
    /// Makes a copy a replica, or gives a replica another source.
    Follow {
        /// The address of the source. `None` leaves that to the host.
        source: Option<String>,
        /// A copy that is not a replica yet must not have been written to beyond this.
        high: Seqno,
        /// The loss that is accepted, and the source's term, which replaces the copy's own.
        consent: Option<(AcceptedLoss, u64)>,
    },
    /// Stops an active copy that shares no history with the partition's real active copy. The
    /// stopped copy is then not whole, and saves the real one as a peer if its address is known.
    Exclude(Option<Peer>),
    /// Records that another copy has this history through the given seqno.
    Behind(Seqno),
    /// Sets a role without consulting the other copies, as a host's coordinator does.
    SetRole {
        /// The new role.
        role: Role,
        /// Whether the copy becomes active even if it is not whole, or has granted a later term.
        accepts_loss: bool,
    },
    /// Commits the prepares that an active copy with no topology has inherited. The old active copy
    /// may have acknowledged them. This changes no state, and the engine does the rest.
    CommitInherited,
    /// Changes the chain of an active copy.
    SetTopology(Option<Topology>),
    /// Saves the address of another copy.
    AddPeer(Peer),
    /// Makes a copy that is no longer needed a replica with no source, which is not whole.
    Detach,
    /// Resets a detached copy to the state of a new one. The engine removes its data, once it has
    /// handed the host the changes above this seqno, which the active copy lacks.
    Clear(Seqno),
}

/// Returns a random uuid for a new branch.
pub(crate) type UuidSource<'a> = &'a dyn Fn() -> u64;

pub(super) fn require(condition: bool, otherwise: RoleError) -> Result<(), RoleError> {
    condition.then_some(()).ok_or(otherwise)
}

fn check_length(text: &str, max_bytes: usize) -> Result<(), RoleError> {
    let error = || RoleError::Node("a name or an address is empty or too long".to_owned());
    ((1..=max_bytes).contains(&text.len()).then_some(())).ok_or_else(error)
}

impl RoleStep {
    /// Changes the state and the membership in `copy`. After an error the caller must discard both.
    pub(crate) fn apply(self, copy: &mut Report, random: UuidSource<'_>) -> Result<(), RoleError> {
        match self {
            Self::Seal(term) => seal(copy, term)?,
            Self::Overrule => copy.state.is_overruled = true,
            Self::Activate {
                topology,
                mut witnesses,
                accepts_loss,
                keeps_names,
            } => {
                let may_activate = copy.state.is_sealed() && !copy.state.is_overruled;
                require(may_activate, RoleError::Changed)?;
                require(copy.is_whole() || accepts_loss, RoleError::Incomplete)?;
                witnesses.truncate(MAX_WITNESSES);
                (witnesses.iter()).try_for_each(|name| check_length(name, MAX_NODE_NAME_BYTES))?;
                let branch = copy.state.failover.newest_uuid();
                copy.state.promotion = Some(Promotion { branch, witnesses });
                copy.membership.topology = topology;
                activate(copy, copy.state.term, random);
                inherit_names(copy, keeps_names);
            }
            Self::Follow {
                source,
                high,
                consent,
            } => follow(copy, source, high, consent)?,
            Self::Exclude(by) => {
                demote(copy, Role::Dead);
                copy.state.whole_at = PartitionState::UNKNOWN;
                by.map_or(Ok(()), |peer| Self::AddPeer(peer).apply(copy, random))?;
            }
            Self::Behind(seqno) => {
                require(!copy.is_active(), RoleError::Changed)?;
                copy.state.whole_at = copy.state.whole_at.max(seqno);
            }
            Self::SetRole { role, accepts_loss } => match role {
                Role::Active => promote_alone(copy, accepts_loss, random)?,
                _ => demote(copy, role),
            },
            Self::CommitInherited => require(copy.is_active(), RoleError::Changed)?,
            Self::SetTopology(topology) => {
                require(copy.state.role == Role::Active, RoleError::Changed)?;
                if copy.membership.topology != topology {
                    (copy.membership.names).start_topology(copy.state.term, copy.high);
                }
                copy.membership.topology = topology;
            }
            Self::AddPeer(peer) => {
                check_length(&peer.name, MAX_NODE_NAME_BYTES)?;
                check_length(&peer.address, MAX_ADDRESS_BYTES)?;
                copy.membership.add_peer(peer);
            }
            Self::Detach => {
                demote(copy, Role::Replica);
                (copy.membership.source, copy.state.whole_at) = (None, PartitionState::UNKNOWN);
            }
            Self::Clear(_) => {
                require(copy.is_detached(), RoleError::Changed)?;
                (copy.state.origin, copy.membership) = (BranchOrigin::Created, Default::default());
            }
        }
        Ok(())
    }
}

fn seal(copy: &mut Report, term: u64) -> Result<(), RoleError> {
    require(term > copy.state.term, RoleError::Changed)?;
    let role = match copy.state.role.follows() {
        true => Role::Replica,
        false => Role::Dead,
    };
    demote(copy, role);
    (copy.state.term, copy.state.accepted_loss) = (term, None);
    copy.state.is_overruled = false;
    Ok(())
}

/// Gives the copy a role in which it takes no writes. The copy keeps its chain, which shows who may
/// have acknowledged the writes that it holds.
fn demote(copy: &mut Report, role: Role) {
    if role.follows() && copy.is_unused() {
        copy.state.origin = BranchOrigin::Created;
    }
    let state = &mut copy.state;
    (state.role, state.unconfirmed, state.moving_to) = (role, false, None);
}

/// Starts a branch at the copy's last consistent seqno, on which it takes writes in `term`.
pub(super) fn activate(copy: &mut Report, term: u64, random: UuidSource<'_>) {
    copy.state = PartitionState {
        failover: copy.state.failover.branch(copy.high, random),
        term,
        history_term: term,
        promotion: copy.state.promotion.take(),
        ..PartitionState::new(Role::Active)
    };
    copy.membership.source = None;
    // A crash may have come between a change of the names and the save of its version.
    let names = &mut copy.membership.names;
    names.held = names.held.next(term);
}

/// Starts a version of the named subscribers for a copy that has just become active in another's
/// place. Unless they `may_resume`, every name must roll back.
pub(super) fn inherit_names(copy: &mut Report, may_resume: bool) {
    let names = &mut copy.membership.names;
    names.start_topology(copy.state.term, copy.high);
    if !may_resume {
        names.reset_at = copy.state.failover.newest_uuid();
    }
}

/// Makes the copy active, with only the checks that need no reports from the others.
fn promote_alone(
    copy: &mut Report,
    accepts_loss: bool,
    random: UuidSource<'_>,
) -> Result<(), RoleError> {
    if copy.is_active() {
        return Ok(());
    }
    require(copy.is_whole() || accepts_loss, RoleError::Incomplete)?;
    let is_sealed = copy.state.is_sealed();
    require(!is_sealed || accepts_loss, RoleError::Superseded)?;
    // A chain that is headed by another node would let that node's name stand for this one.
    if copy.state.role.follows() || copy.state.origin != BranchOrigin::Own {
        copy.membership.topology = None;
    }
    // A restart keeps its term, so that it cannot outrank a promotion that it does not know of.
    let increment = u64::from(!copy.state.unconfirmed);
    let is_restart = copy.state.unconfirmed && !accepts_loss;
    activate(copy, copy.state.term.saturating_add(increment), random);
    if !is_restart {
        inherit_names(copy, false);
    }
    Ok(())
}

fn follow(
    copy: &mut Report,
    source: Option<String>,
    high: Seqno,
    consent: Option<(AcceptedLoss, u64)>,
) -> Result<(), RoleError> {
    if !copy.follows() {
        require(copy.high <= high || consent.is_some(), RoleError::Changed)?;
        demote(copy, Role::Replica);
    }
    if let Some(source) = source {
        check_length(&source, MAX_ADDRESS_BYTES)?;
        copy.membership.source = Some(source);
        start_following(copy);
    }
    if let Some((consent, term)) = consent {
        let state = &mut copy.state;
        (state.term, state.history_term) = (term, state.history_term.min(term));
        (state.accepted_loss, state.whole_at) = (Some(consent), PartitionState::UNKNOWN);
    }
    Ok(())
}

/// Marks a new replica as not whole as soon as it has a source, before any data has arrived.
pub(crate) fn start_following(copy: &mut Report) {
    if copy.is_new() {
        copy.state.whole_at = PartitionState::UNKNOWN;
    }
}

/// Stops writes on the source of a takeover by `node`. `at_start` is its state when the stream
/// began. The source grants the next term to the destination, unless that is a stock DCP peer,
/// which has no terms.
pub(crate) fn hand_over(
    copy: &mut Report,
    (node, has_terms): (&str, bool),
    at_start: &PartitionState,
) -> Result<(), RoleError> {
    // Of two takeovers that began while the copy was active, the second loses, whatever its name.
    let is_unchanged = copy.state.failover == at_start.failover && copy.state.role == at_start.role;
    let may_hand_over = is_unchanged && copy.state.can_move_to(node);
    require(may_hand_over, RoleError::Changed)?;
    demote(copy, Role::Dead);
    copy.state.moving_to = Some(node.to_owned());
    copy.state.term = copy.state.term.saturating_add(has_terms.into());
    Ok(())
}

/// Makes the destination of a takeover a replica again, unless it is too late for that.
pub(crate) fn cancel_takeover(copy: &mut Report) -> Result<(), RoleError> {
    require(copy.state.role.follows(), RoleError::Changed)?;
    demote(copy, Role::Replica);
    Ok(())
}

/// Makes the source of a takeover active again, once `node` can no longer become active. The new
/// branch also fails a takeover that was about to call [`hand_over`].
pub(crate) fn reactivate_source(
    copy: &mut Report,
    node: &str,
    random: UuidSource<'_>,
) -> Result<(), RoleError> {
    require(copy.state.can_move_to(node), RoleError::Changed)?;
    activate(copy, copy.state.term.saturating_add(1), random);
    Ok(())
}
