//! A server's running totals.

use crate::sync::Counter;

#[derive(Default)]
pub(super) struct Counters {
    pub(super) refused_connections: Counter,
    pub(super) failed_logins: Counter,
    pub(super) reads: Counter,
    pub(super) writes: Counter,
    pub(super) refusals: Counter,
    pub(super) received_bytes: Counter,
    pub(super) sent_bytes: Counter,
    /// The longest value that has been read or written.
    pub(super) longest_value_bytes: Counter,
}

impl Counters {
    /// Two at once may keep the shorter, which is good enough for a guess.
    pub(super) fn note_value(&self, bytes: usize) {
        if bytes as u64 > self.longest_value_bytes.get() {
            self.longest_value_bytes.set(bytes as u64);
        }
    }
}
