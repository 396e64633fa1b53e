//! Chooses which copy of a partition becomes active, and plans the steps that the others then take.
//!
//! A promotion calls [`elect`], seals every copy, and calls [`plan_activation`] on their new
//! reports. A restarted active copy needs [`plan_confirmation`]. The callers are in `commands`.

use std::cmp::Reverse;

use super::compare::{are_related, held_through, lacks};
use super::copies::{NodeCopy, PlannedStep};
use super::error::RoleError;
use super::report::Report;
use super::role::Role;
use super::state::BranchOrigin;
use super::step::{RoleStep, require};
use super::stream::check_source;
use crate::durability::Topology;

/// What a promotion must do for one partition.
#[derive(Debug)]
pub(super) enum PromotionPlan {
    /// One of the named nodes is active already, and no other copy contests that.
    AlreadyActive,
    /// Every copy must grant this term. Then [`plan_activation`] decides on their new reports.
    Seal(u64),
}

/// Decides before anything is sealed, so that a promotion which must fail stops no working copy.
pub(super) fn elect(
    copies: &[NodeCopy<'_>],
    accepts_loss: bool,
) -> Result<PromotionPlan, RoleError> {
    let is_uncontested =
        |copy: &&NodeCopy<'_>| copy.report.is_active() && copy.check_may_be_active(copies).is_ok();
    match copies.iter().find(is_uncontested) {
        Some(active) if active.is_named => return Ok(PromotionPlan::AlreadyActive),
        Some(active) if !accepts_loss => {
            return Err(RoleError::ActiveElsewhere(active.name.to_owned()));
        }
        _ => {}
    }
    choose(copies, accepts_loss)?;
    let highest = copies.iter().map(|copy| copy.report.state.term).max();
    Ok(PromotionPlan::Seal(highest.unwrap_or(0).saturating_add(1)))
}

/// Returns the step that makes one of `sealed` active. They must all have granted the same term.
pub(super) fn plan_activation(
    sealed: &[NodeCopy<'_>],
    accepts_loss: bool,
) -> Result<PlannedStep, RoleError> {
    let winner = choose(sealed, accepts_loss)?;
    let is_covered = |copy: &&NodeCopy<'_>| {
        copy.node == winner.node || lacks(winner.report, copy.report).is_none()
    };
    let covered = || sealed.iter().filter(is_covered);
    let known = winner.report.membership.topology.as_ref();
    // A chain without a majority would stop every durable write, and a shorter chain would silently
    // weaken them. So the topology is dropped in that case, and the operator sets a new one.
    let topology = known.map(|topology| topology.moved_to(winner.name));
    let can_follow = |name: &str| covered().any(|copy| copy.name == name);
    let topology = topology.filter(|topology| topology.is_satisfied(true, can_follow));
    let witnesses = covered().filter(|copy| copy.report.is_witness && copy.report.is_whole());
    let mut witnesses = Vec::from_iter(witnesses.map(|copy| copy.name.to_owned()));
    // Only `MAX_WITNESSES` are saved, so the members of the chain go first.
    witnesses.sort_by_key(|name| !winner.report.membership.is_in_chain(name));
    Ok(winner.plan(RoleStep::Activate {
        topology,
        witnesses,
        accepts_loss,
        keeps_names: !accepts_loss
            && keeps_names(winner.report, sealed.iter().map(|copy| copy.report)),
    }))
}

/// Whether `winner` is known to have every named subscriber, and every change that a named reader
/// was given.
///
/// It must lack no change of the `sealed` copies, and enough of those must have reported for
/// [`check_quorum`]. They may include the winner.
pub(super) fn keeps_names<'a>(
    winner: &Report,
    sealed: impl IntoIterator<Item = &'a Report>,
) -> bool {
    let (names, topology) = (&winner.membership.names, &winner.membership.topology);
    // Readers have waited for a majority only since the topology was set.
    let had_majority =
        topology.as_ref().is_some_and(Topology::has_replicas) && winner.high >= names.given_through;
    let was_active = winner.state.origin == BranchOrigin::Own || winner.is_new();
    let is_later = |other: &Report| winner.lacks_names_of(other);
    let mut related = sealed
        .into_iter()
        .filter(|other| are_related(winner, other));
    (was_active || had_majority) && !is_later(winner) && !related.any(is_later)
}

/// Returns the first named copy that is safe to promote, or with `accepts_loss` the best there is.
fn choose<'a>(copies: &[NodeCopy<'a>], accepts_loss: bool) -> Result<NodeCopy<'a>, RoleError> {
    let open = copies.iter().filter(|copy| copy.report.is_open);
    let mut named = Vec::from_iter(open.filter(|copy| copy.is_named));
    // Among equals, the last active copy wins, then the one with the newest names, and then the first.
    named.sort_by_key(|copy| {
        let state = &copy.report.state;
        (
            Reverse(state.history_term),
            state.origin != BranchOrigin::Own,
            Reverse(copy.report.membership.names.held),
        )
    });
    let mut refusals = Vec::new();
    for &candidate in &named {
        match check_candidate(candidate, copies) {
            Ok(()) => return Ok(*candidate),
            Err(RoleError::Behind(name)) if named.iter().any(|copy| copy.name == name) => {}
            Err(error) => refusals.push(error),
        }
    }
    // If nothing else stands in the way, each of the named copies is behind another of them.
    let parted = || RoleError::Parted(named.iter().map(|copy| copy.name.to_owned()).collect());
    let refusal = match refusals.into_iter().next() {
        None if named.is_empty() => RoleError::OutOfService,
        first => first.unwrap_or_else(parted),
    };
    let rank = |copy: &&&NodeCopy<'a>| {
        let report = copy.report;
        (report.is_whole(), report.state.history_term, report.high)
    };
    let best = named.iter().rev().max_by_key(rank).filter(|_| accepts_loss);
    best.map(|copy| **copy).ok_or(refusal)
}

/// Fails unless `candidate` is whole, lacks nothing, and enough of each chain has reported.
fn check_candidate(candidate: &NodeCopy<'_>, copies: &[NodeCopy<'_>]) -> Result<(), RoleError> {
    candidate.check_lacks_nothing(copies)?;
    require(candidate.report.is_whole(), RoleError::Incomplete)?;
    let is_informed = |copy: &&NodeCopy<'_>| {
        let report = copy.report;
        report.is_open && report.knows_whole_at() && are_related(candidate.report, report)
    };
    let informed = || copies.iter().filter(is_informed);
    let reported = |name: &str| {
        informed().any(|copy| {
            copy.name == name && copy.report.state.origin != BranchOrigin::AdoptedFromReplicas
        })
    };
    // Any of the newest chains may be the one that was in force last.
    let term = candidate.report.state.history_term;
    let newest = informed().filter(|copy| copy.report.state.history_term >= term);
    let mut topologies = newest.filter_map(|copy| copy.report.membership.topology.as_ref());
    topologies.try_for_each(|topology| check_quorum(topology, reported))
}

/// Fails if the members of a chain that have not reported make a majority of it by themselves.
fn check_quorum(topology: &Topology, reported: impl Fn(&str) -> bool) -> Result<(), RoleError> {
    let silent = |chain: &[Option<String>]| {
        let silent = chain.iter().flatten().filter(|name| !reported(name));
        let silent = Vec::from_iter(silent.cloned());
        (silent.len() > chain.len() / 2).then_some(silent)
    };
    // A write needs a majority of each chain, so enough reports from one chain suffice.
    match topology.chains().map(silent).collect::<Option<Vec<_>>>() {
        Some(mut silent) => Err(RoleError::TooFewCopies(silent.swap_remove(0))),
        None => Ok(()),
    }
}

/// Returns the steps that let `copy` take writes again after a restart. Its own step is last.
///
/// The copy keeps its term, and needs no other copy to answer. An unreachable copy keeps any
/// durable writes that this one lacks, and stops this one later if it has been promoted.
pub(super) fn plan_confirmation(
    copy: &NodeCopy<'_>,
    copies: &[NodeCopy<'_>],
) -> Result<Vec<PlannedStep>, RoleError> {
    copy.check_may_be_active(copies)?;
    require(copy.report.is_whole(), RoleError::Incomplete)?;
    let is_related = |other: &&NodeCopy<'_>| are_related(copy.report, other.report);
    let related = || copy.others(copies).filter(is_related);
    let (term, mut steps) = (copy.report.state.term, Vec::new());
    // Another restarted copy may have found this one down, and be about to take writes.
    for other in related().filter(|other| other.report.state.unconfirmed) {
        let rival = RoleError::Rival(other.name.to_owned());
        require(other.report.state.term < term, rival)?;
        steps.push(other.plan(RoleStep::Seal(term)));
    }
    // A promotion that found this one down may be about to make a sealed copy active.
    for other in related().filter(|other| other.report.state.is_sealed()) {
        steps.push(other.plan(RoleStep::Overrule));
    }
    steps.push(copy.plan(RoleStep::SetRole {
        role: Role::Active,
        accepts_loss: false,
    }));
    Ok(steps)
}

/// Returns a seal for each active copy of an older term than `own`. A copy that `own` has replaced
/// may have started again while `own` was down.
pub(super) fn plan_sealing_replaced(own: &Report, copies: &[NodeCopy<'_>]) -> Vec<PlannedStep> {
    let term = own.state.term;
    let replaced = copies.iter().filter(|NodeCopy { report, .. }| {
        report.is_active() && report.state.term < term && are_related(own, report)
    });
    replaced
        .map(|copy| copy.plan(RoleStep::Seal(term)))
        .collect()
}

/// Returns the step that makes `copy` follow `active`, unless it would lose writes of its own.
pub(super) fn plan_follow_active(
    copy: &NodeCopy<'_>,
    active: &NodeCopy<'_>,
) -> Option<PlannedStep> {
    let (report, source) = (copy.report, active.report);
    let address = copy.address_of(active)?;
    let is_due = match report.role()? {
        Role::Replica | Role::Pending => report.source() != Some(address),
        Role::Dead => {
            source.state.term > report.state.history_term
                && held_through(source, report) >= report.high
        }
        Role::Active => false,
    };
    (is_due && check_source(report, source).is_ok()).then(|| copy.plan_to_follow(Some(address)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::copies::named;

    #[test]
    fn of_equal_copies_the_one_that_was_active_last_wins() {
        let mut reports = [Role::Dead; 2].map(|role| Report::sample(role, 5));
        for (term, report) in (0..).zip(&mut reports) {
            let state = &mut report.state;
            (state.origin, state.term, state.history_term) = (BranchOrigin::Own, 2, term);
        }
        assert_eq!(choose(&named(&reports), false).unwrap().name, "b");
    }
}
