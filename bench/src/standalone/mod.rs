//! The rows of `versus` that report several figures each, and not one ratio to a peer.

mod feed_cost;
mod idle;
mod latency;
mod replication;

pub use feed_cost::{commit_works, feed_cost};
pub use idle::idle_cpu;
pub use latency::latency;
pub use replication::{replica_apply, takeover_pause};

/// One measured quantity.
#[derive(Debug)]
pub struct Measurement {
    pub name: &'static str,
    pub value: f64,
}

impl Measurement {
    fn micros(name: &'static str, time: std::time::Duration) -> Self {
        let value = time.as_secs_f64() * 1e6;
        Self { name, value }
    }
}
