//! The rows that measure `seqfeed serve` as a process, with its default settings. They need Linux,
//! and the built command. Each starts its own nodes on loopback, and stops them.
//! The rows of `etcd_load` are listed here too, since they are skipped in the same way.

mod cluster;
mod durable;
mod forward;
mod load;
mod served;

use std::path::PathBuf;

use anyhow::Result;

use super::Measurement;
use super::etcd_load::etcd_load;

#[derive(Debug)]
pub struct NodeRun {
    /// The `seqfeed` command.
    pub program: PathBuf,
    pub rounds: u16,
    pub brief: bool,
}

/// The inner error says why the row is skipped.
pub(super) type NodeRowResult = Result<Result<Vec<Measurement>, &'static str>>;

#[derive(Debug)]
pub struct NodeRow {
    pub name: &'static str,
    measure: fn(&NodeRun) -> NodeRowResult,
}

impl NodeRow {
    pub fn run(&self, run: &NodeRun) -> NodeRowResult {
        match (cfg!(target_os = "linux"), run.program.is_file()) {
            (false, _) => Ok(Err("it needs Linux")),
            (_, false) => Ok(Err(
                "it needs the command: cargo build --release --features cli",
            )),
            _ => (self.measure)(run),
        }
    }
}

pub const NODE_ROWS: &[NodeRow] = &[
    NodeRow {
        name: "node_load_growth",
        measure: |run| load::growth(run).map(Ok),
    },
    NodeRow {
        name: "node_get_during_load",
        measure: |run| load::get_latency(run).map(Ok),
    },
    NodeRow {
        name: "node_durable_syncs",
        measure: |run| durable::syncs(run).map(Ok),
    },
    NodeRow {
        name: "durable_vs_etcd",
        measure: durable::against_etcd,
    },
    NodeRow {
        name: "forward_vs_publisher",
        measure: forward::against_publisher,
    },
    NodeRow {
        name: "cluster_failover",
        measure: cluster::failover,
    },
    NodeRow {
        name: "cluster_handover",
        measure: cluster::handover,
    },
    NodeRow {
        name: "etcd_load_3",
        measure: |run| etcd_load(run, 3),
    },
    NodeRow {
        name: "etcd_load_8",
        measure: |run| etcd_load(run, 8),
    },
    NodeRow {
        name: "etcd_load_32",
        measure: |run| etcd_load(run, 32),
    },
];
