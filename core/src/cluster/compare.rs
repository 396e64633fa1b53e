//! Whether one copy of a partition holds what another does. Every guard asks here.

use super::report::Report;
use crate::change::Seqno;
use crate::history::FailoverLog;

/// What a copy lacks of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lack {
    /// A write that may have been acknowledged as durable.
    Durable,
    /// Other changes, which no later promotion or restart has given up.
    Plain,
}

/// What `holder` lacks of `other`. `None` if nothing, or if that loss has been accepted.
pub(crate) fn lacks(holder: &Report, other: &Report) -> Option<Lack> {
    if is_accepted(holder, other) {
        return None;
    }
    let held = held(holder, other);
    if acknowledged(other, holder) > held {
        return Some(Lack::Durable);
    }
    let wanted = match supersedes(holder, other) {
        true => other.recorded().min(shared(holder, other)),
        false => other.recorded(),
    };
    (wanted > held).then_some(Lack::Plain)
}

/// The last seqno of the history of `other` that `holder` has.
pub(crate) fn held(holder: &Report, other: &Report) -> Seqno {
    // An active copy has all of its own branch, however old its report is.
    let high = if holder.is_active() {
        Seqno::MAX
    } else {
        holder.high
    };
    held_in((&holder.state.failover, high), &other.state.failover)
}

/// As [`held`], for a holder of which only the failover log and the high seqno are known.
pub(crate) fn held_in((log, high): (&FailoverLog, Seqno), other: &FailoverLog) -> Seqno {
    log.shared_with(other).min(high)
}

/// Whether one of the two has ever replicated the other, or both a third.
pub(crate) fn are_related(one: &Report, other: &Report) -> bool {
    let (one, other) = (&one.state.failover, &other.state.failover);
    (other.branches().iter()).any(|branch| one.has_branch(branch.uuid))
}

/// Whether the operator has accepted that `other` gives up what `holder` lacks.
pub(super) fn is_accepted(holder: &Report, other: &Report) -> bool {
    other.state.consent.is_some_and(|consent| {
        holder.state.failover.has_branch(consent.branch) && held(holder, other) >= consent.keeps
    })
}

fn shared(one: &Report, other: &Report) -> Seqno {
    one.state.failover.shared_with(&other.state.failover)
}

/// Whether a promotion or a restart has put the history of `holder` in place of the other's.
fn supersedes(holder: &Report, other: &Report) -> bool {
    let (ours, theirs) = (&holder.state, &other.state);
    let newest = theirs.failover.newest_uuid();
    let has_branched = ours.failover.has_branch(newest) && ours.failover.newest_uuid() != newest;
    match ours.history_term.cmp(&theirs.history_term) {
        std::cmp::Ordering::Greater => are_related(holder, other),
        std::cmp::Ordering::Equal => has_branched,
        std::cmp::Ordering::Less => false,
    }
}

/// The last prepare in `copy` that may have been acknowledged, given what `successor` knows.
fn acknowledged(copy: &Report, successor: &Report) -> Seqno {
    let certain = copy.committed.max(copy.inherited);
    match had_no_majority(copy, successor) {
        true => certain,
        false => certain.max(copy.reopened),
    }
}

/// Whether the promotion of `successor` shows that what it lacks of the old active `copy` never
/// had a majority. Only that copy can judge this, since only it is sure to know its last chain.
fn had_no_majority(copy: &Report, successor: &Report) -> bool {
    let promotion = (successor.state.promotion.as_ref())
        .filter(|promotion| promotion.branch == copy.state.failover.newest_uuid());
    let both = promotion.zip(copy.membership.topology.as_ref());
    both.is_some_and(|(promotion, topology)| {
        !topology.is_satisfied(true, |node| promotion.witnesses.iter().all(|it| it != node))
    })
}
