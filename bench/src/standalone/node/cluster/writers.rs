//! The clients that make durable writes to a cluster, and record how long each has waited.
//!
//! The load is open: a write is due at a set time, and is timed from then. Its clients each write to
//! all partitions. A probe has connections of its own, and always has one write to its partition
//! under way, so its writes cover all of a pause, and wait behind no other partition's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use seqfeed::net::{ClusterClient, Content, Refusal, RoutingConfig, Write};
use seqfeed::{DurabilityLevel, PartitionId};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use crate::workload::Size;

const LOAD_CLIENTS: u32 = 8;

/// One write, with all its tries.
pub struct TimedWrite {
    pub partition: PartitionId,
    pub due: Instant,
    pub ended: Instant,
    pub has_failed: bool,
    write: Write,
}

fn durable_write() -> Write {
    let key = fastrand::u128(..).to_be_bytes();
    let value = Vec::from_iter(key.into_iter().cycle().take(Size::Small.value_bytes()));
    let mut write = Write::set(key, Content::new(value));
    write.durability = Some(DurabilityLevel::PersistOnMajority.into());
    write
}

pub fn write_to(cluster: &ClusterClient, partition: PartitionId) -> Write {
    let mut write = durable_write();
    while cluster.partition_of(&write.key.bytes) != partition {
        write.key.bytes.fill_with(|| fastrand::u8(..));
    }
    write
}

/// Sends `writes`, which each come with when they were due, until all have ended.
pub async fn write_all(
    cluster: &mut ClusterClient,
    mut writes: Vec<(Write, Instant)>,
) -> Result<Vec<TimedWrite>> {
    let mut timed = Vec::new();
    let mut record = |cluster: &ClusterClient, (write, due): (Write, _), has_failed| {
        timed.push(TimedWrite {
            partition: cluster.partition_of(&write.key.bytes),
            due,
            ended: Instant::now(),
            has_failed,
            write,
        });
    };
    while !writes.is_empty() {
        for (write, _) in &writes {
            cluster.start_write(write).await?;
        }
        for sent in std::mem::take(&mut writes) {
            let outcome = cluster.finish_write().await?;
            match outcome.unwrap_or(Err(Refusal::Ambiguous)) {
                Err(refusal) if cluster.may_repeat(&sent.0, &refusal) => writes.push(sent),
                outcome => record(cluster, sent, outcome.is_err()),
            }
        }
        // One write waits as the client's own retries do, and the rest are then sent together.
        if let Some(refused) = writes.pop() {
            let has_failed = cluster.write(&refused.0).await.is_err();
            record(cluster, refused, has_failed);
        }
    }
    Ok(timed)
}

type Task = JoinHandle<Result<Vec<TimedWrite>>>;

/// Clients that write on a thread of their own, until they are finished.
pub struct Writers {
    tasks: Vec<Task>,
    is_stopping: Arc<AtomicBool>,
    routing: RoutingConfig,
    runtime: Runtime,
}

impl Writers {
    fn new(routing: RoutingConfig) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        Ok(Self {
            tasks: Vec::new(),
            is_stopping: Arc::default(),
            routing,
            runtime: builder.worker_threads(1).enable_all().build()?,
        })
    }

    fn connect(&self) -> Result<ClusterClient> {
        Ok((self.runtime).block_on(ClusterClient::connect(&self.routing))?)
    }

    /// Starts the load. A client that falls behind sends all the writes that are due together.
    pub fn load(routing: RoutingConfig, per_second: u32) -> Result<Self> {
        let mut writers = Self::new(routing)?;
        let clients = (0..LOAD_CLIENTS).map(|_| writers.connect());
        let clients = clients.collect::<Result<Vec<_>>>()?;
        let (start, interval) = (Instant::now(), Duration::from_secs(1) / per_second);
        for (index, mut cluster) in (0..).zip(clients) {
            let is_stopping = Arc::clone(&writers.is_stopping);
            writers.tasks.push(writers.runtime.spawn(async move {
                let (mut due, mut timed) = (start + index * interval, Vec::new());
                loop {
                    tokio::time::sleep_until(due.into()).await;
                    // This is read first, so that every write which was due by the stop is made.
                    let is_last = is_stopping.load(Relaxed);
                    let (now, mut writes) = (Instant::now(), Vec::new());
                    while due <= now {
                        writes.push((durable_write(), due));
                        due += LOAD_CLIENTS * interval;
                    }
                    timed.extend(write_all(&mut cluster, writes).await?);
                    if is_last {
                        return Ok(timed);
                    }
                }
            }));
        }
        Ok(writers)
    }

    /// Starts a probe for each of `partitions`. A write is due as soon as the last has ended.
    pub fn probes(routing: RoutingConfig, partitions: &[PartitionId]) -> Result<Self> {
        let mut writers = Self::new(routing)?;
        for &partition in partitions {
            let (mut cluster, is_stopping) = (writers.connect()?, Arc::clone(&writers.is_stopping));
            writers.tasks.push(writers.runtime.spawn(async move {
                let (write, mut timed) = (write_to(&cluster, partition), Vec::<TimedWrite>::new());
                while !is_stopping.load(Relaxed) {
                    let due = timed.last().map_or_else(Instant::now, |last| last.ended);
                    timed.extend(write_all(&mut cluster, vec![(write.clone(), due)]).await?);
                }
                Ok(timed)
            }));
        }
        Ok(writers)
    }

    /// Stops the clients, checks that each acknowledged write can be read, and returns all writes.
    pub fn finish(self) -> Result<Vec<TimedWrite>> {
        self.is_stopping.store(true, Relaxed);
        let mut cluster = self.connect()?;
        self.runtime.block_on(async {
            let mut timed = Vec::new();
            for task in self.tasks {
                timed.extend(task.await??);
            }
            let acknowledged = timed.iter().filter(|it| !it.has_failed);
            let mut writes = Vec::from_iter(acknowledged.map(|it| &it.write));
            // A probe repeats one write.
            writes.dedup();
            for write in writes {
                let found = cluster.get(&write.key).await?.map(|it| it.content);
                ensure!(found == write.content, "an acknowledged write is lost");
            }
            Ok(timed)
        })
    }
}

pub fn failures(writes: &[TimedWrite]) -> usize {
    writes.iter().filter(|it| it.has_failed).count()
}
