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
}
