//! Queues the changes of partition state that a producer needs, and submits them to the writer
//! thread. `replica` and `takeover` push changes, and `poll_transmit` polls for the results.
//!
//! One job runs at a time while the next is queued, so that many partitions share one save.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};

use crate::change::PartitionId;
use crate::dcp::error::Disconnect;
use crate::partition::{AdminError, ConsumerAction, Epoch, PartitionTable, StateChange, roles};
use crate::ready::OneshotReceiver;
use crate::store_api::with_causes;
use crate::sync::Arc;

/// Why a state changes. A partition has at most one waiting change for each purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ChangePurpose {
    /// A replica has reported a later term.
    Seal,
    /// The takeover with this stream serial has reached the point where its source is fenced.
    HandOver(u64),
    /// A stream request waits until its replica's address is saved.
    AddPeer,
}

/// The partition's epoch (its state) after the change, or `None` if that was refused or failed.
pub(super) type EpochAfterChange = Option<Arc<Epoch>>;

type ChangeKey = (PartitionId, ChangePurpose);

#[derive(Default)]
pub(super) struct StateChangeQueue {
    waiting: BTreeMap<ChangeKey, StateChange>,
    running: Option<OneshotReceiver<Vec<(ChangeKey, EpochAfterChange)>>>,
}

impl StateChangeQueue {
    pub(super) fn push(
        &mut self,
        partition: PartitionId,
        purpose: ChangePurpose,
        change: StateChange,
    ) {
        if let ChangePurpose::HandOver(_) = purpose {
            let earlier = (partition, ChangePurpose::HandOver(0))..(partition, purpose);
            let earlier = self.waiting.range(earlier).next().map(|(&key, _)| key);
            if let Some(key) = earlier {
                self.waiting.remove(&key);
            }
        }
        self.waiting.insert((partition, purpose), change);
    }

    /// Returns the results of a finished job. If there are none yet, `waker` is woken when there
    /// are.
    pub(super) fn poll(
        &mut self,
        table: &PartitionTable,
        waker: &Waker,
    ) -> Result<Vec<(ChangeKey, EpochAfterChange)>, Disconnect> {
        if self.running.is_none() && !self.waiting.is_empty() {
            self.running = Some(self.submit(table));
        }
        let Some(Poll::Ready(outcomes)) = self.running.as_ref().map(|job| job.poll(waker)) else {
            return Ok(Vec::new());
        };
        self.running = None;
        // Without a stream, the producer would not otherwise learn that the engine has closed.
        outcomes.ok_or(Disconnect::EngineClosed)
    }

    /// Submits the waiting seals, since a later term must stop the copy even if its connection
    /// closes.
    pub(super) fn finish(&mut self, table: &PartitionTable) {
        self.waiting
            .retain(|&(_, purpose), _| purpose == ChangePurpose::Seal);
        if !self.waiting.is_empty() {
            drop(self.submit(table));
        }
    }

    /// A job changes each partition once, so a second change to it waits for the next.
    fn submit(
        &mut self,
        table: &PartitionTable,
    ) -> OneshotReceiver<Vec<(ChangeKey, EpochAfterChange)>> {
        let (mut keys, mut changes) = (Vec::<ChangeKey>::new(), Vec::new());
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
            let changed = |(key @ (partition, purpose), outcome): (ChangeKey, Result<(), AdminError>)| {
                if let Err(cause) = &outcome {
                    tracing::debug!(partition, reason = ?purpose, cause = with_causes(&cause), "a producer's change was refused");
                }
                (key, outcome.ok().map(|()| table.epoch(partition)))
            };
            keys.into_iter().zip(outcomes).map(changed).collect()
        })
    }
}
