//! The state that a `Follower` shares with the task that follows one source.
//!
//! Every event that may change what a partition needs puts the partition in one ready queue: a new
//! role, through the engine, and a new source or a takeover, through the [`SourceLink`]. The task
//! then compares the wanted streams with those that its consumer has.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::task::{Poll, Waker};

use tokio::sync::oneshot;

use crate::change::PartitionId;
use crate::partition::{Listener, PartitionTable, Visibility};
use crate::sync::{Arc, Mutex};

/// How a [`Follower`](super::Follower) is doing with one source.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceStats {
    /// The source's address.
    pub address: String,
    /// The replicas that follow the source.
    pub replicas: Vec<PartitionId>,
    /// Those of them that have a live stream.
    pub streaming: Vec<PartitionId>,
    /// How many connections have been made to the source.
    pub connections_made: u64,
    /// What last went wrong, unless every replica has a live stream.
    pub problem: Option<String>,
    /// Whether that problem is that the source has other tables or another partition rule, which
    /// trying again does not mend.
    pub is_incompatible: bool,
}

/// Receives `None` if a takeover has succeeded, and otherwise why it failed.
pub(super) type TakeoverReceiver = oneshot::Receiver<Option<String>>;

pub(super) struct SourceLink {
    pub(super) address: String,
    pub(super) table: Arc<PartitionTable>,
    /// This listener is never armed, so it is woken only by a change of role or history, or the
    /// close.
    listener: Arc<Listener>,
    pub(super) state: Mutex<LinkState>,
}

#[derive(Default)]
pub(super) struct LinkState {
    /// The partitions whose saved source this is.
    pub(super) assigned: BTreeSet<PartitionId>,
    /// A caller has just asked for this source, so the next try need not wait for its backoff.
    pub(super) is_urgent: bool,
    /// No partition is left, and none will be added.
    is_retired: bool,
    pub(super) takeovers: BTreeMap<PartitionId, PendingTakeover>,
    pub(super) streaming: BTreeSet<PartitionId>,
    pub(super) connections_made: u64,
    pub(super) problem: Option<String>,
    /// Whether the last stream that failed on this connection did so for the source's tables or rule.
    pub(super) is_incompatible: bool,
}

pub(super) struct PendingTakeover {
    pub(super) has_begun: bool,
    pub(super) outcome: oneshot::Sender<Option<String>>,
}

impl SourceLink {
    pub(super) fn new(table: &Arc<PartitionTable>, address: &str) -> Arc<Self> {
        let listener = Listener::new(table.count(), Visibility::Published);
        (0..table.count()).for_each(|partition| table.listeners.add(partition, &listener));
        Arc::new(Self {
            address: address.to_owned(),
            table: Arc::clone(table),
            listener,
            state: Mutex::default(),
        })
    }

    pub(super) fn assign(&self, partitions: &[PartitionId]) {
        let mut state = self.state.lock();
        state.assigned.extend(partitions);
        state.is_urgent = true;
        drop(state);
        self.notify(partitions);
    }

    /// Unassigns `partitions`, and returns whether any other is left. If none is, the task ends.
    pub(super) fn release(&self, partitions: &[PartitionId]) -> bool {
        let mut state = self.state.lock();
        for partition in partitions {
            state.assigned.remove(partition);
            state.takeovers.remove(partition);
        }
        state.is_retired = state.assigned.is_empty();
        let is_needed = !state.is_retired;
        drop(state);
        self.notify(partitions);
        is_needed
    }

    /// Requests a takeover. Returns `None` if the partition has another source. The receiver fails
    /// if another takeover or another source replaces this one.
    pub(super) fn take_over(&self, partition: PartitionId) -> Option<TakeoverReceiver> {
        let mut state = self.state.lock();
        if !state.assigned.contains(&partition) || self.table.is_closed() {
            return None;
        }
        let ((outcome, taken), has_begun) = (oneshot::channel(), false);
        state
            .takeovers
            .insert(partition, PendingTakeover { has_begun, outcome });
        state.is_urgent = true;
        drop(state);
        self.notify(&[partition]);
        Some(taken)
    }

    pub(super) fn stats(&self) -> SourceStats {
        let state = self.state.lock();
        let mut replicas = Vec::from_iter(state.assigned.iter().copied());
        replicas.retain(|&id| self.is_replica(id));
        let mut streaming = replicas.clone();
        streaming.retain(|id| state.streaming.contains(id));
        let lacks_a_stream = streaming.len() < replicas.len();
        SourceStats {
            address: self.address.clone(),
            problem: state.problem.clone().filter(|_| lacks_a_stream),
            is_incompatible: state.is_incompatible && lacks_a_stream,
            connections_made: state.connections_made,
            replicas,
            streaming,
        }
    }

    pub(super) fn notify(&self, partitions: &[PartitionId]) {
        partitions
            .iter()
            .for_each(|&partition| self.listener.ready.notify(partition));
    }

    /// Takes the partitions to reconcile. `waker` is called when there are more.
    pub(super) fn take_ready(&self, waker: &Waker) -> Vec<PartitionId> {
        let ready = &self.listener.ready;
        ready.waker_slot.prepare_to_sleep(waker);
        (0..self.table.count()).map_while(|_| ready.pop()).collect()
    }

    /// A replica that is rolling back has no role for the moment, and still counts as a replica.
    pub(super) fn is_replica(&self, partition: PartitionId) -> bool {
        self.table.epoch(partition).state.role.follows()
    }

    pub(super) fn is_over(&self) -> bool {
        self.table.is_closed() || self.state.lock().is_retired
    }

    pub(super) fn has_work(&self) -> bool {
        let state = self.state.lock();
        !state.takeovers.is_empty() || state.assigned.iter().any(|&id| self.is_replica(id))
    }

    pub(super) async fn wait_until(&self, is_met: impl Fn(&Self) -> bool) {
        poll_fn(|context| {
            self.take_ready(context.waker());
            if self.is_over() || is_met(self) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    /// Records the end of a connection. A `problem` also fails the pending takeovers.
    pub(super) fn disconnected(&self, problem: Option<String>) {
        let mut state = self.state.lock();
        state.streaming.clear();
        state.is_incompatible = false;
        let Some(problem) = problem else { return };
        for takeover in std::mem::take(&mut state.takeovers).into_values() {
            let _ = takeover.outcome.send(Some(problem.clone()));
        }
        if state.problem.as_ref() != Some(&problem) {
            tracing::warn!(
                source = self.address,
                ?problem,
                "a source cannot be followed; trying again"
            );
        }
        state.problem = Some(problem);
    }
}

impl Drop for SourceLink {
    fn drop(&mut self) {
        (0..self.table.count())
            .for_each(|partition| self.table.listeners.remove(partition, &self.listener));
        self.listener.ready.waker_slot.forget_waker();
    }
}
