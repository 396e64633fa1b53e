//! `seqfeed move`, `promote`, `confirm`, `topology` and `follow`. Each is safe to run again.

use anyhow::{Result, anyhow, bail, ensure};
use seqfeed::net::{Client, ClientConfig, PartitionStatus};
use seqfeed::{PartitionId, Role, Topology};

use crate::access::{Access, Node};
use crate::output::{counted, progress_bar, ranges, say, warn};
use crate::selection::{Selection, check_partition_count};
use crate::status::standing;

/// Partitions that move together. A write to one of them may wait for the slowest.
const MOVED_AT_ONCE: usize = 32;

fn ids_where(
    partitions: &[PartitionStatus],
    is_so: impl Fn(&PartitionStatus) -> bool,
) -> Vec<PartitionId> {
    partitions
        .iter()
        .filter(|partition| is_so(partition))
        .map(|partition| partition.id)
        .collect()
}

fn is_active(partition: &PartitionStatus) -> bool {
    partition.info.role == Some(Role::Active)
}

#[derive(clap::Args)]
pub struct Move {
    /// The node that has them, as HOST:PORT. It ends as their replica
    from: String,
    /// The node to make active. Each node must be able to reach the other at these addresses
    to: String,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl Move {
    /// A destination that was killed may have replicated more than it synced, so the library will
    /// not confirm it. But a node acknowledges nothing before its sync, so no write needs that tail.
    async fn confirm_moved(&self, client: &mut Client, config: &ClientConfig) -> Result<()> {
        let mut here = self.selection.status(client).await?;
        here.retain(|partition| partition.info.unconfirmed);
        if here.is_empty() {
            return Ok(());
        }
        let mut source = Client::connect(&self.from, config).await?;
        let there = source.status(ids_where(&here, |_| true)).await?;
        let moved = here.iter().zip(&there).filter(|(here, there)| {
            there.info.role == Some(Role::Replica)
                && there.info.failover_log == here.info.failover_log
        });
        Ok(client
            .set_role(moved.map(|(here, _)| here.id), Role::Active)
            .await?)
    }

    pub async fn run(self) -> Result<()> {
        let config = self.access.config()?;
        let mut client = Client::connect(&self.to, &config).await?;
        let partitions = self.selection.among(&client)?;
        self.confirm_moved(&mut client, &config).await?;
        let bar = progress_bar(
            Some(partitions.len() as u64),
            "{wide_bar} {pos} of {len} partitions",
        );
        for some in partitions.chunks(MOVED_AT_ONCE) {
            if let Err(cause) = client
                .take_over(&self.from, some.to_vec(), Some(&self.to))
                .await
            {
                let (moved, all) = (bar.position(), partitions.len());
                bail!(
                    "{cause}. At least {moved} of {all} partitions have moved; the same command goes on from there"
                );
            }
            bar.inc(some.len() as u64);
        }
        bar.finish_and_clear();
        Ok(say(&format!(
            "Moved {} to {}, which {} now follows.",
            counted(partitions.len(), "partition"),
            self.to,
            self.from
        ))?)
    }
}

#[derive(clap::Args)]
pub struct Promote {
    #[command(flatten)]
    node: Node,
    /// Even a replica that has only part of a snapshot, or was emptied and has not caught up
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl Promote {
    pub async fn run(self) -> Result<()> {
        let mut client = self.node.connect(&self.access).await?;
        let before = self.selection.status(&mut client).await?;
        let promoted = ids_where(&before, |partition| !is_active(partition));
        if self.accept_loss {
            client.promote_accepting_loss(promoted.clone()).await?;
        } else {
            let lacking = ids_where(&before, |partition| {
                !partition.info.consistent || partition.info.behind_itself
            });
            ensure!(
                lacking.is_empty(),
                "partitions {} lack changes that they should have; promote another node, or give --accept-loss",
                ranges(&lacking)
            );
            client.set_role(promoted.clone(), Role::Active).await?;
        }
        if let Some(source) = before
            .iter()
            .filter(|partition| partition.is_streaming)
            .find_map(|partition| partition.source.as_ref())
        {
            warn(&format!(
                "{source} was still running. Stop it, or both nodes take writes; `seqfeed move` changes over safely"
            ));
        }
        if let Some(node) = before
            .iter()
            .find_map(|partition| partition.info.moving_to.as_ref())
        {
            warn(&format!(
                "some partitions were moving to {node:?}, and may be active there. Make sure that it is down"
            ));
        }
        let after = self.selection.status(&mut client).await?;
        let inherited = ids_where(&after, |partition| {
            partition.info.topology.is_none() && partition.info.open_prepares > 0
        });
        // The lost node may have acknowledged these.
        client.commit_inherited(inherited).await?;
        say(&format!(
            "Promoted {}.",
            counted(promoted.len(), "partition")
        ))?;
        if after
            .iter()
            .any(|partition| partition.info.topology.is_none())
        {
            say("Durable writes are refused until `seqfeed topology` says which nodes count.")?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Confirm {
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl Confirm {
    pub async fn run(self) -> Result<()> {
        let mut client = self.node.connect(&self.access).await?;
        let unconfirmed = ids_where(&self.selection.status(&mut client).await?, |partition| {
            partition.info.unconfirmed
        });
        client.set_role(unconfirmed.clone(), Role::Active).await?;
        Ok(say(&format!(
            "Confirmed {}.",
            counted(unconfirmed.len(), "partition")
        ))?)
    }
}

#[derive(clap::Args)]
pub struct SetTopology {
    #[command(flatten)]
    node: Node,
    /// The name of this node, and then of up to two replicas. A - is a vacancy
    #[arg(value_name = "NAME", num_args = 1..=3, required_unless_present = "clear")]
    names: Vec<String>,
    /// Have no topology, so that durable writes are refused
    #[arg(long, conflicts_with = "names")]
    clear: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl SetTopology {
    pub async fn run(self) -> Result<()> {
        let places = || {
            self.names
                .iter()
                .map(|name| Some(name.as_str()).filter(|&name| name != "-"))
        };
        let topology = (!self.clear).then(|| Topology::new(places())).transpose()?;
        let mut client = self.node.connect(&self.access).await?;
        let partitions = self.selection.status(&mut client).await?;
        let active = ids_where(&partitions, is_active);
        ensure!(
            !active.is_empty(),
            "only an active partition has a topology: {}",
            standing(&partitions[0])
        );
        client
            .set_topology(active.clone(), topology.as_ref())
            .await?;
        let readers = || partitions.iter().flat_map(|partition| &partition.readers);
        for name in places()
            .skip(1)
            .flatten()
            .filter(|&name| readers().all(|reader| reader.name != name))
        {
            warn(&format!("no replica named {name:?} is connected yet"));
        }
        Ok(say(&format!(
            "{} the topology of {}.",
            if self.clear { "Cleared" } else { "Set" },
            counted(active.len(), "partition")
        ))?)
    }
}

#[derive(clap::Args)]
pub struct Follow {
    #[command(flatten)]
    node: Node,
    /// The node to follow, as HOST:PORT. A replica gives up whatever this lacks
    source: String,
    /// Even if that loses data: make replicas of partitions that are active on the source too, and
    /// empty those that share no history with it
    #[arg(long)]
    demote: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

impl Follow {
    pub async fn run(self) -> Result<()> {
        let config = self.access.config()?;
        let mut client = Client::connect(&self.node.address, &config).await?;
        let mut source = Client::connect(&self.source, &config).await?;
        ensure!(
            client.name() != source.name(),
            "both nodes are named {:?}",
            client.name()
        );
        check_partition_count(client.partition_count(), &source)?;
        let (here, there) = (
            self.selection.status(&mut client).await?,
            self.selection.status(&mut source).await?,
        );
        let is_replica = |partition: &PartitionStatus| {
            matches!(partition.info.role, Some(Role::Replica | Role::Pending))
        };
        let followers = here
            .iter()
            .zip(&there)
            .filter(|(here, there)| is_replica(here) || (self.demote && is_active(there)));
        let mut strangers = followers.clone().filter(|(here, there)| {
            here.info.high_seqno.0 > 0 && !here.info.is_related_to(&there.info)
        });
        if let Some((here, _)) = strangers.next().filter(|_| !self.demote) {
            bail!(
                "partition {} shares no history with the source; --demote empties it",
                here.id
            );
        }
        let followers = Vec::from_iter(followers.map(|(here, _)| here.id));
        if followers.is_empty() {
            let advice = if self.demote {
                "none is active on the source"
            } else {
                "--demote makes them so, and gives up what the source lacks"
            };
            return Err(anyhow!("none of the partitions is a replica; {advice}"));
        }
        match self.demote {
            true => {
                client
                    .follow_afresh(&self.source, followers.clone())
                    .await?
            }
            false => client.follow(&self.source, followers.clone()).await?,
        }
        client.set_role(followers.clone(), Role::Replica).await?;
        Ok(say(&format!(
            "{} now follows {} for {}.",
            self.node.address,
            self.source,
            counted(followers.len(), "partition")
        ))?)
    }
}
