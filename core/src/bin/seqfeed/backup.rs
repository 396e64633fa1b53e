//! `seqfeed backup`: copies a running node, or its whole cluster, into a new folder.
//!
//! The command is a replica for as long as it runs. It has a random name and no address, so it is in
//! no topology, and no node remembers it. Each partition stops following once it is whole, and has
//! the seqno that its source had at the start. If a failover or a rollback gives the source another
//! branch, that seqno may never come, so the source is asked again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use seqfeed::net::{Client, ClientConfig, Follower, FollowerConfig, PartitionStatus};
use seqfeed::{Branch, PartitionId, PartitionInfo, Role, Seqno};
use tokio::time::{sleep, timeout_at};

use crate::access::{Access, NodeAddresses, Target};
use crate::output::{counted, note, print_line, progress_bar, warn};
use crate::serve::store::BackupStore;
use crate::signals::StopSignals;
use crate::status::why_not_writable;

/// The library has no wake-up for a replica that becomes whole, or for a stream that ends.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often the store's health and size are read, and stuck partitions are looked for.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a backup goes on with a partition stuck, and no progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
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
    for (address, copies) in &sources {
        (copies.iter().try_for_each(check_copyable)).with_context(|| address.clone())?;
    }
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
        let stuck = copying.check()?;
        if !stuck.is_empty() {
            // They may have moved or failed over, and their new copies may have other seqnos.
            let finding = find_sources(&mut target, arguments, stuck);
            let found = timeout_at(copying.deadline().into(), finding).await;
            let sources = found.map_err(|_| copying.stall_error())??;
            copying.follow(sources).await?;
        }
        sleep(POLL_INTERVAL).await;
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
    Ok(vec![(address.clone(), statuses)])
}

fn check_copyable(copy: &PartitionStatus) -> Result<()> {
    match copy.info.role {
        Some(Role::Active) => Ok(()),
        Some(Role::Replica | Role::Pending) if copy.info.is_whole() => Ok(()),
        Some(Role::Replica | Role::Pending) => bail!(
            "partition {} is a replica that is not whole; let it catch up, or back up its active node",
            copy.id
        ),
        _ => bail!(why_not_writable(copy)),
    }
}

/// How far a partition must be copied. A seqno says that only together with its branch.
struct Goal {
    branch: Option<Branch>,
    seqno: Seqno,
}

impl Goal {
    fn of(source: &PartitionInfo) -> Self {
        Self {
            branch: source.failover_log.first().copied(),
            seqno: source.high_seqno,
        }
    }

    fn has_branch_of(&self, copy: &PartitionInfo) -> bool {
        copy.failover_log.first() == self.branch.as_ref()
    }

    fn is_reached_by(&self, copy: &PartitionInfo) -> bool {
        copy.is_whole() && self.has_branch_of(copy) && copy.high_seqno >= self.seqno
    }
}

struct Copying<'a> {
    store: &'a BackupStore,
    follower: Follower,
    goals: BTreeMap<PartitionId, Goal>,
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
        for (address, mut copies) in sources {
            // A source that is rolling back or catching up is asked again at the next check.
            copies.retain(|copy| check_copyable(copy).is_ok());
            if copies.is_empty() {
                continue;
            }
            (self.goals).extend(copies.iter().map(|copy| (copy.id, Goal::of(&copy.info))));
            let partitions = copies.iter().map(|copy| copy.id);
            self.follower.follow(&address, partitions).await?;
        }
        Ok(())
    }

    /// Has each partition that has reached its goal stop following. Returns whether all have.
    async fn step(&mut self) -> Result<bool> {
        let (engine, mut ready) = (self.store.engine(), Vec::new());
        for &id in &self.unfinished {
            let info = engine.partition(id)?.info();
            if (self.goals.get(&id)).is_some_and(|goal| goal.is_reached_by(&info)) {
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

    /// When a check is due, shows the progress, and returns the partitions that cannot reach their
    /// goals as they are: each has no stream, or has one of another branch.
    fn check(&mut self) -> Result<Vec<PartitionId>> {
        let sources = self.follower.sources();
        ensure!(
            !sources.iter().any(|source| source.is_incompatible),
            "only the nodes of `seqfeed serve --data` can be backed up. For a SQLite database, use SQLite's own tools"
        );
        if self.checked_at.elapsed() < CHECK_INTERVAL {
            return Ok(Vec::new());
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

        let (mut seqnos, mut stuck) = (0_u64, Vec::new());
        for &id in &self.unfinished {
            let info = self.store.engine().partition(id)?.info();
            seqnos = seqnos.wrapping_add(info.high_seqno.0);
            let has_stream = (sources.iter()).any(|it| it.streaming.binary_search(&id).is_ok());
            let has_branch = (self.goals.get(&id)).is_some_and(|goal| goal.has_branch_of(&info));
            if !(has_stream && has_branch) {
                stuck.push(id);
            }
        }
        let progress = (self.unfinished.len(), seqnos, bytes);
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.progressed_at = now;
        }
        if !stuck.is_empty() && now >= self.deadline() {
            return Err(self.stall_error());
        }
        Ok(stuck)
    }

    /// When to give up on a stuck partition, unless something is copied by then.
    fn deadline(&self) -> Instant {
        self.progressed_at + STALL_TIMEOUT
    }

    fn stall_error(&self) -> Error {
        let problem = (self.follower.sources().into_iter())
            .find_map(|source| Some(format!("{}: {}", source.address, source.problem?)));
        anyhow!(
            "nothing was copied for {} s: {}",
            STALL_TIMEOUT.as_secs(),
            problem.as_deref().unwrap_or("the source is not ready")
        )
    }
}
