//! Asks the nodes what they hold, so that a wrong address does not replace the stream's documents.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use seqfeed::net::Client;
use seqfeed::{PartitionId, Role, Seqno};

use super::Failure;
use super::record::Record;
use crate::tail::{Checkpoint, Source};

/// The record keeps the oldest branch of this many partitions.
const KEPT_BRANCHES: usize = 16;

pub struct NodeHistory {
    pub partition_count: PartitionId,
    pub is_on_etcd: bool,
    /// The uuids of each partition's branches, newest first, for the partitions that have any.
    failover_logs: Vec<Vec<u64>>,
}

impl NodeHistory {
    /// Describes the first node to answer that has any of the partitions of `source`. Fails only if none answers.
    pub async fn read(addresses: &[String], source: &Source) -> Result<Self> {
        let asking = addresses.iter().map(|it| Self::read_one(it, source));
        let mut answers = FuturesUnordered::from_iter(asking);
        let mut best = Err(anyhow::anyhow!("no node has been given"));
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(history) if !history.failover_logs.is_empty() => return Ok(history),
                answer => best = best.or(answer),
            }
        }
        best
    }

    async fn read_one(address: &str, source: &Source) -> Result<Self> {
        let mut client = Client::connect(address, source.origin.client_config()?).await?;
        let partition_count = client.partition_count();
        let partitions = (0..partition_count).filter(|&id| source.reads(id));
        // A replica that has yet to copy anything does not show the cluster's history.
        let logs = (client.status(partitions).await?.into_iter())
            .filter(|it| it.info.role == Some(Role::Active) || it.info.high_seqno > Seqno::ZERO)
            .map(|it| Vec::from_iter(it.info.failover_log.iter().map(|branch| branch.uuid)));
        Ok(Self {
            partition_count,
            is_on_etcd: client.cluster_name().is_some(),
            failover_logs: logs.filter(|log| !log.is_empty()).collect(),
        })
    }

    /// A node that is restored from a backup lacks the position's branches, but still has these.
    pub fn oldest_branches(&self) -> BTreeSet<u64> {
        let oldest = self.failover_logs.iter().filter_map(|log| log.last());
        oldest.copied().take(KEPT_BRANCHES).collect()
    }

    /// Fails if the node has a history, and that has no branch in common with the last run's.
    pub fn check_continues(&self, record: &Record, checkpoint: &Checkpoint) -> Result<()> {
        let positions = (checkpoint.delivered.iter()).chain(checkpoint.printed.values());
        let mut known = record.oldest_branches.clone();
        known.extend(positions.map(|at| at.uuid()).filter(|&uuid| uuid != 0));
        let mut branches = self.failover_logs.iter().flatten().peekable();
        ensure!(
            known.is_empty() || branches.peek().is_none() || branches.any(|it| known.contains(it)),
            Failure::Mismatch(
                "the node shares no history with the position, so it is another node or has lost its data"
                    .into()
            )
        );
        Ok(())
    }
}
