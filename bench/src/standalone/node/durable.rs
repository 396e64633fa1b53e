//! The rows `node_durable_syncs` and `durable_vs_etcd`: durable puts to three nodes.
//!
//! Each client has a connection, and one put of a new random key under way. One thread runs them all.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use seqfeed::DurabilityLevel::{self, Majority, PersistOnMajority};
use seqfeed::net::{Client, Content, Write};
use tokio::task::JoinSet;

use super::served::ServedNode;
use super::{NodeRowResult, NodeRun};
use crate::peers::etcd::{Etcd, EtcdClient, NO_ETCD};
use crate::standalone::{Measurement, median_of};
use crate::tcp::runtime;
use crate::workload::{KEY_BYTES, Size};

const VALUE: &[u8] = &[7; Size::Small.value_bytes()];
/// For each count of clients, the names of: the ratio and our rate with `PersistOnMajority`, etcd's
/// rate, and the ratio with `Majority`.
const FIGURES: [(usize, [&str; 4]); 2] = [
    (1, ["ratio_1", "seqfeed_1", "etcd_1", "memory_ratio_1"]),
    (64, ["ratio_64", "seqfeed_64", "etcd_64", "memory_ratio_64"]),
];

enum DurableClient {
    Node(Box<Client>, DurabilityLevel),
    Etcd(EtcdClient),
}

impl DurableClient {
    async fn put(&mut self) -> Result<()> {
        let key: [u8; KEY_BYTES] = fastrand::u128(..).to_be_bytes();
        match self {
            Self::Node(client, level) => {
                let mut write = Write::set(key, Content::new(VALUE));
                write.durability = Some((*level).into());
                let started = client.start_write(&write);
                client.finish_write(started).await??;
            }
            Self::Etcd(client) => client.put(&key, VALUE).await?,
        }
        Ok(())
    }
}

/// Counts the syncs for puts that come one after another.
pub fn syncs(run: &NodeRun) -> Result<Vec<Measurement>> {
    let puts = if run.brief { 20 } else { 1000 };
    let [active, replica, _other] = ServedNode::start_three(&run.program)?;
    let syncs = |node: &ServedNode| {
        node.usage_at_rest()
            .and_then(|_| node.metric("syncs_total"))
    };
    let before = (syncs(&active)?, syncs(&replica)?);
    runtime()?.block_on(async {
        let mut client = DurableClient::Node(active.connect().await?.into(), PersistOnMajority);
        for _ in 0..puts {
            client.put().await?;
        }
        anyhow::Ok(())
    })?;
    let per_put = |node, before| anyhow::Ok((syncs(node)? - before) as f64 / f64::from(puts));
    Ok(Measurement::all([
        ("active_syncs_per_put", per_put(&active, before.0)?),
        ("replica_syncs_per_put", per_put(&replica, before.1)?),
    ]))
}

/// Has each client put for `time`. Returns how many puts there were, and their rate.
async fn put_for(clients: Vec<DurableClient>, time: Duration) -> Result<(u64, f64)> {
    let start = Instant::now();
    let tasks = JoinSet::from_iter(clients.into_iter().map(|mut client| async move {
        let mut puts = 0;
        while puts == 0 || start.elapsed() < time {
            client.put().await?;
            puts += 1;
        }
        Ok(puts)
    }));
    let puts: u64 = tasks.join_all().await.into_iter().sum::<Result<_>>()?;
    Ok((puts, puts as f64 / start.elapsed().as_secs_f64()))
}

async fn node_rate(
    node: &ServedNode,
    level: DurabilityLevel,
    (count, time): (usize, Duration),
) -> Result<f64> {
    let (before, mut clients) = (node.metric("changes_total")?, Vec::new());
    for _ in 0..count {
        clients.push(DurableClient::Node(node.connect().await?.into(), level));
    }
    let (puts, rate) = put_for(clients, time).await?;
    // A durable write takes a seqno for its prepare, and one for its commit.
    ensure!(
        node.metric("changes_total")? == before + 2 * puts,
        "the node has other changes"
    );
    Ok(rate)
}

async fn etcd_rate(etcd: &Etcd, (count, time): (usize, Duration)) -> Result<f64> {
    let ((leader, before), mut clients) = (etcd.leader().await?, Vec::new());
    for _ in 0..count {
        clients.push(DurableClient::Etcd(EtcdClient::connect(leader).await?));
    }
    let (puts, rate) = put_for(clients, time).await?;
    ensure!(
        etcd.leader().await?.1 == before + puts,
        "etcd has other changes"
    );
    Ok(rate)
}

/// etcd syncs a write on a majority, so the ratio is for `PersistOnMajority`. The sides take turns.
pub fn against_etcd(run: &NodeRun) -> NodeRowResult {
    let Some(etcd) = Etcd::start_tuned()? else {
        return Ok(Err(NO_ETCD));
    };
    let nodes = ServedNode::start_three(&run.program)?;
    let time = Duration::from_millis(if run.brief { 30 } else { 1000 });
    let (runtime, mut measurements) = (runtime()?, Vec::new());
    for (clients, names) in FIGURES {
        let round = async || {
            let ours = node_rate(&nodes[0], PersistOnMajority, (clients, time)).await?;
            // Each side gets time for the work that it has put off, or the other would pay for it.
            tokio::time::sleep(time).await;
            let theirs = etcd_rate(&etcd, (clients, time)).await?;
            tokio::time::sleep(time).await;
            let in_memory = node_rate(&nodes[0], Majority, (clients, time)).await?;
            Ok([ours / theirs, ours, theirs, in_memory / theirs])
        };
        // The first round warms both sides.
        let rounds = (0..=run.rounds).map(|_| runtime.block_on(round()));
        let rounds = rounds.collect::<Result<Vec<_>>>()?;
        measurements.extend(names.into_iter().enumerate().map(|(figure, name)| {
            let value = median_of(rounds[1..].iter().map(|round| round[figure]));
            Measurement::new(name, value)
        }));
    }
    Ok(Ok(measurements))
}
