//! What the feed's thread is asked to do: to catch up for a subscription that ends now, or to stop.
//!
//! A request whose subscription is gone is forgotten, so the engine's limit on those bounds the queue.
//! Requests are answered and dropped outside the lock, since that calls their wakers.

use std::sync::mpsc::{self, Receiver, SyncSender};

use crate::stream::{CatchUp, CatchUpRequest};
use crate::sync::Mutex;

#[derive(Debug)]
pub(super) struct Requests {
    /// `None` once the thread is to stop, or has stopped.
    waiting: Mutex<Option<Vec<CatchUpRequest>>>,
    wake: SyncSender<()>,
}

impl Requests {
    /// The receiver gets a message after any change.
    pub(super) fn new() -> (Self, Receiver<()>) {
        let ((wake, woken), waiting) = (mpsc::sync_channel(1), Mutex::new(Some(Vec::new())));
        (Self { waiting, wake }, woken)
    }

    /// Fails every request, from now on too.
    pub(super) fn stop(&self) {
        let waiting = self.waiting.lock().take();
        drop(waiting);
        let _ = self.wake.try_send(());
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.waiting.lock().is_none()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.lock().as_ref().is_none_or(Vec::is_empty)
    }

    pub(super) fn take(&self) -> Vec<CatchUpRequest> {
        (self.waiting.lock().as_mut()).map_or(Vec::new(), std::mem::take)
    }
}

impl CatchUp for Requests {
    fn request(&self, request: CatchUpRequest) {
        let mut forgotten = Vec::new();
        if let Some(waiting) = &mut *self.waiting.lock() {
            // This is done only when the queue would grow, so that its cost is spread.
            if waiting.len() == waiting.capacity() {
                forgotten.extend(waiting.extract_if(.., |each| !each.is_awaited()));
                waiting.reserve(waiting.len());
            }
            waiting.push(request);
        }
        // If the channel is full, the thread has yet to take an earlier message.
        let _ = self.wake.try_send(());
    }
}
