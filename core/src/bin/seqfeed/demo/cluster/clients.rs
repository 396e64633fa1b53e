//! The writers and the subscriber of the cluster's demo. They are tasks that run through the kill,
//! and record what they have seen.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use seqfeed::net::{ClusterClient, ClusterSubscription, Content, Write};
use seqfeed::{DurabilityLevel, Event, PartitionId, partition_of};
use tokio::sync::watch;

use super::{NODES, PARTITIONS};
use crate::demo::{Contents, apply_batch};

#[derive(Default)]
pub struct Observations {
    /// There is one writer for the partitions that each node starts with, so that one node's
    /// failure holds up no other writer.
    pub writers: [WriterProgress; NODES.len()],
    pub acknowledged: Contents,
    /// The subscriber's copy of the documents.
    pub received: Contents,
    /// Asks each writer to end after its current write.
    pub is_stopping: bool,
}

#[derive(Clone, Copy, Default)]
pub struct WriterProgress {
    pub writes: usize,
    pub longest_wait: Duration,
    pub has_stopped: bool,
}

/// Writes new documents to `partitions`, one after another. The client makes any repeats.
pub async fn write(
    mut cluster: ClusterClient,
    writer: usize,
    partitions: Vec<PartitionId>,
    seen: watch::Sender<Observations>,
) -> Result<()> {
    let keys = (0_u64..).map(|id| (id, format!("order:{id}").into_bytes()));
    for (id, key) in keys.filter(|(_, key)| partitions.contains(&partition_of(key, PARTITIONS))) {
        if seen.borrow().is_stopping {
            break;
        }
        let value = format!(r#"{{"id":{id}}}"#).into_bytes();
        let mut write = Write::set(key.clone(), Content::new(value.clone()));
        write.durability = Some(DurabilityLevel::PersistOnMajority.into());
        let began = Instant::now();
        cluster.write(&write).await.context("a write has failed")?;
        seen.send_modify(|seen| {
            let progress = &mut seen.writers[writer];
            progress.writes += 1;
            progress.longest_wait = progress.longest_wait.max(began.elapsed());
            seen.acknowledged.insert(key, value);
        });
    }
    seen.send_modify(|seen| seen.writers[writer].has_stopped = true);
    Ok(())
}

/// Applies the feed's events. It returns only if that fails.
pub async fn subscribe(
    mut feed: ClusterSubscription,
    seen: watch::Sender<Observations>,
) -> Result<()> {
    loop {
        match feed.recv().await.context("the subscriber has failed")? {
            Some(Event::Batch(batch)) => {
                seen.send_modify(|seen| apply_batch(&mut seen.received, &batch));
            }
            // The subscriber may have been sent more than the copy that is promoted has.
            Some(Event::Rollback(rollback)) => {
                let is_kept = |key: &[u8]| partition_of(key, PARTITIONS) != rollback.partition();
                seen.send_modify(|seen| seen.received.retain(|key, _| is_kept(key)));
                feed.resume(rollback.start_over())?;
            }
            event => bail!("the subscriber did not expect {event:?}"),
        }
    }
}
