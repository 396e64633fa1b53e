//! Carrying out what `cluster` decides: saving the new states of partitions, and acting on them.
//!
//! Any number of partitions change with one sync and one save. A state is saved after the data
//! below it is durable, and before anyone can act on it.

use super::engine_write::EngineWrite;
use super::epoch::Epoch;
use super::error::{AdminError, Unavailable};
use super::table::PartitionTable;
use crate::change::PartitionId;
use crate::cluster::codec::Saved;
use crate::cluster::step::Random;
use crate::cluster::{Expected, Membership, PartitionState, Report, Role, RoleError, Step};
use crate::engine_records::{Ending, Progress};
use crate::log::ExclusiveLease;
use crate::store_api::{Store, StoreError, guard};
use crate::sync::Arc;

/// Changes the state and the membership in a copy's report, or refuses to.
pub(crate) type Decision = Box<dyn FnOnce(&mut Report, Random<'_>) -> Result<(), RoleError> + Send>;

/// What a change does to the stream that a replica has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StreamAction {
    /// It goes on, since the change came by that stream.
    Keep,
    /// It ends if the role, the term or the history changes.
    DismissIfChanged,
    Dismiss,
}

/// What one partition is to become.
struct Next {
    /// Its place among the changes that were asked for.
    index: usize,
    partition: PartitionId,
    state: PartitionState,
    membership: Membership,
}

pub(super) type Outcomes = Vec<Result<(), AdminError>>;

impl Step {
    /// The step as a decision, which is refused unless the copy is as `expected`.
    pub(crate) fn decision(self, expected: Option<Expected>) -> Decision {
        Box::new(move |copy, random| {
            expected.map_or(Ok(()), |expected| expected.check(copy))?;
            self.apply(copy, random)
        })
    }
}

impl PartitionTable {
    /// Blocks for a transaction under way, and until the changes are durable. Returns the outcome
    /// of each.
    pub(crate) fn change_states(
        &self,
        store: &dyn Store,
        changes: Vec<(PartitionId, Decision)>,
        stream_action: StreamAction,
    ) -> Outcomes {
        match self.begin_engine_write(store) {
            Ok(mut write) => self.change_states_in(&mut write, store, changes, stream_action),
            Err(cause) => changes.iter().map(|_| Err(cause.clone().into())).collect(),
        }
    }

    /// As [`Self::change_states`], for the steps of a command.
    #[cfg(any(feature = "internals", feature = "net"))]
    pub(crate) fn take_steps(
        &self,
        store: &dyn Store,
        steps: Vec<(PartitionId, Expected, Step)>,
    ) -> Vec<Result<(), RoleError>> {
        let commits = Vec::from_iter(
            steps
                .iter()
                .map(|(id, _, step)| (*step == Step::CommitInherited).then_some(*id)),
        );
        let changes =
            (steps.into_iter()).map(|(id, expected, step)| (id, step.decision(Some(expected))));
        let outcomes = self.change_states(store, changes.collect(), StreamAction::DismissIfChanged);
        let due = commits
            .iter()
            .zip(&outcomes)
            .filter_map(|(id, outcome)| id.filter(|_| outcome.is_ok()));
        let committed = match &Vec::from_iter(due)[..] {
            [] => Ok(()),
            due => self.commit_inherited(store, due),
        };
        let finish = |(commit, outcome): (Option<_>, Result<_, _>)| {
            Ok(outcome.and(commit.map_or(Ok(()), |_| committed.clone()))?)
        };
        commits.into_iter().zip(outcomes).map(finish).collect()
    }

    pub(super) fn change_states_in(
        &self,
        write: &mut EngineWrite<'_>,
        store: &dyn Store,
        changes: Vec<(PartitionId, Decision)>,
        stream_action: StreamAction,
    ) -> Outcomes {
        let (mut outcomes, mut nexts, mut dismissed) = (Vec::new(), Vec::new(), Vec::new());
        let mut is_taken = vec![false; self.count().into()];
        for (index, (partition, decision)) in changes.into_iter().enumerate() {
            let decided = self.decide(partition, decision, &mut is_taken);
            outcomes.push(decided.map(|(before, after)| {
                let summary = |it: &PartitionState| (it.acting_role(), it.term, it.consent);
                let has_changed = summary(&before.state) != summary(&after.state)
                    || (before.source()).is_some_and(|old| Some(old) != after.source());
                if stream_action == StreamAction::Dismiss
                    || (stream_action != StreamAction::Keep && has_changed)
                {
                    dismissed.push(partition);
                }
                if before != after {
                    nexts.push(Next {
                        index,
                        partition,
                        state: after.state,
                        membership: after.membership,
                    });
                }
            }));
        }
        self.close_snapshots(write, store, &nexts, &mut outcomes);
        nexts.retain(|next| outcomes[next.index].is_ok());
        self.save_states(write, store, nexts, &mut outcomes);
        for partition in dismissed {
            // WAKE: the consumer, whose stream was for the old role. Models: `promotion_vs_consumer`.
            self.dismiss_consumer(write.write_state(partition), partition);
        }
        outcomes
    }

    /// The report before the decision, and after. A partition can have one decision at a time.
    fn decide(
        &self,
        partition: PartitionId,
        decision: Decision,
        is_taken: &mut [bool],
    ) -> Result<(Report, Report), AdminError> {
        self.check(partition)?;
        self.open_epoch(partition)?;
        if std::mem::replace(&mut is_taken[usize::from(partition)], true) {
            return Err(AdminError::refused(partition, RoleError::Changed));
        }
        let before = self.report(partition);
        let mut after = before.clone();
        let decided = decision(&mut after, &|| self.random());
        decided.map_err(|cause| AdminError::refused(partition, cause))?;
        Ok((before, after))
    }

    /// Where a replica is promoted with part of a snapshot, makes that part the start of its branch.
    /// The branch is saved first, so that no crash can leave the part passing for the old history.
    fn close_snapshots(
        &self,
        write: &mut EngineWrite<'_>,
        store: &dyn Store,
        nexts: &[Next],
        outcomes: &mut Outcomes,
    ) {
        let partial = || {
            let promoted = nexts.iter().filter(|next| next.state.role == Role::Active);
            promoted.filter(|next| !self.is_consistent(next.partition))
        };
        let meanwhile = partial().map(|next| Next {
            state: PartitionState {
                role: Role::Dead,
                whole_at: PartitionState::UNKNOWN,
                ..next.state.clone()
            },
            membership: next.membership.clone(),
            ..*next
        });
        self.save_states(write, store, meanwhile.collect(), outcomes);
        let (mut drafts, mut indices) = (Vec::new(), Vec::new());
        for &Next {
            index, partition, ..
        } in partial()
        {
            self.dismiss_consumer(write.write_state(partition), partition);
            match outcomes[index]
                .clone()
                .and_then(|()| Ok(write.draft(partition)?))
            {
                Ok(mut draft) => {
                    draft.ending = Ending::Summarised(Progress::default());
                    // What the source had done beyond this part is no longer of this history.
                    let progress = &mut write.write_state(partition).engine_records.progress;
                    progress.purged = progress.purged.min(draft.high);
                    progress.high_committed = progress.high_committed.min(draft.high);
                    drafts.push(draft);
                    indices.push(index);
                }
                Err(error) => outcomes[index] = Err(error),
            }
        }
        if let Err(cause) = write.commit(drafts) {
            (indices.into_iter()).for_each(|index| outcomes[index] = Err(cause.clone().into()));
        }
    }

    fn save_states(
        &self,
        write: &mut EngineWrite<'_>,
        store: &dyn Store,
        nexts: Vec<Next>,
        outcomes: &mut Outcomes,
    ) {
        let mut seized = Vec::new();
        for next in nexts {
            match self.lease_exclusively(next.partition) {
                Ok(lease) => seized.push((lease, next)),
                Err(cause) => outcomes[next.index] = Err(cause.into()),
            }
        }
        let saved = self.sync_and_save(store, seized.iter().map(|(_, next)| next));
        for (mut lease, next) in seized {
            let keeps_its_state = next.state == self.epoch(next.partition).state;
            match &saved {
                Ok(()) if keeps_its_state => self.set_membership(next),
                Ok(()) => self.set_state(lease, next),
                Err(cause) => {
                    outcomes[next.index] = Err(cause.clone().into());
                    // The store may have either state, and only reading it again can tell which.
                    lease.fence();
                    let _ = self.finish_reload(&mut write.write_states, lease, Err(cause.clone()));
                }
            }
        }
    }

    fn sync_and_save<'a>(
        &self,
        store: &dyn Store,
        nexts: impl Iterator<Item = &'a Next> + Clone,
    ) -> Result<(), StoreError> {
        let is_synced = |&Next { partition, .. }: &Next| {
            self.watermark(partition).1 >= self.head(partition).high()
                && self.is_consistent(partition)
        };
        if !nexts.clone().all(is_synced) {
            guard(|| store.sync())?;
        }
        let states = Vec::from_iter(nexts.map(|next| {
            let saved = Saved::Present(next.state.clone(), next.membership.clone());
            (next.partition, saved.to_bytes())
        }));
        match states.is_empty() {
            true => Ok(()),
            false => guard(|| store.save_state(&states)),
        }
    }

    fn set_state(&self, mut lease: ExclusiveLease<'_>, next: Next) {
        let (partition, role, term) = (next.partition, next.state.role, next.state.term);
        tracing::info!(partition, %role, term, "a new role or history has been saved");
        lease.fence();
        lease.mark_synced();
        let mut epoch = self.epoch(partition).with_state(next.state);
        if role == Role::Active {
            epoch.cap_purge(self.head(partition).high());
        }
        // Locked first, so that no ack to the new epoch is cleared with those to the old.
        let mut replication = self.replication(partition);
        self.open(lease, epoch);
        let waiters = replication.quorum.disown();
        replication.set_membership(next.membership);
        replication.witness_at.take_if(|_| !role.follows());
        drop((replication, waiters));
        // WAKE: streams, which may have to end. Models: `role_change_vs_stream`.
        self.wake_all(partition);
        // WAKE: the engine's thread, to commit inherited prepares.
        // Models: `promotion_vs_idle_thread`.
        self.due_partitions.notify(partition);
    }

    /// Open prepares keep their writers and their acknowledgements, and no stream ends.
    fn set_membership(
        &self,
        Next {
            partition,
            membership,
            ..
        }: Next,
    ) {
        self.replication(partition).set_membership(membership);
        // WAKE: producers, to tell their replicas. Models: `topology_vs_producer`.
        self.wake_all(partition);
        // WAKE: the engine's thread, to judge open prepares afresh.
        // Models: `topology_vs_idle_thread`.
        self.due_partitions.notify(partition);
    }

    /// The current epoch, if the partition is active.
    pub(super) fn active_epoch(&self, partition: PartitionId) -> Result<Arc<Epoch>, Unavailable> {
        let epoch = self.open_epoch(partition)?;
        match epoch.role() {
            Some(Role::Active) => Ok(epoch),
            _ => Err(epoch.not_active(partition)),
        }
    }
}
