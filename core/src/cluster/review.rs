//! What a node does by itself about the other copies of a partition, while any link is missing.
//!
//! This finishes what a command could not: it stops an active copy that has been replaced, and has
//! replicas follow the one that replaced it. It never makes a copy active.

use super::compare::{Lack, are_related, held, lacks};
use super::election::enlistment;
use super::report::Report;
use super::role::Role;
use super::state::Peer;
use super::step::{Expected, Step};
use super::survey::{Copy, Planned};

/// What the last review saw of the other copies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Finding {
    /// This copy at the time. Once that has changed, the rest is out of date.
    pub(super) of: Option<Expected>,
    /// A node that is active.
    pub(super) active: Option<String>,
    /// A node that has changes which this copy lacks.
    pub(super) ahead: Option<String>,
    /// This replica gets an active copy's changes, through other replicas.
    pub(super) is_fed: bool,
}

/// Whether a copy must ask the others. Where streams connect it to all that matter, those carry
/// every term, and end when a role changes.
pub(super) fn needs_review(report: &Report, own_name: &str) -> bool {
    let is_unheard = |name: &String| name != own_name && !report.streams_to(name);
    match report.role() {
        Some(Role::Active) => report
            .membership
            .peers
            .iter()
            .any(|it| is_unheard(&it.name)),
        Some(_) => !report.stream.is_some_and(|stream| stream.is_active),
        None => false,
    }
}

pub(super) fn review(own: &Copy<'_>, copies: &[Copy<'_>]) -> (Vec<Planned>, Finding) {
    let others = Vec::from_iter(copies.iter().filter(|copy| copy.node != own.node).copied());
    let related = || (others.iter()).filter(|other| are_related(own.report, other.report));
    let actives = others.iter().filter(|other| other.report.is_active());
    let active = actives.max_by_key(|other| other.report.state.term);
    // A replica is always a little behind a working source. An active copy lacks the last plain
    // writes of the one that it has replaced.
    let ahead = related().find(|other| match lacks(own.report, other.report) {
        Some(Lack::Durable) => own.report.is_active() || active.is_none(),
        Some(Lack::Plain) => !own.report.is_active() && active.is_none(),
        None => false,
    });
    let finding = Finding {
        of: Some(Expected::of(own.report)),
        active: active.map(|copy| copy.name.to_owned()),
        ahead: ahead.map(|copy| copy.name.to_owned()),
        is_fed: is_fed(own.report, &others),
    };

    let (state, later) = (
        &own.report.state,
        related().map(|it| it.report.state.term).max(),
    );
    let steps = match (later.filter(|&term| term > state.term), active) {
        (Some(term), _) if !state.role.follows() => vec![own.plan(Step::Seal(term))],
        _ if own.report.is_active() => {
            let rivals = others.iter().filter(|other| other.report.is_active());
            rivals.map(|rival| settle(own, rival)).collect()
        }
        (_, Some(active)) => {
            Vec::from_iter(enlistment(own, active).filter(|_| must_change_source(own, active)))
        }
        (_, None) => Vec::from_iter(record_lag(own, related())),
    };
    (steps, finding)
}

/// Stops one of two active copies. `own` is not of an older term than a related `rival`.
fn settle(own: &Copy<'_>, rival: &Copy<'_>) -> Planned {
    let (ours, theirs) = (own.report, rival.report);
    let stop = Step::SetRole {
        role: Role::Dead,
        accepts_loss: false,
    };
    if !are_related(ours, theirs) {
        // It has lost its files. If it has been promoted since, the operator has chosen it.
        let address = rival.address_of(own).map(String::from);
        let name = own.name.to_owned();
        return match theirs.state.term > ours.state.term {
            true => own.plan(stop),
            false => rival.plan(Step::Exclude(address.map(|address| Peer { name, address }))),
        };
    }
    if ours.state.term > theirs.state.term {
        return rival.plan(Step::Seal(ours.state.term));
    }
    // Both were started in one term, so the one that holds all of the other stays. Each decides on
    // the same two reports, but a write may come between, and then both may stop.
    let holds_all = |holder, other: &Report| held(holder, other) >= other.high;
    let stays = match (holds_all(ours, theirs), holds_all(theirs, ours)) {
        (true, true) => ours.instance > theirs.instance,
        (stays, _) => stays,
    };
    let stopped = if stays { rival } else { own };
    stopped.plan(stop)
}

/// A replica outside the chain keeps the source that it was given, until the active copy changes.
fn must_change_source(own: &Copy<'_>, active: &Copy<'_>) -> bool {
    let is_new = active.report.state.term > own.report.state.history_term;
    let is_related = are_related(own.report, active.report);
    is_related && (is_new || active.report.membership.is_in_chain(own.name))
}

/// Has a copy remember that it is behind, so that it is not promoted once the others have gone too.
fn record_lag<'a>(own: &Copy<'_>, others: impl Iterator<Item = &'a Copy<'a>>) -> Option<Planned> {
    let ours = &own.report.state;
    let shared = |theirs: &Report| ours.failover.shared_with(&theirs.state.failover);
    let ahead = others.filter(|other| lacks(own.report, other.report).is_some());
    let seqno = (ahead.map(|other| other.report.recorded().min(shared(other.report)))).max()?;
    (seqno > own.report.high.max(ours.whole_at)).then(|| own.plan(Step::Behind(seqno)))
}

/// Follows the streams from replica to source. A circle of replicas leads to no active copy.
fn is_fed<'a>(mut report: &'a Report, others: &[Copy<'a>]) -> bool {
    for _ in 0..=others.len() {
        let Some(stream) = report.stream else {
            return false;
        };
        match others
            .iter()
            .find(|it| it.report.instance == stream.instance)
        {
            _ if stream.is_active => return true,
            Some(source) => report = source.report,
            None => return false,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Seqno;
    use crate::cluster::survey::named;

    #[test]
    fn with_no_active_copy_a_replica_records_the_furthest_of_the_others() {
        let reports = [3, 5, 9].map(|high| Report::sample(Role::Replica, high));
        let copies = named(&reports);
        let (steps, _) = review(&copies[0], &copies);
        let steps = Vec::from_iter(steps.into_iter().map(|planned| planned.step));
        assert_eq!(steps, [Step::Behind(Seqno(9))]);
    }
}
