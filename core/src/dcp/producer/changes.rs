//! The changes of state that a producer has the engine's thread make.
//!
//! One job is under way at a time while the next gathers, so many partitions share one save.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};

use crate::change::PartitionId;
use crate::dcp::error::Disconnect;
use crate::partition::{AdminError, ConsumerAction, Epoch, PartitionTable, StateChange, roles};
use crate::ready::OneshotReceiver;
use crate::sync::Arc;

/// Why a state changes. A partition has at most one of each waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reason {
    /// A replica has shown a later term.
    Seal,
    /// The takeover with this stream serial has reached the point where its source is fenced.
    HandOver(u64),
    /// A stream request waits until its replica's address is saved.
    AddPeer,
}

/// The partition's epoch after the change, unless that was refused or failed.
pub(super) type Changed = Option<Arc<Epoch>>;

type Key = (PartitionId, Reason);

#[derive(Default)]
pub(super) struct Changes {
    waiting: BTreeMap<Key, StateChange>,
    running: Option<OneshotReceiver<Vec<(Key, Changed)>>>,
}

impl Changes {
    pub(super) fn push(&mut self, partition: PartitionId, reason: Reason, change: StateChange) {
        if let Reason::HandOver(_) = reason {
            let earlier = (partition, Reason::HandOver(0))..(partition, reason);
            let earlier = self.waiting.range(earlier).next().map(|(&key, _)| key);
            earlier.inspect(|key| drop(self.waiting.remove(key)));
        }
        self.waiting.insert((partition, reason), change);
    }

    /// The outcomes of a job that has ended. If there are none, `waker` is called when there are.
    pub(super) fn poll(
        &mut self,
        table: &PartitionTable,
        waker: &Waker,
    ) -> Result<Vec<(Key, Changed)>, Disconnect> {
        if self.running.is_none() && !self.waiting.is_empty() {
            self.running = Some(self.submit(table));
        }
        let Some(Poll::Ready(outcomes)) = self.running.as_ref().map(|job| job.poll(waker)) else {
            return Ok(Vec::new());
        };
        self.running = None;
        // The producer may have no stream through which to hear of the close.
        outcomes.ok_or(Disconnect::EngineClosed)
    }

    /// A later term must stop the copy even if the connection that brought it has closed.
    pub(super) fn finish(&mut self, table: &PartitionTable) {
        self.waiting
            .retain(|&(_, reason), _| reason == Reason::Seal);
        if !self.waiting.is_empty() {
            drop(self.submit(table));
        }
    }

    /// A job changes each partition once, so a second change to it waits for the next.
    fn submit(&mut self, table: &PartitionTable) -> OneshotReceiver<Vec<(Key, Changed)>> {
        let (mut keys, mut changes) = (Vec::<Key>::new(), Vec::new());
        for (key @ (partition, _), change) in std::mem::take(&mut self.waiting) {
            if keys.last().is_some_and(|&(last, _)| last == partition) {
                self.waiting.insert(key, change);
            } else {
                keys.push(key);
                changes.push((partition, change));
            }
        }
        table.writer_queue.submit(|table, store| {
            let outcomes =
                roles::change_states(table, store, changes, ConsumerAction::DismissIfChanged);
            let changed = |(key @ (partition, reason), outcome): (Key, Result<(), AdminError>)| {
                if let Err(cause) = &outcome {
                    tracing::debug!(partition, ?reason, %cause, "a producer's change was refused");
                }
                (key, outcome.ok().map(|()| table.epoch(partition)))
            };
            keys.into_iter().zip(outcomes).map(changed).collect()
        })
    }
}
