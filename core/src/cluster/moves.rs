//! Plans the move of a partition from one node to another.
//!
//! `commands::take_over` calls [`next_action`] until the DCP takeover can run, and [`plan_finish`]
//! after it.

use super::compare::{are_related, lacks};
use super::copies::{NodeCopy, PlannedStep};
use super::election::{plan_confirmation, plan_follow_active};
use super::error::RoleError;
use super::step::require;
use super::stream::check_source;

/// The next thing for a move to do.
#[derive(Debug)]
pub(super) enum MoveAction {
    /// These steps confirm either end after a restart, or make a dead destination a replica.
    Apply(Vec<PlannedStep>),
    /// The destination was created active and never written to. It must become a replica.
    DemoteUnused,
    TakeOver,
    /// The destination is active already. [`plan_finish`] plans the rest.
    Finish,
}

pub(super) fn next_action(
    source: &NodeCopy<'_>,
    destination: &NodeCopy<'_>,
    copies: &[NodeCopy<'_>],
) -> Result<MoveAction, RoleError> {
    let (from, to) = (source.report, destination.report);
    require(from.is_open && to.is_open, RoleError::OutOfService)?;
    if is_unused(destination, source) {
        return Ok(MoveAction::DemoteUnused);
    }
    if to.is_active() {
        destination.check_may_be_active(copies)?;
        return Ok(MoveAction::Finish);
    }
    let ends = [source, destination];
    if let Some(restarted) = ends.iter().find(|end| end.report.state.unconfirmed) {
        return plan_confirmation(restarted, copies).map(MoveAction::Apply);
    }
    let is_handed_over = from.state.moving_to.as_deref() == Some(destination.name);
    let not_active = RoleError::NotActive(source.name.to_owned());
    require(from.is_active() || is_handed_over, not_active)?;
    source.check_may_be_active(copies)?;
    // A copy with the history of a later term shows that the handover has happened already.
    let has_arrived =
        |copy: &NodeCopy<'_>| copy.report.state.history_term > from.state.history_term;
    require(!copies.iter().any(has_arrived), RoleError::Superseded)?;
    check_source(to, from)?;
    Ok(match to.follows() {
        true => MoveAction::TakeOver,
        false => MoveAction::Apply(vec![destination.plan_to_follow(source.address)]),
    })
}

/// Whether `copy` is active only because it was created so, while `source` has the partition.
pub(super) fn is_unused(copy: &NodeCopy<'_>, source: &NodeCopy<'_>) -> bool {
    let has_it = source.report.is_active() || source.report.state.unconfirmed;
    copy.report.is_unused() && has_it && !are_related(copy.report, source.report)
}

/// Returns the steps that make the source and its replicas follow the destination at `address`.
pub(super) fn plan_finish(
    source: &NodeCopy<'_>,
    destination: &NodeCopy<'_>,
    address: Option<&str>,
    copies: &[NodeCopy<'_>],
) -> Result<Vec<PlannedStep>, RoleError> {
    let (from, to) = (source.report, destination.report);
    let name = |copy: &NodeCopy<'_>| copy.name.to_owned();
    require(to.is_active(), RoleError::NotActive(name(destination)))?;
    require(!from.is_active(), RoleError::ActiveElsewhere(name(source)))?;
    require(lacks(to, from).is_none(), RoleError::Behind(name(source)))?;
    check_source(from, to)?;
    let is_left_behind = |copy: &&NodeCopy<'_>| {
        let followed = copy.report.source();
        let follows_the_source = followed.is_some() && followed == copy.address_of(source);
        !copy.is_named && (follows_the_source || to.membership.is_in_chain(copy.name))
    };
    let others = copies.iter().filter(is_left_behind);
    let others = others.filter_map(|copy| plan_follow_active(copy, destination));
    let address = address.or(source.address_of(destination));
    // A source that follows already is adopting the new history, which would fail any step.
    let is_due = !from.follows() || from.source() != address;
    let last = is_due.then(|| source.plan_to_follow(address));
    Ok(others.chain(last).collect())
}
