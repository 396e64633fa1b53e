//! Which copy of a partition becomes active, and what the others then do.

use std::cmp::Reverse;

use super::compare::{are_related, held, lacks};
use super::error::RoleError;
use super::role::Role;
use super::state::Origin;
use super::step::{Step, require};
use super::stream::check_source;
use super::survey::{Copy, Planned};
use crate::durability::Topology;

/// What a promotion must do for one partition.
#[derive(Debug)]
pub(super) enum Election {
    /// One of the named nodes is active already, and rightly so.
    Done,
    /// Every copy must grant this term. Then [`activation`] decides on their new reports.
    Seal(u64),
}

/// Decides before anything is sealed, so that a promotion which must fail stops no working copy.
pub(super) fn elect(copies: &[Copy<'_>], accepts_loss: bool) -> Result<Election, RoleError> {
    let leads = |copy: &&Copy<'_>| copy.report.is_active() && copy.check_leads(copies).is_ok();
    match copies.iter().find(leads) {
        Some(active) if active.is_named => return Ok(Election::Done),
        Some(active) if !accepts_loss => {
            return Err(RoleError::ActiveElsewhere(active.name.to_owned()));
        }
        _ => {}
    }
    choose(copies, accepts_loss)?;
    let highest = copies.iter().map(|copy| copy.report.state.term).max();
    Ok(Election::Seal(highest.unwrap_or(0).saturating_add(1)))
}

/// The step that makes one of `sealed` active. They must all have granted the same term.
pub(super) fn activation(sealed: &[Copy<'_>], accepts_loss: bool) -> Result<Planned, RoleError> {
    let winner = choose(sealed, accepts_loss)?;
    let covered = || {
        let copies = sealed.iter();
        copies
            .filter(|copy| copy.node == winner.node || lacks(winner.report, copy.report).is_none())
    };
    let known = winner.report.membership.topology.as_ref();
    // A chain without a majority would stop every durable write, and a shorter one would weaken
    // them unasked. So the operator sets the next.
    let topology = known.map(|topology| topology.moved_to(winner.name));
    let can_follow = |name: &str| covered().any(|copy| copy.name == name);
    let topology = topology.filter(|topology| topology.is_satisfied(true, can_follow));
    let witnesses = covered().filter(|copy| copy.report.is_witness && copy.report.is_whole());
    let mut witnesses = Vec::from_iter(witnesses.map(|copy| copy.name.to_owned()));
    // Only a few are kept.
    witnesses.sort_by_key(|name| !winner.report.membership.is_in_chain(name));
    Ok(winner.plan(Step::Activate {
        topology,
        witnesses,
        accepts_loss,
    }))
}

fn choose<'a>(copies: &[Copy<'a>], accepts_loss: bool) -> Result<Copy<'a>, RoleError> {
    let mut named = Vec::from_iter(copies.iter().filter(|it| it.is_named && it.report.is_open));
    // Of equals, the last active copy stays so, and otherwise the first that was named wins.
    named.sort_by_key(|copy| {
        let state = &copy.report.state;
        (Reverse(state.history_term), state.origin != Origin::Own)
    });
    let mut refusals = Vec::new();
    for &candidate in &named {
        match check_candidate(candidate, copies) {
            Ok(()) => return Ok(*candidate),
            Err(RoleError::Behind(name)) if named.iter().any(|it| it.name == name) => {}
            Err(error) => refusals.push(error),
        }
    }
    // If nothing else stands in the way, each of the named copies is behind another of them.
    let parted = || RoleError::Parted(named.iter().map(|copy| copy.name.to_owned()).collect());
    let refusal = match refusals.into_iter().next() {
        None if named.is_empty() => RoleError::OutOfService,
        first => first.unwrap_or_else(parted),
    };
    let rank = |copy: &&&Copy<'a>| {
        let report = copy.report;
        (report.is_whole(), report.state.history_term, report.high)
    };
    let best = named.iter().rev().max_by_key(rank).filter(|_| accepts_loss);
    best.map(|copy| **copy).ok_or(refusal)
}

fn check_candidate(candidate: &Copy<'_>, copies: &[Copy<'_>]) -> Result<(), RoleError> {
    candidate.check_covers(copies)?;
    require(candidate.report.is_whole(), RoleError::Incomplete)?;
    let tells = |copy: &&Copy<'_>| {
        let report = copy.report;
        report.is_open && report.knows_its_end() && are_related(candidate.report, report)
    };
    let is_heard = |name: &str| {
        let mut heard = copies.iter().filter(tells);
        heard.any(|copy| copy.name == name && copy.report.state.origin != Origin::Relayed)
    };
    // Any of the newest chains may be the one that was in force last.
    let term = candidate.report.state.history_term;
    let newest = (copies.iter().filter(tells)).filter(|it| it.report.state.history_term >= term);
    let mut topologies = newest.filter_map(|copy| copy.report.membership.topology.as_ref());
    topologies.try_for_each(|topology| check_heard(topology, is_heard))
}

/// Fails if the members of a chain that have not reported make a majority of it by themselves.
fn check_heard(topology: &Topology, is_heard: impl Fn(&str) -> bool) -> Result<(), RoleError> {
    let silent = |chain: &[Option<String>]| {
        let silent = chain.iter().flatten().filter(|name| !is_heard(name));
        let silent = Vec::from_iter(silent.cloned());
        (silent.len() > chain.len() / 2).then_some(silent)
    };
    // A write needs a majority of each chain, so one that has been heard is enough.
    match topology.chains().map(silent).collect::<Option<Vec<_>>>() {
        Some(mut silent) => Err(RoleError::TooFewCopies(silent.swap_remove(0))),
        None => Ok(()),
    }
}

/// The steps that let `copy` take writes again after a restart. Its own is the last.
///
/// It keeps its term, and needs no other copy to answer. One that it cannot reach keeps whatever
/// durable writes this one lacks, and stops it if it has been promoted.
pub(super) fn confirmation(
    copy: &Copy<'_>,
    copies: &[Copy<'_>],
) -> Result<Vec<Planned>, RoleError> {
    copy.check_leads(copies)?;
    require(copy.report.is_whole(), RoleError::Incomplete)?;
    // Another copy that has restarted may have found this one down, and be about to go on.
    let is_waiting = |other: &&Copy<'_>| {
        other.node != copy.node
            && other.report.state.unconfirmed
            && are_related(copy.report, other.report)
    };
    let term = copy.report.state.term;
    let seal = |other: &Copy<'_>| match other.report.state.term < term {
        true => Ok(other.plan(Step::Seal(term))),
        false => Err(RoleError::Rival(other.name.to_owned())),
    };
    let confirm = copy.plan(Step::SetRole {
        role: Role::Active,
        accepts_loss: false,
    });
    // A promotion that found this one down may be about to make a sealed copy active.
    let is_sealed = |other: &&Copy<'_>| {
        other.node != copy.node
            && other.report.state.is_sealed()
            && are_related(copy.report, other.report)
    };
    let overrule = |other: &Copy<'_>| Ok(other.plan(Step::Overrule));
    (copies.iter().filter(is_waiting).map(seal))
        .chain(copies.iter().filter(is_sealed).map(overrule))
        .chain([Ok(confirm)])
        .collect()
}

/// The step that has `copy` follow `active`, if it loses nothing by that which it wrote itself.
pub(super) fn enlistment(copy: &Copy<'_>, active: &Copy<'_>) -> Option<Planned> {
    let (report, source) = (copy.report, active.report);
    let address = copy.address_of(active)?;
    let is_due = match report.role()? {
        Role::Replica | Role::Pending => report.source() != Some(address),
        Role::Dead => {
            source.state.term > report.state.history_term && held(source, report) >= report.high
        }
        Role::Active => false,
    };
    (is_due && check_source(report, source).is_ok()).then(|| copy.plan_to_follow(Some(address)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Report;
    use crate::cluster::survey::named;

    #[test]
    fn of_equal_copies_the_one_that_was_active_last_wins() {
        let mut reports = [Role::Dead; 2].map(|role| Report::sample(role, 5));
        for (term, report) in (0..).zip(&mut reports) {
            let state = &mut report.state;
            (state.origin, state.term, state.history_term) = (Origin::Own, 2, term);
        }
        assert_eq!(choose(&named(&reports), false).unwrap().name, "b");
    }
}
