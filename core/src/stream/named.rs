//! What a stream adds for a reader with a name, which may forget its own position at any time.
//!
//! - The stream ends once its copy is not active, since only the active copy can change a place.
//! - A change is delivered only once a majority of the topology has it and the name. A failover could
//!   otherwise lose it, and nothing would show that the reader holds it.
//! - A rollback or a deletion is delivered only once that majority has saved that the place owes a rollback.
//!   Otherwise the reader could discard its data, and later resume from a place that assumes it.

use std::task::{Poll, Waker, ready};

use super::{Stream, StreamPhase, SubscriptionState};
use crate::batch::Batch;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::event::EndReason;
use crate::history::Position;
use crate::partition::subscribers::{self, Majority};
use crate::partition::{Epoch, EpochStatus, SubscriberError, Unavailable};
use crate::ready::{OneshotReceiver, oneshot};
use crate::store_api::{BoxError, StoreError};
use crate::sync::Arc;

#[derive(Debug)]
pub(super) struct NamedStream {
    name: String,
    /// If the reader is in its first copy, and may hold keys from an earlier run, it needs every
    /// tombstone above this seqno.
    pub(super) needs_tombstones_after: Option<Seqno>,
    owed_rollback: OwedRollback,
    pub(super) majority: MajorityProgress,
}

/// How far a majority has the changes of the stream's epoch.
#[derive(Debug, Default)]
pub(super) struct MajorityProgress {
    /// This is `None` until a majority has the name.
    confirmed: Option<Seqno>,
    /// The seqno that the stream waits for. It stays put, so that later writes cannot prolong the wait.
    awaited: Option<Seqno>,
    /// Too few replicas have a stream, so the wait may be long.
    pub(super) is_absent: bool,
}

impl MajorityProgress {
    /// A batch inside a snapshot leaves out the keys that change again before its end.
    pub(super) fn covers(&self, batch: &Batch) -> bool {
        self.confirmed >= Some(batch.position().reader_state().snapshot_end)
    }
}

#[derive(Debug)]
enum OwedRollback {
    Unsaved,
    Saving(OneshotReceiver<Result<(), StoreError>>),
    Saved,
}

pub(super) fn failure(cause: Unavailable) -> StoreError {
    StoreError::Failed(BoxError::from(cause).into())
}

/// Returns why a stream cannot go on in `epoch`, which is not active, or is so in a later term.
pub(super) fn interruption(epoch: &Epoch, partition: PartitionId) -> StoreError {
    match epoch.role() {
        Some(Role::Active) => {
            let cause = format!("partition {partition} has changed its role; subscribe again");
            StoreError::Failed(BoxError::from(cause).into())
        }
        _ => failure(epoch.not_active(partition)),
    }
}

impl NamedStream {
    /// Returns `Ready` once the reader may be told to discard what it has of `partition`.
    fn poll_discard(
        &mut self,
        shared: &SubscriptionState,
        (partition, branch): (PartitionId, u64),
    ) -> Poll<Result<(), StoreError>> {
        let table = shared.table();
        subscribers::owe_rollback(table, &self.name, partition).map_err(failure)?;
        if let OwedRollback::Unsaved = self.owed_rollback {
            let ((sender, receiver), listener) = (oneshot(), Arc::clone(&shared.listener));
            drop(table.writer_queue.submit(move |table, store| {
                sender.send(subscribers::save(table, store));
                // WAKE: the stream is idle until it is notified. Models: `discard_vs_save`.
                listener.ready.notify(partition);
            }));
            self.owed_rollback = OwedRollback::Saving(receiver);
        }
        if let OwedRollback::Saving(receiver) = &self.owed_rollback {
            let saved = ready!(receiver.poll(Waker::noop()));
            saved.unwrap_or_else(|| Err(failure(Unavailable::Closed)))?;
            self.owed_rollback = OwedRollback::Saved;
        }
        let asked = (partition, branch, Seqno::ZERO);
        match subscribers::poll_majority(table, &self.name, &shared.listener, asked) {
            Majority::Reached => {}
            Majority::Awaited | Majority::Absent => return Poll::Pending,
            Majority::Failed(cause) => return Poll::Ready(Err(cause)),
        }
        (self.owed_rollback, self.needs_tombstones_after) = (OwedRollback::Unsaved, None);
        Poll::Ready(Ok(()))
    }
}

impl Stream {
    /// Names a stream that has taken no step. If it [must discard](Self::must_discard), the caller
    /// saves that its place owes a rollback.
    pub(crate) fn set_name(&mut self, name: &str, needs_tombstones_after: Option<Seqno>) {
        self.named = Some(Box::new(NamedStream {
            name: name.to_owned(),
            needs_tombstones_after,
            owed_rollback: match self.must_discard() {
                true => OwedRollback::Saved,
                false => OwedRollback::Unsaved,
            },
            majority: MajorityProgress::default(),
        }));
        let mut position = self.position.clone();
        self.limit_waiver(&mut position);
        self.position = position;
    }

    /// Whether the next event tells the reader to discard changes.
    pub(crate) fn must_discard(&self) -> bool {
        matches!(
            self.phase,
            StreamPhase::MustRollBack(_) | StreamPhase::Ending(Ok(EndReason::Deleted))
        )
    }

    /// Whether the reader has yet to get or answer such an event. It acknowledges nothing meanwhile.
    pub(crate) fn is_discarding(&self, shared: &SubscriptionState, acknowledged: Seqno) -> bool {
        // Only a position above zero would still show a deletion that the stream has yet to meet.
        let hides_deletion = acknowledged == Seqno::ZERO
            && shared.table().epoch(self.partition()).deletions != self.epoch.deletions;
        self.must_discard() || matches!(self.phase, StreamPhase::AwaitingResume) || hides_deletion
    }

    /// Whether the next event must wait for a save or a new epoch, which notifies the stream. If the
    /// name's place cannot be changed, this fails the stream instead.
    pub(super) fn awaits_save(&mut self, shared: &SubscriptionState) -> bool {
        let (partition, must_discard) = (self.partition(), self.must_discard());
        let Some(named) = self.named.as_mut().filter(|_| must_discard) else {
            return false;
        };
        let branch = self.epoch.state.failover.newest_uuid();
        match named.poll_discard(shared, (partition, branch)) {
            Poll::Pending => return true,
            // A partition that is being fenced loses its topology, so then the answer shows nothing.
            Poll::Ready(Ok(())) => {
                return matches!(self.epoch.status, EpochStatus::Recovering)
                    || !shared.table().is_current(partition, &self.epoch);
            }
            Poll::Ready(Err(cause)) => self.phase = StreamPhase::Ending(Err(cause)),
        }
        false
    }

    /// Takes what a majority has confirmed, and asks it for all that is visible here.
    pub(super) fn follow_majority(&mut self, shared: &SubscriptionState) -> Result<(), StoreError> {
        // This is read before the topology, so that a topology which is set later covers it.
        let (partition, visible) = (self.partition(), self.visible(shared));
        let Some(NamedStream { name, majority, .. }) = self.named.as_deref_mut() else {
            return Ok(());
        };
        let branch = self.epoch.state.failover.newest_uuid();
        while majority.confirmed < Some(visible) {
            let asked = (partition, branch, *majority.awaited.get_or_insert(visible));
            let answer = subscribers::poll_majority(shared.table(), name, &shared.listener, asked);
            majority.is_absent = matches!(answer, Majority::Absent);
            match answer {
                Majority::Reached => majority.confirmed = majority.awaited.take(),
                Majority::Awaited | Majority::Absent => break,
                Majority::Failed(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Returns the highest seqno that a majority lets the reader have.
    pub(super) fn majority_limit(&self) -> Seqno {
        let confirmed = |named: &NamedStream| named.majority.confirmed.unwrap_or_default();
        self.named.as_deref().map_or(Seqno::MAX, confirmed)
    }

    /// Returns whether a majority has the name and the start of a stream that has taken no step. If
    /// not, the stream will be notified.
    pub(crate) fn has_majority(
        &mut self,
        shared: &SubscriptionState,
    ) -> Result<bool, SubscriberError> {
        let (table, partition) = (shared.table(), self.partition());
        self.follow_majority(shared)?;
        match self.named.as_ref().map(|named| &named.majority) {
            _ if table.is_closed() => Err(Unavailable::Closed.into()),
            Some(it) if it.confirmed.is_none() => {
                match it.is_absent || !table.is_current(partition, &self.epoch) {
                    true => Err(SubscriberError::NoMajority(partition)),
                    false => Ok(false),
                }
            }
            _ => Ok(true),
        }
    }

    pub(super) fn needs_tombstones_after(&self) -> Option<Seqno> {
        self.named.as_ref()?.needs_tombstones_after
    }

    /// Whether the store lacks tombstones that only a reader with keys from an earlier run needs.
    pub(super) fn misses_tombstones(&self) -> bool {
        (self.needs_tombstones_after())
            .is_some_and(|after| self.epoch.purged() > after.max(self.position.seqno()))
    }

    /// Keeps a position in a first copy from waiving the tombstones that a reader with keys from an
    /// earlier run needs.
    pub(super) fn limit_waiver(&self, position: &mut Position) {
        if let Some(after) = self.needs_tombstones_after() {
            let mut reader = position.reader_state();
            reader.purge_waived_through = reader.purge_waived_through.min(after);
            *position = Position::from_reader_state(position.partition(), &reader)
                .with_filter(position.filter());
        }
    }
}
