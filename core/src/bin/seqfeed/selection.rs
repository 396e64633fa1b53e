//! The `--partition` option, which narrows `tail`, `status` and the admin subcommands to some of a
//! node's partitions.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use seqfeed::PartitionId;
use seqfeed::net::{Client, PartitionStatus};

#[derive(clap::Args, Default)]
pub struct Selection {
    /// Only these partitions, such as 7 or 0-511,600 [default: all]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_range)]
    partition: Vec<RangeInclusive<PartitionId>>,
}

fn parse_range(text: &str) -> Result<RangeInclusive<PartitionId>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("give a number, or a rising range such as 0-511"),
    }
}

impl Selection {
    /// Returns `None` if the option was not given, which means all partitions.
    pub fn chosen(&self) -> Option<BTreeSet<PartitionId>> {
        (!self.partition.is_empty()).then(|| self.partition.iter().cloned().flatten().collect())
    }

    /// Returns the chosen partitions in order, each once. Fails if the node lacks one.
    pub fn among(&self, client: &Client) -> Result<Vec<PartitionId>> {
        let count = client.partition_count();
        let chosen = self.chosen().unwrap_or_else(|| (0..count).collect());
        if let Some(unknown) = chosen.range(count..).next() {
            bail!("there is no partition {unknown}: the node has {count}, numbered from 0");
        }
        Ok(chosen.into_iter().collect())
    }

    pub async fn status(&self, client: &mut Client) -> Result<Vec<PartitionStatus>> {
        Ok(client.status(self.among(client)?).await?)
    }
}
