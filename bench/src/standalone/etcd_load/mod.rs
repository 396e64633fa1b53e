//! The rows `etcd_load_*`: what a settled cluster asks of etcd, when it is idle and under writes.
//!
//! Two clusters have the same number of nodes, and few or many partitions. Each has its own proxy,
//! so they are measured at the same time. Only the one with many is timed, while it runs alone.

mod nodes;

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::Measurement;
use super::node::{NodeRowResult, NodeRun};
use crate::peers::etcd::{Etcd, NO_ETCD};
use crate::tcp::runtime;
use nodes::LocalCluster;

/// A node's slowest routine request comes this often, so a window has a fair share of each kind.
const WINDOW: Duration = Duration::from_secs(15);
const WRITES_PER_SECOND: u32 = 500;
const BATCH_WRITES: u32 = 50;
/// Nodes connect in pairs, and this process has both ends of every connection.
const OPEN_FILES: u64 = 16_384;

/// Runs `work`, which returns how many writes it has made to each cluster, and reports the rates.
fn measure(
    phase: &str,
    clusters: [&LocalCluster; 2],
    work: impl FnOnce() -> Result<u32>,
) -> Result<Vec<Measurement>> {
    let traffic = || clusters.map(|cluster| cluster.proxy.traffic());
    let (before, start) = (traffic(), Instant::now());
    let writes = work()?;
    let (after, seconds) = (traffic(), start.elapsed().as_secs_f64());
    let rate = |name: String, count: u64| {
        Measurement::new(format!("{name}_per_second"), count as f64 / seconds)
    };
    let mut figures = Vec::from_iter((writes > 0).then(|| rate("writes".into(), writes.into())));
    for ((cluster, before), after) in clusters.into_iter().zip(before).zip(after) {
        if let Some(problem) = cluster.problem() {
            bail!("a cluster has not stayed settled: {problem}");
        }
        let name = |unit| format!("{}_{phase}_{unit}", cluster.name);
        figures.push(rate(name("requests"), after.requests - before.requests));
        figures.push(rate(name("bytes"), after.bytes - before.bytes));
    }
    Ok(figures)
}

pub(super) fn etcd_load(run: &NodeRun, nodes: usize) -> NodeRowResult {
    let Some(etcd) = Etcd::start()? else {
        return Ok(Err(NO_ETCD));
    };
    rlimit::increase_nofile_limit(OPEN_FILES)?;
    let (nodes, partitions, lease, window) = match run.brief {
        true => (nodes.min(4), [8, 32], 2, Duration::from_millis(500)),
        false => (nodes, [64, 1024], 5, WINDOW),
    };
    let lease = Duration::from_secs(lease);
    let form = |partitions| LocalCluster::form(&etcd.addresses[0], nodes, partitions, lease);

    let (mut large, form_time) = form(partitions[1])?;
    let form_traffic = large.proxy.traffic();
    let key = format!("/seqfeed/{}/map", large.name);
    let (map_bytes, map_changes) = runtime()?.block_on(etcd.size_and_version(&key))?;
    let mut figures = Measurement::all([
        ("form_seconds", form_time.as_secs_f64()),
        ("form_map_changes", map_changes as f64),
        ("form_requests", form_traffic.requests as f64),
        ("form_megabytes", form_traffic.bytes as f64 / 1e6),
        ("map_bytes", map_bytes as f64),
    ]);

    let (small, _) = form(partitions[0])?;
    figures.extend(measure("idle", [&small, &large], || {
        sleep(window);
        Ok(0)
    })?);
    figures.extend(measure("busy", [&small, &large], || {
        let (start, mut writes) = (Instant::now(), 0);
        while start.elapsed() < window {
            small.write(BATCH_WRITES).and(large.write(BATCH_WRITES))?;
            writes += BATCH_WRITES;
            let due = Duration::from_secs(writes.into()) / WRITES_PER_SECOND;
            sleep(due.saturating_sub(start.elapsed()));
        }
        Ok(writes)
    })?);
    drop(small);

    let failover = large.fail_over()?.as_secs_f64();
    figures.push(Measurement::new("failover_seconds", failover));
    Ok(Ok(figures))
}
