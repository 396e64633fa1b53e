//! A server's running totals. Sessions add to them, and `ServerStats` reads them.

use crate::sync::Counter;

#[derive(Default)]
pub(super) struct ServerCounters {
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

impl ServerCounters {
    /// Records a value's length. A race may keep the shorter of two, which is fine for an estimate.
    pub(super) fn note_value(&self, bytes: usize) {
        if bytes as u64 > self.longest_value_bytes.get() {
            self.longest_value_bytes.set(bytes as u64);
        }
    }
}
