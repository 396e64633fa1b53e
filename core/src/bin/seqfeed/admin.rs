//! `seqfeed move`, `promote`, `confirm`, `topology` and `follow`, which change roles and sources.
//!
//! Each sends admin requests, and the nodes make the safety checks. This file adds advice to their
//! refusals. Each subcommand is safe to run again.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, bail, ensure};
use seqfeed::net::{self, Client, PartitionStatus};
use seqfeed::{MAX_PARTITIONS, PartitionId, Role, RoleError, Topology};

use crate::access::{Access, NodeAddress};
use crate::cluster;
use crate::output::{counted, print_line, progress_bar, ranges, warn};
use crate::selection::Selection;
use crate::status::why_not_writable;

/// How many partitions move together and share syncs. A write to one may wait for the slowest.
const MOVED_AT_ONCE: usize = 128;
// Each such group costs a node about four syncs, and a whole move may cost it 256.
const _: () = assert!(MAX_PARTITIONS as usize / MOVED_AT_ONCE <= 32);
/// How long `follow` waits for one more stream to start, and how often it asks.
const STREAM_TIMEOUT: Duration = Duration::from_secs(12);
const STREAM_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Adds the command line that does what a refusal advises.
pub fn with_role_advice(error: net::Error) -> Error {
    let net::Error::RoleChange { cause, .. } = &error else {
        return error.into();
    };
    let advice = match cause {
        RoleError::Parted(_) => {
            "Run `seqfeed promote ADDR --accept-loss` on the node whose writes matter most"
        }
        RoleError::Behind(_) | RoleError::Rival(_) => {
            "Run `seqfeed promote` with the addresses of all the nodes that run"
        }
        RoleError::Incomplete | RoleError::TooFewCopies(_) => {
            "To promote it all the same, run `seqfeed promote ADDR --accept-loss`"
        }
        RoleError::Superseded => {
            "Run `seqfeed follow` to rejoin the active node, or `seqfeed promote` if there is none"
        }
        RoleError::ActiveElsewhere(_) => {
            "`seqfeed move` changes over safely, and `seqfeed follow` rejoins that node"
        }
        RoleError::Unrelated
        | RoleError::DurableWrites
        | RoleError::NotReplaced
        | RoleError::StaleSource => {
            "`seqfeed follow ADDR SOURCE --demote` gives up its writes, and saves them in its folder first"
        }
        RoleError::NotActive(_) => {
            "`seqfeed status` shows what it follows. If no node is active, run `seqfeed promote`"
        }
        RoleError::Coordinated => {
            "`seqfeed drain` empties a node, `seqfeed retire` gives one up, and `seqfeed promote ADDR --accept-loss` ends a wait for lost copies"
        }
        _ => return error.into(),
    };
    anyhow!("{:#}. {advice}", anyhow!(error))
}

fn ids_where(
    partitions: &[PartitionStatus],
    predicate: impl Fn(&PartitionStatus) -> bool,
) -> Vec<PartitionId> {
    partitions
        .iter()
        .filter(|partition| predicate(partition))
        .map(|partition| partition.id)
        .collect()
}

fn is_active(partition: &PartitionStatus) -> bool {
    partition.info.role == Some(Role::Active)
}

#[derive(clap::Args)]
pub struct MoveArguments {
    /// The node that has them, as HOST:PORT. It ends as their replica
    from: String,
    /// The node to make active. Each node must be able to reach the other at these addresses
    to: String,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl MoveArguments {
    pub async fn run(self) -> Result<()> {
        let config = self.access.config()?;
        let mut client = Client::connect(&self.to, &config).await?;
        let partitions = self.selection.among(&client)?;
        let bar = progress_bar(
            Some(partitions.len() as u64),
            "{wide_bar} {pos} of {len} partitions",
        );
        for group in partitions.chunks(MOVED_AT_ONCE) {
            if let Err(cause) = client
                .take_over(&self.from, group.to_vec(), Some(&self.to))
                .await
            {
                let cause = match cause {
                    net::Error::RoleChange {
                        cause: RoleError::ActiveElsewhere(_),
                        ..
                    } => anyhow!(
                        "{:#}. FROM must be the only active node; if TO is active too, `seqfeed follow TO FROM --demote` gives up its data",
                        anyhow!(cause)
                    ),
                    net::Error::RoleChange {
                        cause: RoleError::Coordinated,
                        ..
                    } => return Err(with_role_advice(cause)),
                    net::Error::RoleChange { .. } => with_role_advice(cause),
                    cause => anyhow!(cause).context(self.to.clone()),
                };
                let (moved, all) = (bar.position(), partitions.len());
                bail!(
                    "{cause:#}. At least {moved} of {all} partitions have moved; the same command goes on from there"
                );
            }
            bar.inc(group.len() as u64);
        }
        bar.finish_and_clear();
        let (count, Self { from, to, .. }) = (counted(partitions.len(), "partition"), self);
        Ok(print_line(&format!(
            "Moved {count} to {to}, which {from} now follows."
        ))?)
    }
}

#[derive(clap::Args)]
pub struct PromoteArguments {
    #[command(flatten)]
    node: NodeAddress,
    /// The other nodes that have survived. Each partition becomes active on whichever has the most
    #[arg(value_name = "ADDR", conflicts_with = "accept_loss")]
    others: Vec<String>,
    /// Make this node active even if it lacks writes, or another node is active. On etcd, promote the best copy that is up of each partition that waits
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl PromoteArguments {
    pub async fn run(self) -> Result<()> {
        let config = self.access.config()?;
        let mut client = Client::connect(&self.node.address, &config).await?;
        let partitions = self.selection.among(&client)?;
        if self.accept_loss && client.cluster_name().is_some() {
            return cluster::accept_loss(&mut client, partitions).await;
        }
        let others = Vec::from_iter(self.others.iter().map(String::as_str));
        let promoted = if self.accept_loss {
            let statuses = client.status(partitions.clone()).await?;
            let inactive = ids_where(&statuses, |partition| !is_active(partition));
            let promoted = client.promote_accepting_loss(partitions.clone()).await;
            promoted.map(|()| inactive)
        } else {
            client.promote(partitions.clone(), &others).await
        };
        let count = counted(promoted.map_err(with_role_advice)?.len(), "partition");
        print_line(&format!("Promoted {count}."))?;

        let mut lacks_topology = false;
        for address in [self.node.address.as_str()].iter().chain(&others) {
            let mut node = Client::connect(address, &config).await?;
            let mut active = node.status(partitions.clone()).await?;
            active.retain(is_active);
            lacks_topology |= active.iter().any(|copy| copy.info.topology.is_none());
            if !others.is_empty() && !active.is_empty() {
                let ids = ranges(&ids_where(&active, is_active));
                print_line(&format!("Active on {address}: {ids}"))?;
            }
        }
        if lacks_topology {
            print_line(
                "Until `seqfeed topology` says which nodes count, writes wait for no replica, and durable ones are refused.",
            )?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct ConfirmArguments {
    #[command(flatten)]
    node: NodeAddress,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl ConfirmArguments {
    pub async fn run(self) -> Result<()> {
        let mut client = self.node.connect(&self.access).await?;
        let partitions = self.selection.among(&client)?;
        let confirmed = client
            .confirm(partitions.clone())
            .await
            .map_err(with_role_advice)?;
        if confirmed.is_empty() {
            // Success must mean that the node takes writes.
            let partitions = client.status(partitions).await?;
            ensure!(
                partitions.iter().any(is_active),
                "there is nothing to confirm: {}",
                why_not_writable(&partitions[0])
            );
        }
        let count = counted(confirmed.len(), "partition");
        Ok(print_line(&format!("Confirmed {count}."))?)
    }
}

#[derive(clap::Args)]
pub struct TopologyArguments {
    #[command(flatten)]
    node: NodeAddress,
    /// The name of this node, and then of up to three replicas. A - is a vacancy
    #[arg(value_name = "NAME", num_args = 1..=4, required_unless_present = "clear")]
    names: Vec<String>,
    /// Have no topology, so that durable writes are refused
    #[arg(long, conflicts_with = "names")]
    clear: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl TopologyArguments {
    pub async fn run(self) -> Result<()> {
        let members = || {
            self.names
                .iter()
                .map(|name| Some(name.as_str()).filter(|&name| name != "-"))
        };
        let topology = (!self.clear)
            .then(|| Topology::new(members()))
            .transpose()?;
        let mut client = self.node.connect(&self.access).await?;
        let partitions = self.selection.status(&mut client).await?;
        let active = ids_where(&partitions, is_active);
        ensure!(
            !active.is_empty(),
            "only an active partition has a topology: {}",
            why_not_writable(&partitions[0])
        );
        client
            .set_topology(active.clone(), topology.as_ref())
            .await
            .map_err(with_role_advice)?;
        let readers = || partitions.iter().flat_map(|partition| &partition.readers);
        for name in members().skip(1).flatten() {
            if readers().all(|reader| reader.name != name) {
                warn(&format!("no replica named {name:?} is connected yet"));
            }
        }
        let verb = if self.clear { "Cleared" } else { "Set" };
        let count = counted(active.len(), "partition");
        Ok(print_line(&format!("{verb} the topology of {count}."))?)
    }
}

/// Waits until each partition has a stream. A copy that has accepted a new source may still fail to
/// follow it, as when it cannot save the changes that it must discard.
async fn wait_for_streams(client: &mut Client, mut waiting: Vec<PartitionId>) -> Result<()> {
    let mut deadline = Instant::now() + STREAM_TIMEOUT;
    loop {
        let statuses = client.status(waiting.clone()).await?;
        let left = ids_where(&statuses, |partition| !partition.is_streaming);
        if left.is_empty() {
            return Ok(());
        }
        if left.len() < waiting.len() {
            deadline = Instant::now() + STREAM_TIMEOUT;
        }
        ensure!(
            Instant::now() < deadline,
            "the node has its new source, but no stream for partitions {}; it goes on trying, and its /health says why",
            ranges(&left)
        );
        waiting = left;
        tokio::time::sleep(STREAM_POLL_INTERVAL).await;
    }
}

#[derive(clap::Args)]
pub struct FollowArguments {
    #[command(flatten)]
    node: NodeAddress,
    /// The node to follow, as HOST:PORT. Writes that it lacks are saved in ADDR's folder, and
    /// given up
    source: String,
    /// Follow even if that gives up durable writes, or all that a partition holds. This counts
    /// once, and only for the history that the source has now
    #[arg(long)]
    demote: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl FollowArguments {
    pub async fn run(self) -> Result<()> {
        let mut client = self.node.connect(&self.access).await?;
        let partitions = self.selection.among(&client)?;
        let followed = match self.demote {
            true => client.follow_afresh(&self.source, partitions.clone()).await,
            false => client
                .rejoin(&self.source, partitions.clone())
                .await
                .map(drop),
        };
        followed.map_err(with_role_advice)?;
        let follows = |partition: &PartitionStatus| partition.source.as_ref() == Some(&self.source);
        let followers = ids_where(&client.status(partitions).await?, follows);
        ensure!(
            !followers.is_empty(),
            "none of the partitions is a replica, and none is active on the source; give the active node as SOURCE, or run `seqfeed promote` if there is none"
        );
        wait_for_streams(&mut client, followers.clone()).await?;
        let (node, source) = (self.node.address, self.source);
        let count = counted(followers.len(), "partition");
        Ok(print_line(&format!(
            "{node} now follows {source} for {count}."
        ))?)
    }
}
