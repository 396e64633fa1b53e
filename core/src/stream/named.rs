//! What a stream adds for a reader with a name, which may forget its own position at any time.
//!
//! - The stream ends once its copy is not active, since only the active copy can change a place.
//! - A rollback or a deletion is delivered only once the stored place durably owes a rollback.
//!   Otherwise the reader could discard its data, and later resume from a place that assumes it.

use std::task::{Poll, Waker, ready};

use super::{Stream, StreamPhase, SubscriptionState};
use crate::change::{PartitionId, Seqno};
use crate::event::EndReason;
use crate::history::Position;
use crate::partition::{Unavailable, subscribers};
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

impl NamedStream {
    /// Is ready once the reader may be told to discard what it has of `partition`.
    fn poll_discard(
        &mut self,
        shared: &SubscriptionState,
        partition: PartitionId,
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
    pub(crate) fn is_discarding(&self) -> bool {
        self.must_discard() || matches!(self.phase, StreamPhase::AwaitingResume)
    }

    /// Whether the next event must wait for a save, which notifies the stream. If the name's place
    /// cannot be changed, this fails the stream instead.
    pub(super) fn awaits_save(&mut self, shared: &SubscriptionState) -> bool {
        let (partition, must_discard) = (self.partition(), self.must_discard());
        let Some(named) = self.named.as_mut().filter(|_| must_discard) else {
            return false;
        };
        match named.poll_discard(shared, partition) {
            Poll::Pending => return true,
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(cause)) => self.phase = StreamPhase::Ending(Err(cause)),
        }
        false
    }

    pub(super) fn needs_tombstones_after(&self) -> Option<Seqno> {
        self.named.as_ref()?.needs_tombstones_after
    }

    /// Whether the store lacks tombstones that only a reader with keys from an earlier run needs.
    pub(super) fn misses_tombstones(&self) -> bool {
        (self.needs_tombstones_after())
            .is_some_and(|after| self.epoch.purged() > after.max(self.position.seqno()))
    }

    /// Keeps a position in a first copy from waiving those tombstones.
    pub(super) fn limit_waiver(&self, position: &mut Position) {
        if let Some(after) = self.needs_tombstones_after() {
            let mut reader = position.reader_state();
            reader.purge_waived_through = reader.purge_waived_through.min(after);
            *position = Position::from_reader_state(position.partition(), &reader)
                .with_filter(position.filter());
        }
    }
}
