//! What a partition needs next in order to move from one node to another.

use super::compare::{are_related, lacks};
use super::election::{confirmation, enlistment};
use super::error::RoleError;
use super::step::require;
use super::stream::check_source;
use super::survey::{Copy, Planned};

/// The next thing for a move to do.
#[derive(Debug)]
pub(super) enum Next {
    /// One of the two must be confirmed after a restart, or a dead destination must become a replica.
    Prepare(Vec<Planned>),
    /// The destination was created active and never written to. It must become a replica.
    StepDown,
    TakeOver,
    /// The destination is active. What is left is in [`finish`].
    Finish,
}

pub(super) fn next(
    source: &Copy<'_>,
    destination: &Copy<'_>,
    copies: &[Copy<'_>],
) -> Result<Next, RoleError> {
    let (from, to) = (source.report, destination.report);
    require(from.is_open && to.is_open, RoleError::OutOfService)?;
    if is_unused(destination, source) {
        return Ok(Next::StepDown);
    }
    if to.is_active() {
        return destination.check_leads(copies).map(|()| Next::Finish);
    }
    if let Some(restarted) = [source, destination]
        .iter()
        .find(|it| it.report.state.unconfirmed)
    {
        return confirmation(restarted, copies).map(Next::Prepare);
    }
    let is_fenced = from.state.moving_to.as_deref() == Some(destination.name);
    let not_active = RoleError::NotActive(source.name.to_owned());
    require(from.is_active() || is_fenced, not_active)?;
    source.check_leads(copies)?;
    // A copy that has followed the granted term shows that the handover happened once already.
    let has_arrived = |copy: &Copy<'_>| copy.report.state.history_term > from.state.history_term;
    require(!copies.iter().any(has_arrived), RoleError::Superseded)?;
    check_source(to, from)?;
    match to.follows() {
        true => Ok(Next::TakeOver),
        false => Ok(Next::Prepare(vec![
            destination.plan_to_follow(source.address),
        ])),
    }
}

/// Whether `copy` is active only because it was created so, while `source` has the partition.
pub(super) fn is_unused(copy: &Copy<'_>, source: &Copy<'_>) -> bool {
    let has_it = source.report.is_active() || source.report.state.unconfirmed;
    copy.report.is_unused() && has_it && !are_related(copy.report, source.report)
}

/// Has the source follow the destination at `address`, and with it the replicas of the source.
pub(super) fn finish(
    source: &Copy<'_>,
    destination: &Copy<'_>,
    address: Option<&str>,
    copies: &[Copy<'_>],
) -> Result<Vec<Planned>, RoleError> {
    let (from, to) = (source.report, destination.report);
    require(
        to.is_active(),
        RoleError::NotActive(destination.name.to_owned()),
    )?;
    require(
        !from.is_active(),
        RoleError::ActiveElsewhere(source.name.to_owned()),
    )?;
    require(
        lacks(to, from).is_none(),
        RoleError::Behind(source.name.to_owned()),
    )?;
    check_source(from, to)?;
    let is_left_behind = |copy: &&Copy<'_>| {
        let followed = copy.report.source();
        let follows_the_source = followed.is_some() && followed == copy.address_of(source);
        !copy.is_named && (follows_the_source || to.membership.is_in_chain(copy.name))
    };
    let others = copies.iter().filter(is_left_behind);
    let others = others.filter_map(|copy| enlistment(copy, destination));
    let address = address.or(source.address_of(destination));
    // A source that follows already is taking the new history, which would fail any step.
    let is_due = !from.follows() || from.source() != address;
    let last = is_due.then(|| source.plan_to_follow(address));
    Ok(others.chain(last).collect())
}
