//! `seqfeed subscribers` and `seqfeed drop-subscriber`. `status` describes subscribers in the same way.

use std::io;

use anyhow::Result;
use seqfeed::SubscriberInfo;
use serde_json::json;

use crate::access::{Access, NodeAddresses, Target};
use crate::output::{counted, json_line, print_line};

#[derive(clap::Args)]
pub struct ListArguments {
    #[command(flatten)]
    nodes: NodeAddresses,
    /// Print one JSON object for each
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: Access,
}

impl ListArguments {
    pub async fn run(self) -> Result<()> {
        let subscribers = match self.nodes.connect(&self.access.config()?).await? {
            Target::Node(mut client) => client.subscribers().await?,
            Target::Cluster(mut cluster) => cluster.subscribers().await?,
        };
        for subscriber in subscribers {
            match self.json {
                true => json_line(&to_json(&subscriber), &mut io::stdout())?,
                false => print_line(&describe(&subscriber))?,
            }
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct DropArguments {
    #[command(flatten)]
    nodes: NodeAddresses,
    /// The subscriber's name
    name: String,
    #[command(flatten)]
    access: Access,
}

impl DropArguments {
    pub async fn run(self) -> Result<()> {
        match self.nodes.connect(&self.access.config()?).await? {
            Target::Node(mut client) => client.drop_subscriber(&self.name).await?,
            Target::Cluster(mut cluster) => cluster.drop_subscriber(&self.name).await?,
        }
        Ok(print_line(&format!("Dropped {:?}", self.name))?)
    }
}

pub fn describe(subscriber: &SubscriberInfo) -> String {
    let mut line = format!(
        "Subscriber {:?} has {} to acknowledge in {}, and {} reader here",
        subscriber.name,
        counted(subscriber.lag_seqnos, "seqno"),
        counted(subscriber.acknowledged.len(), "partition"),
        if subscriber.is_in_use { "a" } else { "no" },
    );
    if let lost @ 1.. = subscriber.lost_partitions.len() {
        line += &format!(". It has lost its place in {lost} of them");
    }
    line
}

pub fn to_json(subscriber: &SubscriberInfo) -> serde_json::Value {
    json!({
        "name": subscriber.name,
        "in_use": subscriber.is_in_use,
        "partitions": subscriber.acknowledged.len(),
        "lag_seqnos": subscriber.lag_seqnos,
        "lost_partitions": subscriber.lost_partitions,
    })
}
