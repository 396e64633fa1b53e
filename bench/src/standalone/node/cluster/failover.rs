//! The row `cluster_failover`: the time from a kill until each of the node's partitions has
//! acknowledged a durable write again.

use std::thread::sleep;
use std::time::Instant;

use anyhow::{Result, ensure};
use seqfeed::net::ClusterClient;

use super::ServedCluster;
use super::writers::{Writers, failures, write_all, write_to};
use crate::peers::etcd::{CountingProxy, Etcd, NO_ETCD};
use crate::process::wait_until;
use crate::standalone::node::{NodeRowResult, NodeRun};
use crate::standalone::{Measurement, median_of};
use crate::tcp::runtime;

pub fn failover(run: &NodeRun) -> NodeRowResult {
    let Some(etcd) = Etcd::start()? else {
        return Ok(Err(NO_ETCD));
    };
    let proxies = etcd.addresses.iter().map(|it| CountingProxy::start(it));
    let proxies = proxies.collect::<Result<Vec<_>>>()?;
    let mut cluster = ServedCluster::start(run, proxies.iter().map(|proxy| proxy.url.clone()))?;
    let (scale, runtime) = (cluster.scale, runtime()?);
    let (mut seconds, mut failed) = (Vec::new(), 0);
    for (node, proxy) in proxies.iter().enumerate().take(scale.rounds) {
        let partitions = cluster.active_on(node)?;
        ensure!(!partitions.is_empty(), "a node has no partitions");
        let mut client = runtime.block_on(ClusterClient::connect(&cluster.routing()))?;
        let writes = Vec::from_iter(partitions.iter().map(|&id| write_to(&client, id)));
        let load = Writers::load(cluster.routing(), scale.writes_per_second)?;
        sleep(scale.warm_up);

        // The worst time for a kill is just after a renewal, when the whole lease is left.
        let renewals = proxy.traffic().renewals;
        wait_until("a lease is renewed", || {
            Ok(proxy.traffic().renewals > renewals)
        })?;
        let killed = Instant::now();
        cluster.nodes[node].kill()?;
        let writes = writes.into_iter().map(|write| (write, killed)).collect();
        let writes = runtime.block_on(write_all(&mut client, writes))?;
        seconds.push(killed.elapsed().as_secs_f64());
        ensure!(failures(&writes) == 0, "a partition has not failed over");

        failed += failures(&load.finish()?);
        cluster.nodes[node].restart()?;
        cluster.wait_until_settled()?;
    }
    Ok(Ok(Measurement::all([
        ("median_seconds", median_of(seconds.iter().copied())),
        ("longest_seconds", seconds.into_iter().fold(0.0, f64::max)),
        ("failed_writes", failed as f64),
    ])))
}
