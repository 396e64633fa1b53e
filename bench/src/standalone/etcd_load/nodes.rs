//! A cluster of `Node`s in this process, on memory stores, which reach etcd through one proxy.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use seqfeed::net::{EtcdConfig, Node};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, DurabilityLevel, Edit, Engine, PartitionId, Role, SyncWrite};
use tokio::runtime::Runtime;

use crate::peers::etcd::CountingProxy;
use crate::process::{wait_until, wait_up_to};
use crate::tcp::{RuntimeThread, runtime};
use crate::workload::Size;

const MEMORY_BUDGET_BYTES: usize = 8 << 20;
const FORM_TIMEOUT: Duration = Duration::from_secs(120);
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);
const VALUE: &[u8] = &[7; Size::Small.value_bytes()];

/// Dropping it is a crash to the others: its connections close, and its lease is left to end.
struct LocalNode {
    node: Node,
    /// Each node has a thread of its own, so that one which is busy does not hold up the others.
    thread: RuntimeThread,
    engine: Engine,
}

/// Returns a node that does not register with etcd until its runtime is run.
fn open_node(id: usize, partitions: u16, etcd: &EtcdConfig) -> Result<(Node, Runtime, Engine)> {
    let config = Config::new()
        .partitions(partitions)
        .role(Role::Replica)
        .memory_budget_bytes(MEMORY_BUDGET_BYTES);
    let (engine, runtime) = (Engine::open(MemoryStore::new(), config)?, runtime()?);
    let builder = Node::builder(&engine, format!("n{id}"), "127.0.0.1:0").cluster(etcd.clone());
    Ok((runtime.block_on(builder.start())?, runtime, engine))
}

impl LocalNode {
    fn is_active(&self, partition: PartitionId) -> bool {
        (self.engine.partition(partition)).is_ok_and(|it| it.info().role == Some(Role::Active))
    }
}

pub struct LocalCluster {
    nodes: Vec<LocalNode>,
    partitions: u16,
    pub name: String,
    pub proxy: CountingProxy,
}

impl LocalCluster {
    /// Starts all the nodes at once, and returns the time until the partitions are spread over them.
    pub fn form(
        etcd: &str,
        count: usize,
        partitions: u16,
        lease: Duration,
    ) -> Result<(Self, Duration)> {
        let (proxy, name) = (CountingProxy::start(etcd)?, format!("p{partitions}"));
        let config = EtcdConfig::new([&proxy.url], &name).lease(lease);
        let opened = (0..count).map(|id| open_node(id, partitions, &config));
        let opened = opened.collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        let nodes = opened.into_iter().map(|(node, runtime, engine)| LocalNode {
            node,
            thread: RuntimeThread::start(runtime),
            engine,
        });
        let cluster = Self {
            nodes: nodes.collect(),
            partitions,
            name,
            proxy,
        };
        wait_up_to(FORM_TIMEOUT, "the cluster has formed", || {
            sleep(HEALTH_INTERVAL);
            Ok(cluster.problem().is_none())
        })
        .with_context(|| cluster.problem().unwrap_or_default())?;
        Ok((cluster, start.elapsed()))
    }

    /// Returns the first problem that any node reports. A move that is yet to be made is one.
    pub fn problem(&self) -> Option<String> {
        (self.nodes.iter()).find_map(|it| it.node.health().problems.into_iter().next())
    }

    /// Starts a durable write of a new key, on the node where `partition` is active.
    fn start_write(&self, partition: PartitionId) -> Result<SyncWrite> {
        let active = self.nodes.iter().find(|node| node.is_active(partition));
        let engine = &active.context("a partition has no active copy")?.engine;
        let key = fastrand::u128(..).to_be_bytes();
        let edit = Edit::put(&key, VALUE);
        Ok(engine.prepare(partition, edit, DurabilityLevel::PersistOnMajority)?)
    }

    /// Makes `count` durable writes together, to random partitions.
    pub fn write(&self, count: u32) -> Result<()> {
        let writes = (0..count).map(|_| self.start_write(fastrand::u16(..self.partitions)));
        for write in writes.collect::<Result<Vec<_>>>()? {
            write.wait()?;
        }
        Ok(())
    }

    /// Drops a node. Returns the time until each of its partitions has acknowledged a write again.
    pub fn fail_over(&mut self) -> Result<Duration> {
        let lost = self.nodes.pop().context("there is no node")?;
        let mut waiting = Vec::from_iter((0..self.partitions).filter(|&id| lost.is_active(id)));
        ensure!(!waiting.is_empty(), "a node has no partitions");
        let start = Instant::now();
        drop(lost);
        wait_until("the partitions have failed over", || {
            let writes = Vec::from_iter(waiting.iter().map(|&id| self.start_write(id)));
            let mut outcomes = writes.into_iter().map(|write| anyhow::Ok(write?.wait()?));
            waiting.retain(|_| !matches!(outcomes.next(), Some(Ok(_))));
            Ok(waiting.is_empty())
        })?;
        Ok(start.elapsed())
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        // All the nodes end before any thread is waited for, so that none starts a failover.
        let rest = Vec::from_iter(self.nodes.drain(..).map(|it| (it.thread, it.engine)));
        drop(rest);
    }
}
