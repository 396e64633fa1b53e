//! The rows of `versus` that report several figures each, and not one ratio to a peer.

mod etcd_load;
mod feed_cost;
mod idle;
mod latency;
mod node;
mod replication;
mod sqlite;

pub use feed_cost::{commit_works, feed_cost};
pub use idle::idle_cpu;
pub use latency::latency;
pub use node::{NODE_ROWS, NodeRow, NodeRun};
pub use replication::{replica_apply, takeover_pause};
pub use sqlite::{SQLITE_WORKS, SqliteWork, sqlite_feed_cost};

/// One measured quantity.
#[derive(Debug)]
pub struct Measurement {
    pub name: String,
    pub value: f64,
}

impl Measurement {
    fn new(name: impl Into<String>, value: f64) -> Self {
        let name = name.into();
        Self { name, value }
    }

    fn all<const N: usize>(figures: [(&'static str, f64); N]) -> Vec<Self> {
        figures.map(|(name, value)| Self::new(name, value)).into()
    }

    /// Returns the median of each figure. There must be a run, and all must have the same figures.
    fn medians(runs: &[Vec<Self>]) -> Vec<Self> {
        let median = |(index, first): (usize, &Self)| Self {
            name: first.name.clone(),
            value: median_of(runs.iter().map(|run| run[index].value)),
        };
        runs[0].iter().enumerate().map(median).collect()
    }

    fn micros(name: &'static str, time: std::time::Duration) -> Self {
        Self::new(name, time.as_secs_f64() * 1e6)
    }
}

/// There must be at least one figure.
fn median_of(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
