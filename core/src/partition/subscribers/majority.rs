//! Holds a named reader back until a majority of the topology has saved what it is about to be given.
//!
//! The reader's stream polls here. If its partition's names have changed in a way that no promotion
//! may forget, the writer thread first saves a new version of them. Each replica then confirms that
//! version and the reader's seqno, as `replicas` describes.

use std::collections::BTreeMap;

use super::{SubscriberState, save};
use crate::change::{PartitionId, Seqno};
use crate::cluster::{Membership, RoleError};
use crate::durability::Topology;
use crate::partition::error::AdminError;
use crate::partition::listeners::Listener;
use crate::partition::roles::{ConsumerAction, StateChange, change_states};
use crate::partition::table::PartitionTable;
use crate::store_api::{BoxError, Store, StoreError};
use crate::sync::Arc;

/// A reader that waits in one partition.
#[derive(Debug)]
pub(super) struct Waiter {
    pub(super) through: Seqno,
    listener: Arc<Listener>,
}

/// The progress of saving a new version of a partition's names.
#[derive(Debug)]
enum Versioning {
    Due,
    Saving,
    Failed(StoreError),
}

#[derive(Debug, Default)]
pub(super) struct MajorityState {
    /// A crash may forget these, since a copy starts a version whenever it becomes active.
    versioning: BTreeMap<PartitionId, Versioning>,
    /// Whether the writer thread has yet to start a save of versions that a reader has asked for.
    is_save_due: bool,
}

impl MajorityState {
    /// Makes the partition's readers wait until a majority has its names as they are now.
    pub(super) fn require_version(&mut self, partition: PartitionId) {
        self.versioning.insert(partition, Versioning::Due);
    }
}

/// The answer to a reader that asks for a majority.
#[derive(Debug)]
#[must_use]
pub(crate) enum Majority {
    Reached,
    /// The reader's listener will be notified.
    Awaited,
    /// As `Awaited`, but too few replicas have a stream.
    Absent,
    Failed(StoreError),
}

impl SubscriberState {
    pub(super) fn waiters(&self, partition: PartitionId) -> impl Iterator<Item = &Waiter> {
        (self.names.values()).filter_map(move |named| named.waiters.get(&partition))
    }

    pub(super) fn waiting_listeners(&self, partition: PartitionId) -> Vec<Arc<Listener>> {
        let waiters = self.waiters(partition);
        waiters.map(|waiter| Arc::clone(&waiter.listener)).collect()
    }

    /// A version is saved only once a reader waits for it, so that it costs nothing without replicas.
    fn is_version_due(&self, partition: PartitionId) -> bool {
        matches!(
            self.majority.versioning.get(&partition),
            Some(Versioning::Due)
        ) && self.waiters(partition).next().is_some()
    }

    fn majority(
        &mut self,
        membership: &Membership,
        name: &str,
        (partition, branch, through): (PartitionId, u64, Seqno),
    ) -> Majority {
        let needs_others = |it: &&Topology| !it.is_satisfied(true, |_| false);
        let Some(topology) = membership.topology.as_ref().filter(needs_others) else {
            return Majority::Reached;
        };
        if let Some(Versioning::Failed(cause)) = self.majority.versioning.get(&partition) {
            let cause = cause.clone();
            self.majority.require_version(partition);
            // A reader that did not wait for that save gets one of its own. The store may have recovered.
            if (self.names.get(name)).is_some_and(|it| it.waiters.contains_key(&partition)) {
                return Majority::Failed(cause);
            }
        }
        let versioning = self.majority.versioning.get(&partition);
        let is_versioned = versioning.is_none();
        let watchers = self.watchers.get(&partition).map_or(&[][..], Vec::as_slice);
        let streams = || watchers.iter().filter(|watcher| watcher.branch == branch);
        let has_confirmed = |node: &str| {
            streams().any(|it| it.replica == node && it.has_saved(membership.names.held, through))
        };
        if is_versioned && topology.is_satisfied(true, has_confirmed) {
            Majority::Reached
        } else if topology.is_satisfied(true, |node| streams().any(|it| it.replica == node)) {
            Majority::Awaited
        } else {
            Majority::Absent
        }
    }
}

/// Returns whether a majority has the names, and the changes of `branch` through `through`. Those must
/// be durable here.
pub(crate) fn poll_majority(
    table: &PartitionTable,
    name: &str,
    listener: &Arc<Listener>,
    asked @ (partition, _, through): (PartitionId, u64, Seqno),
) -> Majority {
    let mut state = table.subscribers.state.lock();
    let majority = state.majority(&table.replication(partition).lock().membership, name, asked);
    let Some(waiters) = state.names.get_mut(name).map(|named| &mut named.waiters) else {
        return majority;
    };
    if matches!(majority, Majority::Reached | Majority::Failed(_)) {
        waiters.remove(&partition);
        return majority;
    }
    let listener = Arc::clone(listener);
    let earlier = waiters.insert(partition, Waiter { through, listener });
    let producers = match earlier.is_some_and(|earlier| earlier.through == through) {
        true => Vec::new(),
        false => state.watching_listeners(partition),
    };
    let must_submit = state.is_version_due(partition)
        && !std::mem::replace(&mut state.majority.is_save_due, true);
    drop(state);
    if must_submit {
        drop(table.writer_queue.submit(save_versions));
    }
    for producer in producers {
        // WAKE: the producer must ask its replica to confirm. Models: `majority_vs_producer`.
        producer.ready.notify(partition);
    }
    majority
}

/// Saves the names, and then a new version for each partition in which a reader waits for one.
fn save_versions(table: &PartitionTable, store: &dyn Store) {
    let mut state = table.subscribers.state.lock();
    state.majority.is_save_due = false;
    let mut due = Vec::from_iter(0..table.count());
    due.retain(|&id| state.is_version_due(id));
    (state.majority.versioning).extend(due.iter().map(|&id| (id, Versioning::Saving)));
    drop(state);
    if due.is_empty() {
        return;
    }

    let raise = || -> StateChange {
        Box::new(|copy, _| {
            let names = &mut copy.membership.names;
            names.held = names.held.next(copy.state.term);
            copy.is_active().then_some(()).ok_or(RoleError::Changed)
        })
    };
    let changes = due.iter().map(|&id| (id, raise())).collect();
    let outcomes = match save(table, store) {
        Ok(()) => change_states(table, store, changes, ConsumerAction::Keep),
        Err(cause) => vec![Err(cause.into()); due.len()],
    };
    for (partition, outcome) in due.into_iter().zip(outcomes) {
        let next = match outcome {
            Ok(()) => None,
            // The reader learns of this from the partition's new epoch.
            Err(_) if table.active_epoch(partition).is_err() => Some(Versioning::Due),
            Err(AdminError::Store(cause)) => Some(Versioning::Failed(cause)),
            Err(cause) => Some(Versioning::Failed(StoreError::Failed(
                BoxError::from(cause).into(),
            ))),
        };
        let mut state = table.subscribers.state.lock();
        // A name that has changed meanwhile needs another version.
        let versioning = &mut state.majority.versioning;
        if let Some(Versioning::Saving) = versioning.get(&partition) {
            versioning.remove(&partition);
            versioning.extend(next.map(|next| (partition, next)));
        }
        let readers = state.waiting_listeners(partition);
        drop(state);
        notify_readers(readers, partition);
    }
}

/// Has waiting readers poll again. The caller must have released the mutex.
pub(super) fn notify_readers(readers: Vec<Arc<Listener>>, partition: PartitionId) {
    for reader in readers {
        // WAKE: the reader's stream is idle until it is notified. Models: `majority_vs_reader`.
        reader.ready.notify(partition);
    }
}
