//! One value, sent once, to a receiver that may block or await.

use std::task::{Poll, Waker};

use super::Sleeper;
use crate::sync::{Arc, Mutex};

#[derive(Debug)]
struct Shared<T> {
    /// `Ready(None)` once the value has been taken, or will never come.
    value: Mutex<Poll<Option<T>>>,
    sleeper: Sleeper,
}

/// Keeping it or dropping it calls the receiver's waker, so do neither under a lock that the
/// receiver may take.
#[derive(Debug)]
pub(crate) struct Promise<T>(Arc<Shared<T>>);

#[derive(Debug)]
pub(crate) struct Ticket<T>(Arc<Shared<T>>);

pub(crate) fn promise<T>() -> (Promise<T>, Ticket<T>) {
    let shared = Arc::new(Shared {
        value: Mutex::new(Poll::Pending),
        sleeper: Sleeper::new(),
    });
    (Promise(Arc::clone(&shared)), Ticket(shared))
}

impl<T> Promise<T> {
    pub(crate) fn keep(self, value: T) {
        *self.0.value.lock() = Poll::Ready(Some(value));
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        let mut value = self.0.value.lock();
        if value.is_pending() {
            *value = Poll::Ready(None);
        }
        drop(value);
        // WAKE: whoever holds the ticket. Models: `ack_vs_timeout`.
        self.0.sleeper.wake();
    }
}

impl<T> Ticket<T> {
    /// `None` if the promise was dropped.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Option<T>> {
        // WAKE: asks for that. Models: `ack_vs_timeout`.
        self.0.sleeper.prepare_to_sleep(waker);
        match &mut *self.0.value.lock() {
            Poll::Ready(value) => Poll::Ready(value.take()),
            Poll::Pending => Poll::Pending,
        }
    }
}
