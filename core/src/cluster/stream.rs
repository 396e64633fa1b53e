//! The checks and state changes of a replica's stream: roll back, adopt a history, and take over.
//!
//! `partition` and `dcp` call each function just before the change. `source` is the report that
//! came with the stream, or `None` for a stock DCP source (Couchbase's), which sends none.

use super::compare::{MissingWrites, are_related, held_through, is_loss_accepted, lacks};
use super::error::RoleError;
use super::report::Report;
use super::role::Role;
use super::state::{BranchOrigin, MAX_PEERS, PartitionState, Peer};
use super::step::{UuidSource, activate, inherit_names, require};
use crate::change::Seqno;
use crate::history::FailoverLog;

/// Fails unless `replica` may discard all that `source` lacks, and follow it.
pub(crate) fn check_source(replica: &Report, source: &Report) -> Result<(), RoleError> {
    require(source.is_open, RoleError::SourceBehind)?;
    let is_related = are_related(replica, source);
    let is_stale = is_related && offered_term(source) < replica.state.term;
    require(!is_stale, RoleError::StaleSource)?;
    if is_loss_accepted(source, replica) {
        return Ok(());
    }
    let is_empty = replica.known_high() == Seqno::ZERO;
    require(is_related || is_empty, RoleError::Unrelated)?;
    let lack = lacks(source, replica);
    if !source.is_active() && source.state.moving_to.is_none() {
        require(lack.is_none(), RoleError::SourceBehind)?;
    }
    let has_durable = lack != Some(MissingWrites::Durable);
    require(has_durable, RoleError::DurableWrites)?;
    require(has_replaced(source, replica), RoleError::NotReplaced)
}

/// Returns the term of the source's history, or in a takeover the term granted to the destination.
fn offered_term(source: &Report) -> u64 {
    match source.state.moving_to {
        Some(_) => source.state.term,
        None => source.state.history_term,
    }
}

/// A former active copy discards its own writes only for a source that replicated their branch.
fn has_replaced(source: &Report, replica: &Report) -> bool {
    let branch = replica.state.failover.oldest_uuid_with(replica.high);
    replica.state.origin != BranchOrigin::Own
        || branch == 0
        || source.state.failover.has_branch(branch)
}

/// Returns the term that `source` must grant, if its `replica` shows that it has been replaced.
pub(crate) fn later_term(source: &Report, replica: &Report) -> Option<u64> {
    let is_later = replica.state.term > source.state.term && are_related(source, replica);
    (is_later && !source.state.role.follows()).then_some(replica.state.term)
}

/// Checks that `replica` may roll back to `bound` or lower, and records the seqno that it must then
/// reach again to be whole. Returns the seqno above which its changes are discarded for good.
pub(crate) fn roll_back(
    replica: &mut Report,
    source: Option<&Report>,
    bound: Seqno,
) -> Result<Seqno, RoleError> {
    let (kept, whole_at) = match source {
        Some(source) => {
            check_source(replica, source)?;
            let kept = held_through(source, replica);
            (kept, kept.min(replica.known_high()))
        }
        None => {
            require(!replica.state.is_sealed(), RoleError::StaleSource)?;
            let durable = [replica.committed, replica.inherited, replica.reopened];
            let keeps_durable = durable.iter().all(|&seqno| seqno <= bound);
            require(keeps_durable, RoleError::DurableWrites)?;
            // A rollback to zero may be due to a purge, after which the old changes are still
            // valid.
            match bound {
                Seqno::ZERO => (bound, replica.known_high()),
                _ => (bound, bound),
            }
        }
    };
    mark_incomplete_until(replica, whole_at);
    // A former active copy no longer has all that its readers were given.
    if replica.state.origin == BranchOrigin::Own {
        let names = &mut replica.membership.names;
        names.needed = names.needed.max(names.held.next(0));
    }
    Ok(kept)
}

/// Checks that `replica` may give up some or all of its keys, to fetch them again from a source that
/// has accepted its stream. It is not whole until it has got as far again.
pub(crate) fn refetch(replica: &mut Report, source: Option<&Report>) -> Result<(), RoleError> {
    match source {
        Some(source) => check_source(replica, source)?,
        None => require(!replica.state.is_sealed(), RoleError::StaleSource)?,
    }
    mark_incomplete_until(replica, replica.known_high());
    Ok(())
}

/// Marks `replica` as not whole until it reaches `seqno`. The store may rewind further than it is
/// asked to, and even empty the partition.
pub(crate) fn mark_incomplete_until(replica: &mut Report, seqno: Seqno) {
    replica.state.whole_at = replica.state.whole_at.max(seqno).max(Seqno(1));
}

/// What a source sent when it accepted a stream.
#[derive(Clone, Debug)]
pub(crate) struct AcceptedStream {
    pub(crate) failover: FailoverLog,
    pub(crate) source: Option<Report>,
    pub(crate) is_takeover: bool,
}

/// Makes `replica` adopt the history of the source that has accepted its stream.
pub(crate) fn adopt(replica: &mut Report, accepted: AcceptedStream) -> Result<(), RoleError> {
    let (failover, source) = (accepted.failover, accepted.source);
    let is_from_replicas = source.as_ref().is_some_and(|source| {
        let is_new = replica.state.origin == BranchOrigin::AdoptedFromReplicas
            || !are_related(replica, source);
        is_new && source.follows()
    });
    let whole_at = match source {
        Some(source) => {
            // The report and the failover log were read a moment apart, and may disagree.
            require(source.state.failover == failover, RoleError::Changed)?;
            check_source(replica, &source)?;
            let is_copying =
                replica.high < replica.state.whole_at || !are_related(replica, &source);
            // A replica that is only behind in plain writes can be promoted, and loses those.
            let whole_at = match is_copying {
                true => source.sendable.max(source.state.whole_at),
                false => source.durable_through(),
            };
            adopt_names(replica, &source);
            let state = &mut replica.state;
            if !accepted.is_takeover {
                // Any earlier takeover was interrupted, so the copy is no longer pending.
                state.role = Role::Replica;
            }
            state.history_term = source.state.history_term;
            state.term = match source.state.moving_to {
                Some(_) => state.term.min(source.state.term).max(state.history_term),
                None => state.history_term,
            };
            state.promotion.clone_from(&source.state.promotion);
            take_membership(replica, source);
            whole_at
        }
        None => {
            require(!replica.state.is_sealed(), RoleError::StaleSource)?;
            replica.membership.topology = None;
            match replica.knows_whole_at() {
                // Changes that the new history has dropped can never be replicated again.
                true => (failover.shared_with(&replica.state.failover).max(Seqno(1)))
                    .min(replica.state.whole_at),
                // A stock source reports no high seqno, but it has reached its newest branch.
                false => failover.branches()[0].start,
            }
        }
    };
    replica.state = PartitionState {
        failover,
        origin: match is_from_replicas {
            true => BranchOrigin::AdoptedFromReplicas,
            false => BranchOrigin::Adopted,
        },
        whole_at: Some(whole_at)
            .filter(|&at| at > replica.high)
            .unwrap_or_default(),
        accepted_loss: None,
        ..replica.state.clone()
    };
    Ok(())
}

/// Lowers the version of the replica's names before it takes the source's places, which may be older.
fn adopt_names(replica: &mut Report, source: &Report) {
    let starts_afresh = !are_related(replica, source) || is_loss_accepted(source, replica);
    let names = &mut replica.membership.names;
    if starts_afresh {
        // The node may have confirmed the source's version, and then lost its files.
        (names.held, names.needed) = (Default::default(), source.membership.names.newest());
    }
    names.hold(names.held.min(source.sent_names()));
}

/// Applies a change of the source's chain or peers to `replica`, in the middle of a stream.
pub(crate) fn update_membership(replica: &mut Report, source: Report) {
    if source.state.failover != replica.state.failover {
        return;
    }
    // A new chain does not show who has the writes that were made under the old one.
    if source.membership.topology != replica.membership.topology
        && source.durable_through() > replica.high
    {
        replica.state.whole_at = replica.state.whole_at.max(source.durable_through());
    }
    take_membership(replica, source);
}

fn take_membership(replica: &mut Report, source: Report) {
    let is_related = are_related(replica, &source);
    let membership = &mut replica.membership;
    membership.names.follow(&source.membership.names);
    membership.topology = source.membership.topology;
    let known = std::mem::replace(&mut membership.peers, source.membership.peers);
    // The source does not know the replicas that follow this one, so keep them.
    for peer in known.into_iter().filter(|_| is_related) {
        if membership.address_of(&peer.name).is_none() && membership.peers.len() < MAX_PEERS {
            membership.peers.push(peer);
        }
    }
}

/// Adds the source to the peers in its own report, at the address by which the replica reaches it.
pub(crate) fn add_source_as_peer(source: &mut Report, itself: Peer) {
    source.membership.add_peer(itself);
}

/// Makes the destination `name` of a takeover active, with the term and the chain of its source.
///
/// The copy starts a branch, so that a second takeover from a restored source is another history.
/// `has_saved_names` is whether its store has the places that the source has sent.
pub(crate) fn take_over(
    replica: &mut Report,
    name: &str,
    source: Option<&Report>,
    has_saved_names: bool,
    random: UuidSource<'_>,
) -> Result<(), RoleError> {
    let term = match source {
        Some(source) => {
            let is_granted = source.state.moving_to.as_deref() == Some(name);
            let is_current = source.state.term >= replica.state.term;
            require(is_granted && is_current, RoleError::Changed)?;
            require(lacks(replica, source).is_none(), RoleError::Incomplete)?;
            source.state.term
        }
        None => replica.state.term.saturating_add(1),
    };
    let topology = source.and_then(|source| source.membership.topology.as_ref());
    replica.membership.topology = topology.map(|topology| topology.moved_to(name));
    activate(replica, term, random);
    inherit_names(replica, source.is_some() && has_saved_names);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::state::AcceptedLoss;

    #[test]
    fn an_accepted_loss_covers_no_greater_one() {
        let mut replica = Report::sample(Role::Replica, 9);
        let (branch, keeps) = (1, Seqno(5));
        replica.state.accepted_loss = Some(AcceptedLoss { branch, keeps });
        let check = |high| check_source(&replica, &Report::sample(Role::Replica, high));
        assert_eq!(check(5), Ok(()));
        assert_eq!(check(4), Err(RoleError::SourceBehind));
    }

    #[test]
    fn a_handover_needs_the_sources_grant_and_all_its_changes() {
        let hand_over = |granted_to: Option<&str>, term, high| {
            let mut source = Report::sample(Role::Dead, 9);
            (source.state.moving_to, source.state.term) = (granted_to.map(String::from), 1);
            let mut destination = Report::sample(Role::Pending, high);
            destination.state.term = term;
            take_over(&mut destination, "b", Some(&source), true, &|| 2)
        };
        assert_eq!(hand_over(Some("b"), 0, 9), Ok(()));
        assert_eq!(hand_over(None, 0, 9), Err(RoleError::Changed));
        assert_eq!(hand_over(Some("c"), 0, 9), Err(RoleError::Changed));
        assert_eq!(hand_over(Some("b"), 2, 9), Err(RoleError::Changed));
        assert_eq!(hand_over(Some("b"), 0, 8), Err(RoleError::Incomplete));
    }
}
