//! Reconciles a node's copy with the others, for `commands::watch`, while any stream is missing.
//!
//! This finishes what a command could not: it stops an active copy that has been replaced, and
//! makes replicas follow the new one. It never makes a copy active.

use super::compare::{MissingWrites, are_related, held_through, lacks};
use super::copies::{NodeCopy, PlannedStep};
use super::election::plan_follow_active;
use super::report::Report;
use super::role::Role;
use super::state::Peer;
use super::step::{Precondition, RoleStep};

/// What the last reconciliation saw of the other copies. The health check reads it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerSummary {
    /// The local copy at the time. Once that has changed, the other fields are out of date.
    pub(super) own: Option<Precondition>,
    /// A node that is active.
    pub(super) active: Option<String>,
    /// A node that has changes which this copy lacks.
    pub(super) ahead: Option<String>,
    /// Whether this replica receives an active copy's changes, perhaps through other replicas.
    pub(super) reaches_active: bool,
}

/// Whether a copy must ask the others for reports. It need not while streams connect it to all that
/// matter, because streams carry every term, and end when a role changes.
pub(super) fn needs_reconciling(report: &Report, own_name: &str) -> bool {
    let has_no_stream = |peer: &Peer| peer.name != own_name && !report.streams_to(&peer.name);
    match report.role() {
        Some(Role::Active) => report.membership.peers.iter().any(has_no_stream),
        Some(_) => !report.stream.is_some_and(|stream| stream.is_active),
        None => false,
    }
}

/// Returns the steps that `own` or its rivals must take, and what the reports showed.
pub(super) fn reconcile(
    own: &NodeCopy<'_>,
    copies: &[NodeCopy<'_>],
) -> (Vec<PlannedStep>, PeerSummary) {
    let others = Vec::from_iter(own.others(copies).copied());
    let related = || (others.iter()).filter(|other| are_related(own.report, other.report));
    let actives = others.iter().filter(|other| other.report.is_active());
    let active = actives.max_by_key(|other| other.report.state.term);
    // A replica is always a little behind a working source. An active copy lacks the last plain
    // writes of the one that it has replaced.
    let ahead = related().find(|other| match lacks(own.report, other.report) {
        Some(MissingWrites::Durable) => own.report.is_active() || active.is_none(),
        Some(MissingWrites::Plain) => !own.report.is_active() && active.is_none(),
        None => false,
    });
    let summary = PeerSummary {
        own: Some(Precondition::of(own.report)),
        active: active.map(|copy| copy.name.to_owned()),
        ahead: ahead.map(|copy| copy.name.to_owned()),
        reaches_active: reaches_active(own.report, &others),
    };

    let state = &own.report.state;
    let latest_term = related().map(|other| other.report.state.term).max();
    let steps = match (latest_term.filter(|&term| term > state.term), active) {
        (Some(term), _) if !state.role.follows() => vec![own.plan(RoleStep::Seal(term))],
        _ if own.report.is_active() => {
            let rivals = others.iter().filter(|other| other.report.is_active());
            rivals.map(|rival| stop_one_active(own, rival)).collect()
        }
        (_, Some(active)) => {
            let step = plan_follow_active(own, active);
            Vec::from_iter(step.filter(|_| must_change_source(own, active)))
        }
        (_, None) => Vec::from_iter(record_lag(own, related())),
    };
    (steps, summary)
}

/// Stops one of two active copies. `own` is not of an older term than a related `rival`.
fn stop_one_active(own: &NodeCopy<'_>, rival: &NodeCopy<'_>) -> PlannedStep {
    let (ours, theirs) = (own.report, rival.report);
    let stop = RoleStep::SetRole {
        role: Role::Dead,
        accepts_loss: false,
    };
    if !are_related(ours, theirs) {
        // The rival has lost its files. If it has been promoted since, the operator has chosen it.
        let address = rival.address_of(own).map(String::from);
        let name = own.name.to_owned();
        return match theirs.state.term > ours.state.term {
            true => own.plan(stop),
            false => rival.plan(RoleStep::Exclude(
                address.map(|address| Peer { name, address }),
            )),
        };
    }
    if ours.state.term > theirs.state.term {
        return rival.plan(RoleStep::Seal(ours.state.term));
    }
    // Both were started in one term, so the one that holds all of the other stays. Each decides on
    // the same two reports, but a write may come between, and then both may stop.
    let holds_all = |holder, other: &Report| held_through(holder, other) >= other.high;
    let stays = match (holds_all(ours, theirs), holds_all(theirs, ours)) {
        (true, true) => ours.instance > theirs.instance,
        (stays, _) => stays,
    };
    let stopped = if stays { rival } else { own };
    stopped.plan(stop)
}

/// A replica outside the chain keeps the source that it was given, until the active copy changes.
fn must_change_source(own: &NodeCopy<'_>, active: &NodeCopy<'_>) -> bool {
    let is_new = active.report.state.term > own.report.state.history_term;
    let is_related = are_related(own.report, active.report);
    is_related && (is_new || active.report.membership.is_in_chain(own.name))
}

/// Plans to record that `own` is behind, so that it is not promoted once the others are down too.
fn record_lag<'a>(
    own: &NodeCopy<'_>,
    others: impl Iterator<Item = &'a NodeCopy<'a>>,
) -> Option<PlannedStep> {
    let ours = &own.report.state;
    let shared = |theirs: &Report| ours.failover.shared_with(&theirs.state.failover);
    let ahead = others.filter(|other| lacks(own.report, other.report).is_some());
    let seqno = (ahead.map(|other| other.report.known_high().min(shared(other.report)))).max()?;
    (seqno > own.report.high.max(ours.whole_at)).then(|| own.plan(RoleStep::Behind(seqno)))
}

/// Whether the streams from replica to source lead to an active copy. The bound ends a cycle.
fn reaches_active<'a>(mut report: &'a Report, others: &[NodeCopy<'a>]) -> bool {
    for _ in 0..=others.len() {
        let Some(stream) = report.stream else {
            return false;
        };
        let is_source = |other: &&NodeCopy<'_>| other.report.instance == stream.instance;
        match others.iter().find(is_source) {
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
    use crate::cluster::copies::named;

    #[test]
    fn with_no_active_copy_a_replica_records_the_furthest_of_the_others() {
        let reports = [3, 5, 9].map(|high| Report::sample(Role::Replica, high));
        let copies = named(&reports);
        let (steps, _) = reconcile(&copies[0], &copies);
        let steps = Vec::from_iter(steps.into_iter().map(|planned| planned.step));
        assert_eq!(steps, [RoleStep::Behind(Seqno(9))]);
    }
}
