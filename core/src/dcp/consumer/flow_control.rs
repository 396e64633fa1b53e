//! The consumer's side of flow control. Each byte of a stream message is *held* from its arrival
//! until it is stored or dropped, and is then *owed* until a buffer ack returns it to the producer.
//! Every byte must be released exactly once, or the producer stalls or overruns the window.

use std::time::{Duration, Instant};

/// A few owed bytes are not worth a buffer ack of their own, but they wait no longer than this.
const MAX_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct ReceiveWindow {
    size: u64,
    held: u64,
    owed: u64,
    owed_since: Option<Instant>,
}

impl ReceiveWindow {
    pub(super) fn new(size: u32) -> Self {
        Self {
            size: size.into(),
            held: 0,
            owed: 0,
            owed_since: None,
        }
    }

    /// Whether a producer that keeps to the window could have sent one more message.
    pub(super) fn has_room(&self) -> bool {
        self.held < self.size
    }

    pub(super) fn hold(&mut self, bytes: u64) {
        self.held += bytes;
    }

    pub(super) fn release(&mut self, bytes: u64) {
        self.held -= bytes;
        self.owed += bytes;
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.owed_since?.checked_add(MAX_DELAY)
    }

    /// Returns the bytes to acknowledge, once over a fifth of the window is owed or the delay is
    /// up.
    pub(super) fn take_ack(&mut self, now: Instant) -> Option<u32> {
        if self.owed == 0 {
            return None;
        }
        self.owed_since.get_or_insert(now);
        if self.owed <= self.size / 5 && self.deadline().is_none_or(|at| now < at) {
            return None;
        }
        let bytes = u32::try_from(self.owed).unwrap_or(u32::MAX);
        self.owed -= u64::from(bytes);
        self.owed_since = None;
        Some(bytes)
    }
}
