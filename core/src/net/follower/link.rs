//! What a follower shares with the task that follows one source.
//!
//! Whatever may change what a partition needs puts it in one ready queue: a new role, through the
//! engine, and a new source or a takeover, through the [`SourceLink`]. The task then compares what is
//! wanted with what its consumer has.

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
    /// Its address.
    pub address: String,
    /// The replicas that follow it.
    pub replicas: Vec<PartitionId>,
    /// Those of them that have a live stream.
    pub streaming: Vec<PartitionId>,
    /// How many times it has been connected to.
    pub connections_made: u64,
    /// What last went wrong, unless every replica has a live stream.
    pub problem: Option<String>,
}

/// Why a takeover failed, unless it has not.
pub(super) type Taken = oneshot::Receiver<Option<String>>;

pub(super) struct SourceLink {
    pub(super) address: String,
    pub(super) table: Arc<PartitionTable>,
    /// Never armed, so it hears only of changes of epoch, and of the close.
    listener: Arc<Listener>,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) assigned: BTreeSet<PartitionId>,
    /// Someone has just asked for this source, so the next try need not wait for its backoff.
    pub(super) is_urgent: bool,
    /// No partition is left, and none will be added.
    is_retired: bool,
    pub(super) takeovers: BTreeMap<PartitionId, Takeover>,
    pub(super) streaming: BTreeSet<PartitionId>,
    pub(super) connections_made: u64,
    pub(super) problem: Option<String>,
}

pub(super) struct Takeover {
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

    /// Whether it has any partition left. If not, its task ends.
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

    /// `None` if the partition has another source. The receiver fails if another takeover, or
    /// another source, takes this one's place.
    pub(super) fn take_over(&self, partition: PartitionId) -> Option<Taken> {
        let mut state = self.state.lock();
        if !state.assigned.contains(&partition) || self.table.is_closed() {
            return None;
        }
        let ((outcome, taken), has_begun) = (oneshot::channel(), false);
        state
            .takeovers
            .insert(partition, Takeover { has_begun, outcome });
        state.is_urgent = true;
        drop(state);
        self.notify(&[partition]);
        Some(taken)
    }

    pub(super) fn stats(&self) -> SourceStats {
        let state = self.state.lock();
        let replicas = Vec::from_iter(
            state
                .assigned
                .iter()
                .copied()
                .filter(|&id| self.is_replica(id)),
        );
        let streaming = Vec::from_iter(
            replicas
                .iter()
                .copied()
                .filter(|id| state.streaming.contains(id)),
        );
        SourceStats {
            address: self.address.clone(),
            problem: state
                .problem
                .clone()
                .filter(|_| streaming.len() < replicas.len()),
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

    /// The partitions to look at. `waker` is called when there are more.
    pub(super) fn notices(&self, waker: &Waker) -> Vec<PartitionId> {
        let ready = &self.listener.ready;
        ready.waker_slot.prepare_to_sleep(waker);
        (0..self.table.count()).map_while(|_| ready.pop()).collect()
    }

    /// One that is going back has no role for the moment, and stays a replica.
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

    pub(super) async fn wait_until(&self, is_so: impl Fn(&Self) -> bool) {
        poll_fn(|context| {
            self.notices(context.waker());
            if self.is_over() || is_so(self) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    pub(super) fn disconnected(&self, problem: Option<String>) {
        let mut state = self.state.lock();
        state.streaming.clear();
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
