//! Compares two copies of a partition by their reports: does one have the changes of the other?
//!
//! Every check of a promotion, a move or a stream uses these functions, so that all of them agree.

use super::report::Report;
use crate::change::Seqno;
use crate::history::FailoverLog;

/// The most serious kind of write that one copy lacks of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MissingWrites {
    /// A write that may have been acknowledged as durable.
    Durable,
    /// Other changes, which no later promotion or restart has discarded.
    Plain,
}

/// Returns what `holder` lacks of `other`, or `None` if nothing or if the loss has been accepted.
pub(crate) fn lacks(holder: &Report, other: &Report) -> Option<MissingWrites> {
    if is_loss_accepted(holder, other) {
        return None;
    }
    if acknowledged(other, holder) > held_through(holder, other) {
        return Some(MissingWrites::Durable);
    }
    lacks_changes(holder, other).then_some(MissingWrites::Plain)
}

/// Whether `holder` lacks changes of `other` that no promotion or restart has since discarded.
pub(super) fn lacks_changes(holder: &Report, other: &Report) -> bool {
    let wanted = match supersedes(holder, other) {
        true => other.known_high().min(shared(holder, other)),
        false => other.known_high(),
    };
    wanted > held_through(holder, other)
}

/// Returns the last seqno in the history of `other` that `holder` has.
pub(crate) fn held_through(holder: &Report, other: &Report) -> Seqno {
    // An active copy has all of its own branch, however old its report is.
    let high = match holder.is_active() {
        true => Seqno::MAX,
        false => holder.high,
    };
    held_through_log((&holder.state.failover, high), &other.state.failover)
}

/// As [`held_through`], for a holder of which only the failover log and the high seqno are known.
pub(crate) fn held_through_log((log, high): (&FailoverLog, Seqno), other: &FailoverLog) -> Seqno {
    log.shared_with(other).min(high)
}

/// Whether one of the two has ever replicated the other, or both a third.
pub(crate) fn are_related(one: &Report, other: &Report) -> bool {
    let (one, other) = (&one.state.failover, &other.state.failover);
    (other.branches().iter()).any(|branch| one.has_branch(branch.uuid))
}

/// Whether the operator has accepted that `other` discards what `holder` lacks.
pub(super) fn is_loss_accepted(holder: &Report, other: &Report) -> bool {
    other.state.accepted_loss.is_some_and(|loss| {
        holder.state.failover.has_branch(loss.branch) && held_through(holder, other) >= loss.keeps
    })
}

fn shared(one: &Report, other: &Report) -> Seqno {
    one.state.failover.shared_with(&other.state.failover)
}

/// Whether a promotion or a restart has replaced the history of `other` with that of `holder`.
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

/// Returns the last prepare in `copy` that may have been acknowledged, as far as `successor` shows.
fn acknowledged(copy: &Report, successor: &Report) -> Seqno {
    let certain = copy.committed.max(copy.inherited);
    match had_no_majority(copy, successor) {
        true => certain,
        false => certain.max(copy.reopened),
    }
}

/// Whether the promotion of `successor` shows that what it lacks of the old active `copy` never had
/// a majority. That is so if the chain of `copy` has no majority without the witnesses. Only `copy`
/// is sure to know its last chain.
fn had_no_majority(copy: &Report, successor: &Report) -> bool {
    let promotion = (successor.state.promotion.as_ref())
        .filter(|promotion| promotion.branch == copy.state.failover.newest_uuid());
    let both = promotion.zip(copy.membership.topology.as_ref());
    both.is_some_and(|(promotion, topology)| {
        !topology.is_satisfied(true, |node| {
            promotion.witnesses.iter().all(|name| name != node)
        })
    })
}
