//! One value, sent once, to a receiver that may block or await.

use std::task::{Poll, Waker};

use super::WakerSlot;
use crate::sync::{Arc, Mutex};

#[derive(Debug)]
struct Shared<T> {
    /// `Ready(None)` once the value has been taken, or will never come.
    value: Mutex<Poll<Option<T>>>,
    waker_slot: WakerSlot,
}

/// Keeping it or dropping it calls the receiver's waker, so do neither under a lock that the
/// receiver may take.
#[derive(Debug)]
pub(crate) struct OneshotSender<T>(Arc<Shared<T>>);

#[derive(Debug)]
pub(crate) struct OneshotReceiver<T>(Arc<Shared<T>>);

pub(crate) fn oneshot<T>() -> (OneshotSender<T>, OneshotReceiver<T>) {
    let shared = Arc::new(Shared {
        value: Mutex::new(Poll::Pending),
        waker_slot: WakerSlot::new(),
    });
    (OneshotSender(Arc::clone(&shared)), OneshotReceiver(shared))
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
        // WAKE: whoever holds the ticket. Models: `ack_vs_timeout`.
        self.0.waker_slot.wake();
    }
}

impl<T> OneshotReceiver<T> {
    /// `None` if the promise was dropped.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Option<T>> {
        // WAKE: asks for that. Models: `ack_vs_timeout`.
        self.0.waker_slot.prepare_to_sleep(waker);
        match &mut *self.0.value.lock() {
            Poll::Ready(value) => Poll::Ready(value.take()),
            Poll::Pending => Poll::Pending,
        }
    }
}
