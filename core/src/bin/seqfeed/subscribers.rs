//! `seqfeed subscribers` and `seqfeed drop-subscriber`. `status` describes subscribers in the same way.

use std::io;

use anyhow::Result;
use seqfeed::SubscriberInfo;
use serde_json::json;

use crate::access::{Access, NodeAddress};
use crate::output::{counted, json_line, print_line};

#[derive(clap::Args)]
pub struct ListArguments {
    #[command(flatten)]
    node: NodeAddress,
    /// Print one JSON object for each
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: Access,
}

impl ListArguments {
    pub async fn run(self) -> Result<()> {
        for subscriber in self.node.connect(&self.access).await?.subscribers().await? {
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
    node: NodeAddress,
    /// The subscriber's name
    name: String,
    #[command(flatten)]
    access: Access,
}

impl DropArguments {
    pub async fn run(self) -> Result<()> {
        let mut client = self.node.connect(&self.access).await?;
        client.drop_subscriber(&self.name).await?;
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
