//! Changing partitions' roles, terms, histories and memberships, by the rules in `cluster`.
//!
//! `Engine`, a connection or a replica's command supplies a [`StateChange`] for each partition, and
//! any number of partitions share one sync and one save. A state is saved after the partition's data is
//! durable, and before anyone can act on it.

use super::engine_write::EngineWrite;
use super::error::AdminError;
use super::table::PartitionTable;
use super::{collections, reload, resolve};
use crate::change::PartitionId;
use crate::cluster::codec::SavedState;
use crate::cluster::step::UuidSource;
use crate::cluster::{Membership, PartitionState, Precondition, Report, Role, RoleError, RoleStep};
use crate::engine_records::{PartitionProgress, UpdateEnd};
use crate::log::ExclusiveLease;
use crate::store_api::{Store, StoreError, call_host};

/// Edits the state and the membership in a copy's report (its description of itself), or refuses.
pub(crate) type StateChange =
    Box<dyn FnOnce(&mut Report, UuidSource<'_>) -> Result<(), RoleError> + Send>;

/// What a change does to the consumer that feeds a replica.
#[derive(Clone, Copy)]
pub(crate) enum ConsumerAction {
    /// The consumer stays, since it asked for the change.
    Keep,
    /// Its stream ends if the role, the term, the accepted loss or the source's address changes.
    DismissIfChanged,
    Dismiss,
}

/// What one partition is to become.
#[derive(Clone)]
struct NewState {
    /// The position of its change, and so of its result, in the caller's list.
    index: usize,
    partition: PartitionId,
    state: PartitionState,
    membership: Membership,
}

type ChangeResults = Vec<Result<(), AdminError>>;

impl RoleStep {
    /// Returns a change that takes this step, but fails unless the copy is as `expected`.
    pub(crate) fn into_change(self, expected: Option<Precondition>) -> StateChange {
        Box::new(move |copy, random| {
            expected.map_or(Ok(()), |expected| expected.check(copy))?;
            self.apply(copy, random)
        })
    }
}

/// Returns a result for each change. Waits for any transaction under way, and for the states to be durable.
pub(crate) fn change_states(
    table: &PartitionTable,
    store: &dyn Store,
    changes: Vec<(PartitionId, StateChange)>,
    consumer: ConsumerAction,
) -> ChangeResults {
    match EngineWrite::begin(table, store) {
        Ok(mut write) => change_states_in(&mut write, changes, consumer),
        Err(cause) => vec![Err(cause.into()); changes.len()],
    }
}

/// As [`change_states`], for the steps of a cluster command such as a promotion.
#[cfg(any(feature = "internals", feature = "net"))]
pub(crate) fn take_steps(
    table: &PartitionTable,
    store: &dyn Store,
    steps: Vec<(PartitionId, Precondition, RoleStep)>,
) -> Vec<Result<(), RoleError>> {
    use super::replica;
    let (mut changes, mut commits, mut cleared) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (partition, expected, step)) in steps.into_iter().enumerate() {
        commits.extend((step == RoleStep::CommitInherited).then_some((index, partition)));
        if let RoleStep::Clear(kept) = step {
            if let Err(cause) = replica::offer_discarded(table, store, partition, kept) {
                changes.push((
                    partition,
                    Box::new(|_: &mut _, _: UuidSource<'_>| Err(cause.into())) as _,
                ));
                continue;
            }
            cleared.push((index, partition));
        }
        changes.push((partition, step.into_change(Some(expected))));
    }
    let mut results = change_states(table, store, changes, ConsumerAction::DismissIfChanged);
    for (index, partition) in cleared {
        if results[index].is_ok() {
            results[index] = replica::clear(table, store, partition);
        }
    }
    commits.retain(|&(index, _)| results[index].is_ok());
    if !commits.is_empty() {
        let (indices, partitions): (Vec<_>, Vec<_>) = commits.into_iter().unzip();
        let committed = resolve::commit_inherited(table, store, &partitions);
        for index in indices {
            results[index] = committed.clone();
        }
    }
    results.into_iter().map(|result| Ok(result?)).collect()
}

/// As [`change_states`], for a caller that holds the write locks already.
pub(super) fn change_states_in(
    write: &mut EngineWrite<'_>,
    changes: Vec<(PartitionId, StateChange)>,
    consumer: ConsumerAction,
) -> ChangeResults {
    let table = write.table;
    let mut results = vec![Ok(()); changes.len()];
    let (mut new_states, mut dismissed) = (Vec::new(), Vec::new());
    let mut has_change = vec![false; table.count().into()];
    for (index, (partition, change)) in changes.into_iter().enumerate() {
        results[index] = evaluate(table, partition, change, &mut has_change).map(|(old, new)| {
            if dismisses(consumer, &old, &new) {
                dismissed.push(partition);
            }
            // A coordinator counts on a step to sync a replica, even a step that changes nothing.
            let is_step = matches!(consumer, ConsumerAction::DismissIfChanged);
            let must_sync = is_step && new.follows() && table.watermark(partition).1 < new.high;
            if old != new || must_sync {
                new_states.push(NewState {
                    index,
                    partition,
                    state: new.state,
                    membership: new.membership,
                });
            }
        });
    }
    close_partial_snapshots(write, &new_states, &mut results);
    new_states.retain(|new| results[new.index].is_ok());
    let is_active = |partition| table.active_epoch(partition).is_ok();
    let inactive = new_states.iter().filter(|new| !is_active(new.partition));
    let mut activated = Vec::from_iter(inactive.map(|new| (new.index, new.partition)));
    save_states(write, new_states, &mut results);
    for partition in dismissed {
        let write_state = write.write_state(partition);
        // WAKE: the consumer's stream was for the old role. Models: `promotion_vs_consumer`.
        table.replication(partition).dismiss_consumer(write_state);
    }
    activated.retain(|&(_, partition)| is_active(partition));
    if !activated.is_empty() {
        let (indices, partitions): (Vec<_>, Vec<_>) = activated.into_iter().unzip();
        collections::announce_or_log(write, &partitions);
        for (index, partition) in indices.into_iter().zip(partitions) {
            results[index] = table.check_not_fenced(partition).map_err(Into::into);
        }
    }
    results
}

/// Returns the partition's report before and after `change`. Refuses a second change to one partition.
fn evaluate(
    table: &PartitionTable,
    partition: PartitionId,
    change: StateChange,
    has_change: &mut [bool],
) -> Result<(Report, Report), AdminError> {
    table.check(partition)?;
    table.open_epoch(partition)?;
    if std::mem::replace(&mut has_change[usize::from(partition)], true) {
        return Err(AdminError::refused(partition, RoleError::Changed));
    }
    let old = Report::read(table, partition);
    let mut new = old.clone();
    change(&mut new, &|| table.random()).map_err(|cause| AdminError::refused(partition, cause))?;
    Ok((old, new))
}

fn dismisses(consumer: ConsumerAction, old: &Report, new: &Report) -> bool {
    let summary = |state: &PartitionState| (state.acting_role(), state.term, state.accepted_loss);
    let source_changed = old.source().is_some() && old.source() != new.source();
    match consumer {
        ConsumerAction::Keep => false,
        ConsumerAction::DismissIfChanged => {
            summary(&old.state) != summary(&new.state) || source_changed
        }
        ConsumerAction::Dismiss => true,
    }
}

/// Where a replica is promoted with part of a snapshot, makes that part the start of its new
/// branch. The branch is saved first, with the role dead, so that after a crash the part cannot be
/// mistaken for the old history.
fn close_partial_snapshots(
    write: &mut EngineWrite<'_>,
    new_states: &[NewState],
    results: &mut ChangeResults,
) {
    let table = write.table;
    let promoted_in_part = new_states.iter().filter(|new| {
        new.state.role == Role::Active && !table.replication(new.partition).is_consistent()
    });
    let mut interim = Vec::from_iter(promoted_in_part.clone().cloned());
    for NewState { state, .. } in &mut interim {
        (state.role, state.whole_at) = (Role::Dead, PartitionState::UNKNOWN);
    }
    save_states(write, interim, results);
    let (mut updates, mut indices) = (Vec::new(), Vec::new());
    for (index, partition) in promoted_in_part.map(|new| (new.index, new.partition)) {
        let write_state = write.write_state(partition);
        table.replication(partition).dismiss_consumer(write_state);
        if results[index].is_err() {
            continue;
        }
        match write.update(partition) {
            Ok(mut update) => {
                update.ending = UpdateEnd::Deduplicated {
                    source: PartitionProgress::default(),
                    committed: None,
                };
                // What the source had done beyond this part is not in the new history.
                let records = &mut write.write_state(partition).engine_records;
                let progress = &mut records.progress;
                progress.purged = progress.purged.min(update.high);
                progress.high_committed = progress.high_committed.min(update.high);
                resolve::finish_split_transactions(table, records, &mut update);
                updates.push(update);
                indices.push(index);
            }
            Err(cause) => results[index] = Err(cause.into()),
        }
    }
    if let Err(cause) = write.commit(updates) {
        for index in indices {
            results[index] = Err(cause.clone().into());
        }
    }
}

/// Saves the states, and installs them. If the store fails, their partitions are fenced.
fn save_states(write: &mut EngineWrite<'_>, states: Vec<NewState>, results: &mut ChangeResults) {
    let (table, mut leased) = (write.table, Vec::new());
    for new in states {
        match reload::take_lease(table, new.partition) {
            Ok(lease) => leased.push((lease, new)),
            Err(cause) => results[new.index] = Err(cause.into()),
        }
    }
    if leased.is_empty() {
        return;
    }
    let saved = sync_and_save(write, &leased);
    for (mut lease, new) in leased {
        let keeps_its_state = new.state == table.epoch(new.partition).state;
        match &saved {
            Ok(()) if keeps_its_state => install_membership(table, new),
            Ok(()) => install_state(table, lease, new),
            Err(cause) => {
                results[new.index] = Err(cause.clone().into());
                // The store may have either state, and only reading it again can show which.
                reload::suspend_leased(table, &mut lease);
                let _ = reload::finish(table, &mut write.write_states, lease, Err(cause.clone()));
            }
        }
    }
}

fn sync_and_save(
    &EngineWrite { table, store, .. }: &EngineWrite<'_>,
    leased: &[(ExclusiveLease<'_>, NewState)],
) -> Result<(), StoreError> {
    let is_synced = |partition| {
        table.watermark(partition).1 >= table.head(partition).high()
            && table.replication(partition).is_consistent()
    };
    if !leased.iter().all(|(_, new)| is_synced(new.partition)) {
        call_host(|| store.sync())?;
    }
    let states = Vec::from_iter(leased.iter().map(|(_, new)| {
        let saved = SavedState::Present(new.state.clone(), new.membership.clone());
        (new.partition, saved.to_bytes())
    }));
    call_host(|| store.save_state(&states))
}

/// Starts an epoch with the new state, and interrupts the waiters of open prepares.
fn install_state(table: &PartitionTable, mut lease: ExclusiveLease<'_>, new: NewState) {
    let (partition, role, term) = (new.partition, new.state.role, new.state.term);
    tracing::info!(partition, %role, term, "a new role or history has been saved");
    lease.fence();
    lease.mark_synced();
    let mut epoch = table.epoch(partition).with_state(new.state);
    if role == Role::Active {
        epoch.cap_purge(table.head(partition).high());
    }
    // The lock is taken first, so that no ack for the new epoch is cleared with those for the old.
    let mut replication = table.replication(partition).lock();
    reload::install_epoch(table, lease, epoch);
    let waiters = replication.quorum.step_down();
    replication.set_membership(new.membership);
    replication.witness_at.take_if(|_| !role.follows());
    if role == Role::Active {
        // The rows are now the ones that count, and the store feeds those that differ.
        replication.stale_keys.clear();
    }
    drop((replication, waiters));
    // WAKE: the streams may have to end. Models: `role_change_vs_stream`.
    table.listeners.wake_all(partition);
    // WAKE: the writer thread must commit inherited prepares. Models: `promotion_vs_idle_thread`.
    table.writer_queue.notify(partition);
}

/// Keeps the epoch, so open prepares keep their waiters and their acks, and no stream ends.
fn install_membership(table: &PartitionTable, new: NewState) {
    let replication = table.replication(new.partition);
    replication.lock().set_membership(new.membership);
    // WAKE: the producers must send it to their replicas. Models: `topology_vs_producer`.
    table.listeners.wake_all(new.partition);
    // WAKE: the writer thread must check open prepares again. Models: `topology_vs_idle_thread`.
    table.writer_queue.notify(new.partition);
}
