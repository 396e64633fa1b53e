//! The duty that discards local data: the changes that the appointed copy lacks, so that this copy
//! can follow it, or a whole copy once its partition has moved to other nodes. Both first need the
//! appointed copy's report.

use super::adopt::TERM_GAP;
use super::conform::follow;
use super::context::{Coordinator, Progress, apply, own_reports};
use super::elect::has_commits_of;
use super::error::RequestError;
use super::map::Assignment;
use super::registry::Registry;
use crate::change::Seqno;
use crate::cluster::commands::Transport;
use crate::cluster::compare::{are_related, held_through};
use crate::cluster::follow::accept_loss;
use crate::cluster::stream::check_source;
use crate::cluster::{Precondition, Report, RoleStep};

/// Returns the step for a `copy` that has no stream from `active`, which is at `address`.
///
/// By itself a copy keeps any open prepare that may have been acknowledged. An appointment shows
/// that those which the active copy lacks never were. A committed write is kept all the same.
pub(super) fn rejoining_step(
    assignment: &Assignment,
    (name, copy): (&str, &Report),
    (address, active): (&str, &Report),
) -> Option<RoleStep> {
    if !active.is_active() || active.state.term != assignment.term {
        return None;
    }
    // A history of term zero may be another cluster's, unless it is from before the cluster's
    // adoption.
    let first_term = u64::from(assignment.loss_term < TERM_GAP);
    let is_ours = are_related(copy, active)
        || (first_term..assignment.loss_term).contains(&copy.state.history_term);
    let is_empty = copy.known_high() == Seqno::ZERO;
    let may_discard = (is_ours || is_empty) && has_commits_of(active, copy, assignment);
    if copy.is_detached() {
        // The map may be old, and the copy in the chain again. A detached copy cannot join that, so
        // a report of the active copy that was read after this one's settles it.
        let is_needed = active.membership.is_in_chain(name)
            || !(assignment.target.iter()).all(|node| assignment.chain.contains(node));
        (may_discard && !is_needed).then(|| RoleStep::Clear(held_through(active, copy)))
    } else if copy.source() != Some(address) {
        None
    } else if check_source(copy, active).is_ok() {
        // This cuts the follower's backoff short.
        Some(follow(address, copy))
    } else {
        let is_replaced =
            copy.state.history_term < assignment.term && copy.state.term <= assignment.term;
        (may_discard && is_replaced).then(|| accept_loss(copy, address, active))
    }
}

impl Coordinator {
    pub(super) async fn rejoin(
        &self,
        transport: &impl Transport,
        registry: &impl Registry,
    ) -> Result<Progress, RequestError> {
        let view = self.view(registry)?;
        let others = view.partitions(|it| it.is_steady() && it.active() != view.own);
        let mut copies = own_reports(transport, &others).await?;
        copies.retain(|(id, copy)| match view.assignment(*id).includes(view.own) {
            true => copy.is_open && !copy.is_detached() && copy.stream.is_none(),
            false => copy.is_detached() && copy.has_data(),
        });
        let active_of = |partition| (partition, view.assignment(partition).active());
        let wanted = Vec::from_iter(copies.iter().map(|(id, _)| active_of(*id)));
        let reports = view.reports(transport, wanted).await;
        let steps = copies.iter().filter_map(|(partition, copy)| {
            let assignment = view.assignment(*partition);
            let active = reports.get(&active_of(*partition))?;
            let step = rejoining_step(
                assignment,
                (&self.name, copy),
                (view.address(assignment.active()), active),
            )?;
            Some((*partition, Precondition::of(copy), step))
        });
        apply(transport, None, steps.collect()).await;
        Ok(Progress::of(false, !copies.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::coordinator::fixture::*;
    use crate::cluster::{PartitionState, Role};

    #[test]
    fn a_copy_is_cleared_with_the_seqno_through_which_the_active_copy_has_it() {
        let mut active = copy(Role::Active, 9);
        active.state.failover = active.state.failover.branch(Seqno(3), || 2);
        let mut detached = copy(Role::Replica, 5);
        (detached.state.whole_at, detached.state.history_term) =
            (PartitionState::UNKNOWN, TERM - 1);
        let clear = || Some(RoleStep::Clear(Seqno(3)));
        // A committed write that the active copy lacks goes only once its loss is accepted.
        for (committed, loss_term, expected) in [(3, 0, clear()), (5, 0, None), (5, TERM, clear())]
        {
            let mut assignment = steady_map().assignments.swap_remove(0);
            (detached.committed, assignment.loss_term) = (Seqno(committed), loss_term);
            let step = rejoining_step(&assignment, ("n3", &detached), ("h:0", &active));
            assert_eq!(step, expected);
        }
    }
}
