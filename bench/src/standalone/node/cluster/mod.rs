//! The rows `cluster_failover` and `cluster_handover`: three nodes on etcd, under durable writes,
//! of which one is killed or stopped in each round, and started again.

mod failover;
mod handover;
mod writers;

pub use failover::failover;
pub use handover::handover;

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use seqfeed::PartitionId;
use seqfeed::net::{ClusterStatus, RoutingConfig};

use super::NodeRun;
use super::served::ServedNode;
use crate::process::wait_until;
use crate::tcp::runtime;

const NAMES: [&str; 3] = ["a", "b", "c"];
/// A status costs its node some work, which should not disturb what is measured.
const STATUS_INTERVAL: Duration = Duration::from_millis(200);

/// The sizes of a run.
#[derive(Clone, Copy)]
struct Scale {
    partitions: u16,
    lease: &'static str,
    writes_per_second: u32,
    /// Each round takes the next node.
    rounds: usize,
    /// How long the load runs before a node is killed or stopped.
    warm_up: Duration,
}

impl Scale {
    fn of(run: &NodeRun) -> Self {
        match run.brief {
            true => Self {
                partitions: 48,
                lease: "2s",
                writes_per_second: 100,
                rounds: 1,
                warm_up: Duration::from_millis(200),
            },
            false => Self {
                partitions: 1024,
                lease: "5s",
                writes_per_second: 1000,
                rounds: NAMES.len().min(run.rounds.into()),
                warm_up: Duration::from_secs(1),
            },
        }
    }
}

struct ServedCluster {
    nodes: Vec<ServedNode>,
    scale: Scale,
}

impl ServedCluster {
    /// `etcd` has a URL for each node.
    fn start(run: &NodeRun, etcd: impl Iterator<Item = String>) -> Result<Self> {
        let scale = Scale::of(run);
        let partitions = scale.partitions.to_string();
        let start = |(name, url): (&str, String)| {
            let options = [
                ["--name", name],
                ["--etcd", &url],
                ["--cluster", "bench"],
                ["--lease", scale.lease],
                ["--partitions", &partitions],
            ];
            ServedNode::start(&run.program, options.as_flattened())
        };
        let nodes = NAMES.into_iter().zip(etcd).map(start);
        let nodes = nodes.collect::<Result<_>>()?;
        let cluster = Self { nodes, scale };
        cluster.wait_until_settled().map(|()| cluster)
    }

    fn routing(&self) -> RoutingConfig {
        RoutingConfig::new(self.nodes.iter().map(|node| &node.address))
    }

    fn status(&self, node: usize) -> Result<ClusterStatus> {
        runtime()?.block_on(async { Ok(self.nodes[node].connect().await?.cluster_status().await?) })
    }

    /// Returns the partitions that are active on `node`, as its neighbour has them.
    fn active_on(&self, node: usize) -> Result<Vec<PartitionId>> {
        let all = (0..).zip(self.status((node + 1) % NAMES.len())?.partitions);
        let own = all.filter(|(_, placement)| placement.active.as_deref() == Some(NAMES[node]));
        Ok(own.map(|(partition, _)| partition).collect())
    }

    /// Waits until no node reports a problem. A partition that is yet to move back counts as one.
    fn wait_until_settled(&self) -> Result<()> {
        wait_until("the cluster has settled", || {
            sleep(STATUS_INTERVAL);
            for node in 0..NAMES.len() {
                if !self.status(node)?.problems.is_empty() {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }
}
