//! `seqfeed drain`, `retire` and `adopt`, for a cluster on etcd, and that cluster's part of `status`.
//!
//! Each subcommand is safe to run again. The cluster does the work, and goes on if the command is
//! interrupted.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use seqfeed::PartitionId;
use seqfeed::net::{Client, ClusterStatus, MemberState, MemberStatus, Placement};
use serde_json::json;

use crate::access::{Access, NodeAddress};
use crate::output::{counted, note, print_line, print_table, progress_bar};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After this many polls with no progress, `drain` says what the cluster reports.
const POLLS_BEFORE_NOTE: u32 = 100;

fn count(cluster: &ClusterStatus, is_counted: impl Fn(&Placement) -> bool) -> usize {
    cluster
        .partitions
        .iter()
        .filter(|it| is_counted(it))
        .count()
}

/// Returns how many partitions are active on the node `name`, and how many it has a copy of.
fn holdings(cluster: &ClusterStatus, name: &str) -> (usize, usize) {
    (
        count(cluster, |it| it.active.as_deref() == Some(name)),
        count(cluster, |it| it.copies.iter().any(|copy| copy == name)),
    )
}

fn state(node: &MemberStatus) -> &'static str {
    match node.state {
        None => "not_a_member",
        Some(MemberState::Draining) => "draining",
        Some(MemberState::Retired) => "retired",
        Some(_) => "serving",
    }
}

pub fn print(cluster: &ClusterStatus) -> Result<()> {
    let copies = match cluster.copies {
        1 => "1 copy".to_owned(),
        copies => format!("{copies} copies"),
    };
    print_line(&format!(
        "Cluster {:?}, with {copies} of each partition",
        cluster.name
    ))?;
    let mut rows = vec![["NODE", "ADDRESS", "ACTIVE", "REPLICAS", "STATE"].map(String::from)];
    for node in &cluster.nodes {
        let (active, held) = holdings(cluster, &node.name);
        let is_up = if node.is_up { "up" } else { "down" };
        rows.push([
            node.name.clone(),
            node.address.clone(),
            active.to_string(),
            held.saturating_sub(active).to_string(),
            match node.state {
                Some(MemberState::Serving) => is_up.to_owned(),
                _ => format!("{is_up}, {}", state(node).replace('_', " ")),
            },
        ]);
    }
    print_table(&rows, 2..=3)?;
    for problem in &cluster.problems {
        print_line(&format!("Problem: {problem}"))?;
    }
    Ok(())
}

pub fn to_json(cluster: &ClusterStatus, partitions: &[PartitionId]) -> serde_json::Value {
    let node = |node: &MemberStatus| json!({"name": node.name, "address": node.address, "up": node.is_up, "state": state(node)});
    let placement = |&id: &PartitionId| {
        let it = cluster.partitions.get(usize::from(id))?;
        Some(json!({"partition": id, "term": it.term, "active": it.active, "copies": it.copies}))
    };
    json!({
        "name": cluster.name,
        "copies": cluster.copies,
        "nodes": Vec::from_iter(cluster.nodes.iter().map(node)),
        "partitions": Vec::from_iter(partitions.iter().filter_map(placement)),
        "problems": cluster.problems,
    })
}

/// Ends the wait of those of `partitions` that have lost copies, as `promote --accept-loss` asks.
pub async fn accept_loss(client: &mut Client, partitions: Vec<PartitionId>) -> Result<()> {
    let appointed = client.accept_loss(partitions).await?;
    let count = counted(appointed.len(), "partition");
    print_line(&format!("Promoted {count}."))?;
    Ok(print_line(match appointed.is_empty() {
        true => "None of them was waiting for a copy that is lost.",
        false => {
            "They lack any write that only the missing copies had, which may be all. A node that returns before it is retired saves those writes to files. They take writes once a majority of their copies is up. `seqfeed retire` gives up a node that will not return."
        }
    })?)
}

#[derive(clap::Args)]
pub struct DrainArguments {
    #[command(flatten)]
    node: NodeAddress,
    /// Give the node its share again
    #[arg(long)]
    cancel: bool,
    #[command(flatten)]
    access: Access,
}

impl DrainArguments {
    pub async fn run(self) -> Result<()> {
        let mut client = self.node.connect(&self.access).await?;
        let name = client.name().to_owned();
        if self.cancel {
            client.set_member_state(&name, MemberState::Serving).await?;
            return Ok(print_line(&format!(
                "{name:?} is being given its share again."
            ))?);
        }
        client
            .set_member_state(&name, MemberState::Draining)
            .await?;
        let bar = progress_bar(None, "{msg}");
        let (mut before, mut idle_polls) = (None, 0);
        loop {
            let cluster = client.cluster_status().await?;
            let state_of = |node: &MemberStatus| node.state.filter(|_| node.name == name);
            let is_draining =
                cluster.nodes.iter().find_map(state_of) == Some(MemberState::Draining);
            ensure!(is_draining, "{name:?} is no longer being drained");
            let serving = cluster
                .nodes
                .iter()
                .filter(|it| it.state == Some(MemberState::Serving));
            let (serving, left @ (active, held)) = (serving.count(), holdings(&cluster, &name));
            if held == 0 {
                bar.finish_and_clear();
                return Ok(print_line(&format!(
                    "{name:?} holds no partition. To remove it, stop it and run `seqfeed retire`."
                ))?);
            }
            if active == 0 && serving < cluster.copies.into() {
                bail!(
                    "{name:?} is active for no partition, but stays a replica of {held}: {} cannot hold {} copies. It empties once another node has joined. `seqfeed drain --cancel` undoes this",
                    counted(serving, "node"),
                    cluster.copies
                );
            }
            bar.set_message(format!("{} left", counted(held, "partition")));
            idle_polls = if before.replace(left) == Some(left) {
                idle_polls + 1
            } else {
                0
            };
            if idle_polls == POLLS_BEFORE_NOTE {
                bar.suspend(|| note(&format!("still waiting: {}", cluster.problems.join("; "))));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

#[derive(clap::Args)]
pub struct RetireArguments {
    #[command(flatten)]
    node: NodeAddress,
    /// The name of the node that is gone for good, as `status` shows it
    name: String,
    #[command(flatten)]
    access: Access,
}

impl RetireArguments {
    pub async fn run(self) -> Result<()> {
        let (mut client, name) = (self.node.connect(&self.access).await?, self.name);
        client.set_member_state(&name, MemberState::Retired).await?;
        print_line(&format!(
            "Retired {name:?}. Its copies are made again on any node that lacks them."
        ))?;
        let cluster = client.cluster_status().await?;
        let waiting = count(&cluster, |it| {
            it.active.is_none() && it.copies.contains(&name)
        });
        if waiting > 0 {
            print_line(&format!(
                "It was a copy of {} with no active one. Retiring accepts no loss; `seqfeed status` says what each waits for.",
                counted(waiting, "partition")
            ))?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct AdoptArguments {
    #[command(flatten)]
    node: NodeAddress,
    /// Go on with the best copies that have joined, even if they may lack durable writes
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    access: Access,
}

impl AdoptArguments {
    pub async fn run(self) -> Result<()> {
        let mut client = self.node.connect(&self.access).await?;
        let has_formed = client.adopt(self.accept_loss).await.context(
            "cannot adopt the nodes; run this once `seqfeed status` lists every one of them",
        )?;
        let nodes = client.cluster_status().await?.nodes;
        let names = Vec::from_iter(
            nodes
                .iter()
                .filter(|it| it.state.is_some())
                .map(|it| &it.name),
        );
        Ok(print_line(&match has_formed {
            true => format!("The cluster has formed, with the nodes {names:?}."),
            false => format!("The cluster had formed already, with the nodes {names:?}."),
        })?)
    }
}
