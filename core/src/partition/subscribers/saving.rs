//! Loading the named subscribers from the store, saving them, and the handle that waits for a save.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use super::record::{decode_record, encode_record};
use super::{Subscriber, SubscriberError};
use crate::encoding::DecodeError;
use crate::partition::table::PartitionTable;
use crate::ready::{OneshotReceiver, block_on};
use crate::store_api::{Store, StoreError, call_host};

pub(super) type SaveResult = Result<(), SubscriberError>;

/// A save of named subscribers that is under way. [Wait](Self::wait) for it, or await it on any
/// runtime. The save goes on if this is dropped.
#[derive(Debug)]
#[must_use = "a crash or a failover may undo it until it has finished"]
pub struct Saving {
    receivers: Vec<OneshotReceiver<SaveResult>>,
    /// The error if one of the senders is dropped.
    interrupted: SubscriberError,
}

impl Saving {
    pub(crate) fn new(
        receivers: Vec<OneshotReceiver<SaveResult>>,
        interrupted: SubscriberError,
    ) -> Self {
        Self {
            receivers,
            interrupted,
        }
    }

    /// Blocks until the save has finished.
    ///
    /// # Errors
    ///
    /// If the store fails, the engine closes first, or a replica does not confirm a drop.
    pub fn wait(mut self) -> Result<(), SubscriberError> {
        block_on(None, |waker| self.poll_with(waker)).expect("only a deadline ends the wait")
    }

    fn poll_with(&mut self, waker: &Waker) -> Poll<SaveResult> {
        while let Some(receiver) = self.receivers.last() {
            ready!(receiver.poll(waker)).unwrap_or_else(|| Err(self.interrupted.clone()))?;
            self.receivers.pop();
        }
        Poll::Ready(Ok(()))
    }
}

impl Future for Saving {
    type Output = Result<(), SubscriberError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_with(context.waker())
    }
}

/// Takes the store's records into a new table.
pub(crate) fn load(
    table: &PartitionTable,
    records: Vec<(u16, Vec<u8>)>,
) -> Result<(), DecodeError> {
    for (number, bytes) in records {
        let (name, places) = decode_record(&bytes, table.count())?;
        let named = Subscriber {
            number,
            saved: places.clone(),
            places,
            ..Subscriber::default()
        };
        if (table.subscribers.state.lock().names.insert(name, named)).is_some() {
            return Err(DecodeError::Damaged("two subscribers have one name"));
        }
    }
    Ok(())
}

/// Has the places that have changed sent to the replicas, and blocks until they are durable here. If
/// there are any, it takes the engine's write lock.
pub(crate) fn save(table: &PartitionTable, store: &dyn Store) -> Result<(), StoreError> {
    let subscribers = &table.subscribers;
    subscribers.notify_replicas();
    let is_unsaved = |named: &Subscriber| named.places != named.saved;
    let mut state = subscribers.state.lock();
    // A save that is under way may be about to replace what is saved now.
    if state.failure.is_none() && !state.is_saving && !state.names.values().any(is_unsaved) {
        return Ok(());
    }
    drop(state);

    let _write_lock = table.write_lock.lock();
    state = subscribers.state.lock();
    // After a failure, the store may have either version of any record.
    let has_failed = state.failure.is_some();
    let changed = (state.names.iter()).filter(|(_, named)| has_failed || is_unsaved(named));
    let changed = Vec::from_iter(
        changed.map(|(name, named)| (name.clone(), named.number, named.places.clone())),
    );
    state.is_saving = true;
    drop(state);
    let records = Vec::from_iter(changed.iter().map(|(name, number, places)| {
        let record = (!places.is_empty()).then(|| encode_record(name, places));
        (*number, record)
    }));
    let outcome = match records.is_empty() {
        true => Ok(()),
        false => call_host(|| store.save_subscribers(&records)),
    };

    state = subscribers.state.lock();
    (state.is_saving, state.failure) = (false, outcome.clone().err());
    match &outcome {
        Err(cause) if !has_failed => tracing::error!(?cause, "named subscribers cannot be saved"),
        Err(_) => {}
        Ok(()) => {
            for (name, _, places) in changed {
                if let Some(named) = state.names.get_mut(&name) {
                    named.note_saved(places);
                }
            }
            state.remove_unused();
        }
    }
    outcome
}
