//! `seqfeed backup`: copies a running node, or its whole cluster, into a new folder.
//!
//! The command is a replica for as long as it runs. It has a random name and no address, so it is in
//! no topology, and no node remembers it. Each partition stops following once it is whole, and has
//! the seqno that its source had at the start.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use seqfeed::net::{Client, ClientConfig, Follower, FollowerConfig, PartitionStatus};
use seqfeed::{PartitionId, Role, Seqno};

use crate::access::{Access, NodeAddresses, Target};
use crate::output::{counted, note, print_line, progress_bar, warn};
use crate::serve::store::BackupStore;
use crate::signals::StopSignals;
use crate::status::why_not_writable;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often the store's health and size are read, and a partition with no stream is looked for.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a backup goes on with a stream missing, and no progress.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often progress is printed where no bar can be drawn.
const NOTE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct BackupArguments {
    #[command(flatten)]
    nodes: NodeAddresses,
    /// The folder for the copy, which must be new or empty
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    access: Access,
}

pub async fn run(arguments: BackupArguments) -> Result<()> {
    let mut stop_signals = StopSignals::catch()?;
    let outcome = tokio::select! {
        outcome = back_up(&arguments) => outcome,
        () = stop_signals.next() => Err(anyhow!("stopped by a signal")),
    };
    let folder = arguments.folder.display();
    let (partitions, bytes) = outcome.with_context(|| format!("no backup was made in {folder}"))?;
    Ok(print_line(&format!(
        "Backed up {} to {folder}, which takes {}.",
        counted(partitions, "partition"),
        ByteSize(bytes)
    ))?)
}

/// Returns the number of partitions, and the size of the copy.
async fn back_up(arguments: &BackupArguments) -> Result<(u16, u64)> {
    let config = arguments.access.config()?;
    let mut target = arguments.nodes.connect(&config).await?;
    let count = match &target {
        Target::Node(client) => client.partition_count(),
        Target::Cluster(cluster) => cluster.partition_count(),
    };
    let sources = find_sources(&mut target, arguments, (0..count).collect()).await?;
    let copies = sources.iter().flat_map(|(_, copies)| copies);
    if let replicas @ 1.. = (copies.filter(|it| it.info.role != Some(Role::Active))).count() {
        warn(&format!(
            "the node is a replica for {}, where it may lack the latest writes. To copy the active ones, give the address of every node",
            counted(replicas, "partition")
        ));
    }
    let (first, _) = sources.first().context("the node has no partition")?;
    let first = Client::connect(first, &config).await?;
    let name = format!(
        "backup-{:08x}",
        getrandom::u32().map_err(|cause| anyhow!("{cause}"))?
    );
    let store = BackupStore::create(&arguments.folder, &name, &first, &arguments.access)?;
    drop(first);

    let mut copying = Copying::new(&store, &name, config)?;
    copying.follow(sources).await?;
    while !copying.step().await? {
        if let Some(lost) = copying.check()? {
            // They may have moved or failed over, and their new copies may have other seqnos.
            let sources = find_sources(&mut target, arguments, lost).await?;
            copying.follow(sources).await?;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    drop(copying);
    Ok((count, store.finish()?))
}

/// The address of each node to copy from, with the state of the partitions to copy there.
type Sources = Vec<(String, Vec<PartitionStatus>)>;

/// A cluster is copied from its active copies, and a single node as it is.
async fn find_sources(
    target: &mut Target,
    arguments: &BackupArguments,
    partitions: Vec<PartitionId>,
) -> Result<Sources> {
    let client = match target {
        Target::Node(client) => client,
        Target::Cluster(cluster) => return Ok(cluster.active_copies(partitions).await?),
    };
    let address = &arguments.nodes.as_slice()[0];
    let statuses = client.status(partitions).await;
    let statuses = statuses.with_context(|| address.clone())?;
    for status in &statuses {
        match status.info.role {
            Some(Role::Active) => {}
            Some(Role::Replica | Role::Pending) if status.info.is_whole() => {}
            Some(Role::Replica | Role::Pending) => {
                bail!("partition {} is not whole on {address}", status.id)
            }
            _ => bail!("on {address}, {}", why_not_writable(status)),
        }
    }
    Ok(vec![(address.clone(), statuses)])
}

struct Copying<'a> {
    store: &'a BackupStore,
    follower: Follower,
    /// The seqno that each partition must reach.
    goals: BTreeMap<PartitionId, Seqno>,
    /// The partitions that still follow.
    unfinished: BTreeSet<PartitionId>,
    bar: ProgressBar,
    /// The number of unfinished partitions, the sum of their seqnos, and the file's length.
    progress: (usize, u64, u64),
    progressed_at: Instant,
    checked_at: Instant,
    noted_at: Instant,
}

impl<'a> Copying<'a> {
    fn new(store: &'a BackupStore, name: &str, config: ClientConfig) -> Result<Self> {
        let (count, now) = (store.engine().partition_count(), Instant::now());
        let template = "{wide_bar} {pos} of {len} partitions{msg}";
        Ok(Self {
            store,
            follower: Follower::new(store.engine(), FollowerConfig::new(name).client(config))?,
            goals: BTreeMap::new(),
            unfinished: (0..count).collect(),
            bar: progress_bar(Some(count.into()), template),
            progress: Default::default(),
            progressed_at: now,
            checked_at: now,
            noted_at: now,
        })
    }

    async fn follow(&mut self, sources: Sources) -> Result<()> {
        for (address, copies) in sources {
            (self.goals).extend(copies.iter().map(|copy| (copy.id, copy.info.high_seqno)));
            let partitions = copies.iter().map(|copy| copy.id);
            self.follower.follow(&address, partitions).await?;
        }
        Ok(())
    }

    /// Ends the partitions that have all that they need. Returns whether all have ended.
    async fn step(&mut self) -> Result<bool> {
        let (engine, mut ready) = (self.store.engine(), Vec::new());
        for &id in &self.unfinished {
            let info = engine.partition(id)?.info();
            let has_reached = |&goal| info.high_seqno >= goal;
            if info.is_whole() && self.goals.get(&id).is_some_and(has_reached) {
                ready.push(id);
            }
        }
        if !ready.is_empty() {
            for id in self.follower.isolate(ready).await? {
                self.unfinished.remove(&id);
            }
        }
        if self.unfinished.is_empty() {
            // No stream is left now, so whatever this finds whole stays so.
            self.unfinished.extend(self.goals.keys());
            for id in self.follower.isolate(self.unfinished.clone()).await? {
                self.unfinished.remove(&id);
            }
        }
        (self.bar).set_position((self.goals.len() - self.unfinished.len()) as u64);
        Ok(self.unfinished.is_empty())
    }

    /// Shows the progress when that is due, and then returns the partitions that have no stream, if any.
    fn check(&mut self) -> Result<Option<Vec<PartitionId>>> {
        if self.checked_at.elapsed() < CHECK_INTERVAL {
            return Ok(None);
        }
        let (now, bytes) = (Instant::now(), self.store.checked_bytes()?);
        self.checked_at = now;
        self.bar.set_message(format!(", {}", ByteSize(bytes)));
        if self.bar.is_hidden() && now - self.noted_at >= NOTE_INTERVAL {
            self.noted_at = now;
            let (done, all) = (self.bar.position(), self.goals.len());
            note(&format!(
                "copied {done} of {all} partitions, {}",
                ByteSize(bytes)
            ));
        }

        let partitions = (self.unfinished.iter()).flat_map(|&id| self.store.engine().partition(id));
        let seqnos = partitions.fold(0, |sum, it| it.info().high_seqno.0.wrapping_add(sum));
        let progress = (self.unfinished.len(), seqnos, bytes);
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.progressed_at = now;
        }
        let (mut lost, mut problem) = (self.unfinished.clone(), None);
        for source in self.follower.sources() {
            lost.retain(|id| source.streaming.binary_search(id).is_err());
            problem = problem.or(source.problem.map(|it| format!("{}: {it}", source.address)));
        }
        if lost.is_empty() {
            return Ok(None);
        }
        if now - self.progressed_at >= PATIENCE {
            let problem = problem.as_deref().unwrap_or("no stream has started");
            let hint = match self.unfinished.len() == self.goals.len() {
                true => ". Only the nodes of `seqfeed serve --data` can be backed up",
                false => "",
            };
            bail!(
                "nothing was copied for {} s: {problem}{hint}",
                PATIENCE.as_secs()
            );
        }
        Ok(Some(Vec::from_iter(lost)))
    }
}
