//! `seqfeed demo --cluster`: etcd and three nodes as child processes, of which one is killed under
//! load and started again.
//!
//! The demo fails unless no write fails, the node gets its partitions back, every acknowledged write
//! can be read, and a subscriber that ran throughout has the same documents as the store.

mod clients;
mod processes;

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use seqfeed::net::{
    Client, ClientConfig, ClusterClient, ClusterStatus, ClusterSubscription, RoutingConfig,
};
use seqfeed::{PartitionId, Request};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{Contents, checksum, differing_keys};
use clients::Observations;
use processes::Processes;

const NODES: [&str; 3] = ["a", "b", "c"];
/// The index of the node that is killed.
const KILLED: usize = 1;
const PARTITIONS: u16 = 48;
const LEASE: &str = "5s";
/// How many writes each writer makes before the demo takes its next step.
const WRITES_PER_STEP: usize = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(60);

struct Demo {
    processes: Processes,
    etcd: String,
    addresses: Vec<String>,
    seen: watch::Sender<Observations>,
}

pub fn run(out: &mut impl Write) -> Result<()> {
    crate::block_on(run_with(Processes::new()?, out))
}

async fn run_with(processes: Processes, out: &mut impl Write) -> Result<()> {
    let mut demo = Demo {
        etcd: processes.start_etcd().await?,
        processes,
        addresses: Vec::new(),
        seen: watch::Sender::default(),
    };
    writeln!(
        out,
        "etcd and three nodes on loopback, in a temporary folder: {PARTITIONS} partitions, 3 copies of each, and a lease of {LEASE}."
    )?;
    for name in NODES {
        let address = demo.start_node(name, "127.0.0.1:0").await?;
        demo.addresses.push(address);
    }
    let shares = demo.wait_until_settled("the cluster to form").await?;
    for ((name, address), share) in NODES.iter().zip(&demo.addresses).zip(&shares) {
        let count = share.len();
        writeln!(out, "  {name} at {address} is active for {count} of them.")?;
    }

    let (routing, mut clients) = (RoutingConfig::new(&demo.addresses), JoinSet::new());
    let feed = ClusterSubscription::connect(&routing, Request::from_start());
    let feed = (tokio::time::timeout(TIMEOUT, feed).await).context("cannot subscribe")??;
    clients.spawn(clients::subscribe(feed, demo.seen.clone()));
    for (writer, share) in shares.into_iter().enumerate() {
        let cluster = ClusterClient::connect(&routing).await?;
        clients.spawn(clients::write(cluster, writer, share, demo.seen.clone()));
    }
    let clients = async {
        while let Some(outcome) = clients.join_next().await {
            outcome??;
        }
        anyhow::Ok(())
    };
    let steps = async {
        demo.kill_a_node(out).await?;
        demo.restart_it(out).await?;
        demo.check(&routing, out).await
    };
    tokio::select! {
        outcome = steps => outcome,
        Err(cause) = clients => Err(cause),
    }
}

impl Demo {
    async fn start_node(&self, name: &'static str, address: &str) -> Result<String> {
        let partitions = PARTITIONS.to_string();
        let options = [
            ["--listen", address],
            ["--etcd", &self.etcd],
            ["--cluster", "demo"],
            ["--lease", LEASE],
            ["--partitions", &partitions],
        ];
        (self.processes.start_node(name, options.as_flattened())).await
    }

    /// Waits until no node reports a problem, and each is active for its share. Returns the shares.
    async fn wait_until_settled(&self, what: &str) -> Result<[Vec<PartitionId>; NODES.len()]> {
        let settled = async || {
            self.processes.check_running()?;
            let mut shares = None;
            for address in &self.addresses {
                let mut node = Client::connect(address, &ClientConfig::new()).await?;
                let status = node.cluster_status().await?;
                let found = NODES.map(|name| active_on(&status, name));
                let is_fair = |share: &Vec<_>| share.len() == usize::from(PARTITIONS) / NODES.len();
                if !status.problems.is_empty() || !found.iter().all(is_fair) {
                    return Ok(None);
                }
                shares = Some(found);
            }
            Ok(shares)
        };
        wait_for(what, settled).await
    }

    async fn wait_until(&self, what: &str, is_met: impl Fn(&Observations) -> bool) -> Result<()> {
        let check = async || {
            self.processes.check_running()?;
            Ok(is_met(&self.seen.borrow()).then_some(()))
        };
        wait_for(what, check).await
    }

    /// Waits until every writer has made some more writes.
    async fn wait_for_writes(&self) -> Result<()> {
        let goals = (self.seen.borrow().writers).map(|it| it.writes + WRITES_PER_STEP);
        let are_met = |seen: &Observations| {
            (seen.writers.iter().zip(goals)).all(|(writer, goal)| writer.writes >= goal)
        };
        self.wait_until("writes to go on", are_met).await
    }

    /// Prints what each writer has done since the last report.
    fn report_writers(&self, out: &mut impl Write) -> Result<()> {
        let mut writers = Default::default();
        (self.seen).send_modify(|seen| writers = std::mem::take(&mut seen.writers));
        for (name, writer) in NODES.iter().zip(writers) {
            let (writes, seconds) = (writer.writes, writer.longest_wait.as_secs_f64());
            writeln!(
                out,
                "  {name}'s partitions took {writes:>5} writes, and the slowest waited {seconds:.2} s."
            )?;
        }
        Ok(())
    }

    async fn kill_a_node(&self, out: &mut impl Write) -> Result<()> {
        writeln!(
            out,
            "\nThree writers make durable writes, and a subscriber reads them."
        )?;
        self.wait_for_writes().await?;
        self.report_writers(out)?;
        let name = NODES[KILLED];
        self.processes.kill(name)?;
        writeln!(
            out,
            "\nKilled {name} with SIGKILL. The others take its partitions once its lease ends."
        )?;
        self.wait_for_writes().await?;
        self.report_writers(out)
    }

    async fn restart_it(&self, out: &mut impl Write) -> Result<()> {
        let (name, began) = (NODES[KILLED], Instant::now());
        self.start_node(name, &self.addresses[KILLED]).await?;
        self.wait_until_settled("the node to rejoin").await?;
        writeln!(
            out,
            "\nStarted {name} again. It caught up, and had its partitions back after {:.1} s.",
            began.elapsed().as_secs_f64()
        )?;
        self.wait_for_writes().await?;
        self.seen.send_modify(|seen| seen.is_stopping = true);
        let have_stopped = |seen: &Observations| seen.writers.iter().all(|it| it.has_stopped);
        self.wait_until("the writers to stop", have_stopped).await?;
        self.report_writers(out)
    }

    async fn check(&self, routing: &RoutingConfig, out: &mut impl Write) -> Result<()> {
        let acknowledged = self.seen.borrow().acknowledged.clone();
        let (mut cluster, mut stored) = (ClusterClient::connect(routing).await?, Contents::new());
        for key in acknowledged.keys() {
            let document = cluster.get(&key.as_slice().into()).await?;
            stored.extend(document.map(|it| (key.clone(), it.content.value)));
        }
        let lost = differing_keys(&acknowledged, &stored);
        ensure!(lost == 0, "{lost} acknowledged writes have been lost");
        writeln!(
            out,
            "\nNo write failed. All {} were read back, with checksum {:08x}.",
            stored.len(),
            checksum(&stored)
        )?;

        let wrong = |seen: &Observations| differing_keys(&stored, &seen.received);
        let caught_up = self.wait_until("it to catch up", |seen| wrong(seen) == 0);
        caught_up.await.with_context(|| {
            let wrong = wrong(&self.seen.borrow());
            format!("the subscriber differs from the store in {wrong} keys")
        })?;
        Ok(writeln!(out, "The subscriber agrees with the store.")?)
    }
}

fn active_on(status: &ClusterStatus, name: &str) -> Vec<PartitionId> {
    let all = (0..).zip(&status.partitions);
    let own = all.filter(|(_, placement)| placement.active.as_deref() == Some(name));
    own.map(|(partition, _)| partition).collect()
}

/// Calls `find` until it returns a value or fails, or the time is up.
async fn wait_for<T>(what: &str, find: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = find().await? {
            return Ok(found);
        }
        ensure!(
            began.elapsed() < TIMEOUT,
            "waited {TIMEOUT:?} in vain for {what}"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
