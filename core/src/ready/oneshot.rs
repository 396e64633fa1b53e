//! A channel for one value, whose receiver may block or await. It carries the result of a job on
//! one of the engine's threads, or of a synchronous write. Dropping the sender wakes the receiver.

use std::task::{Poll, Waker};

use super::WakerSlot;
use crate::sync::{Arc, Mutex};

#[derive(Debug)]
struct OneshotChannel<T> {
    /// This is `Ready(None)` once the value has been taken, or will never come.
    value: Mutex<Poll<Option<T>>>,
    waker_slot: WakerSlot,
}

/// Both `send` and a drop call the receiver's waker, so do neither under a lock that the receiver
/// may take.
#[derive(Debug)]
pub(crate) struct OneshotSender<T>(Arc<OneshotChannel<T>>);

#[derive(Debug)]
pub(crate) struct OneshotReceiver<T>(Arc<OneshotChannel<T>>);

pub(crate) fn oneshot<T>() -> (OneshotSender<T>, OneshotReceiver<T>) {
    let channel = Arc::new(OneshotChannel {
        value: Mutex::new(Poll::Pending),
        waker_slot: WakerSlot::new(),
    });
    (
        OneshotSender(Arc::clone(&channel)),
        OneshotReceiver(channel),
    )
}

impl<T> OneshotSender<T> {
    pub(crate) fn send(self, value: T) {
        *self.0.value.lock() = Poll::Ready(Some(value));
    }
}

impl<T> Drop for OneshotSender<T> {
    fn drop(&mut self) {
        let mut value = self.0.value.lock();
        if value.is_pending() {
            *value = Poll::Ready(None);
        }
        drop(value);
        // WAKE: this wakes the receiver, after a `send` too. Models: `ack_vs_timeout`.
        self.0.waker_slot.wake();
    }
}

impl<T> OneshotReceiver<T> {
    /// Returns `Ready(None)` if the sender was dropped without sending, or the value was taken.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Option<T>> {
        // WAKE: this asks the sender to call `waker`. Models: `ack_vs_timeout`.
        self.0.waker_slot.prepare_to_sleep(waker);
        match &mut *self.0.value.lock() {
            Poll::Ready(value) => Poll::Ready(value.take()),
            Poll::Pending => Poll::Pending,
        }
    }
}
