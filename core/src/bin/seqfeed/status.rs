//! `seqfeed status`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::Result;
use seqfeed::net::{Client, ClientConfig, PartitionStatus};
use seqfeed::{PartitionId, Role, Topology};
use serde_json::json;

use crate::access::{Access, Node};
use crate::output::{counted, printable, ranges, say, write_json};
use crate::selection::Selection;

/// With more partitions than this, those that are alike share a row.
const MAX_ROWS: usize = 32;
/// So many partitions are asked about at once, which bounds the memory of both ends.
const PAGE_PARTITIONS: usize = 64;
/// Replicas may follow each other in a circle.
const MAX_SOURCES_IN_A_ROW: usize = 8;
const SOURCE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    node: Node,
    /// Print one JSON object, with every partition
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    access: Access,
}

fn role(partition: &PartitionStatus) -> String {
    match partition.info.role {
        _ if partition.info.unconfirmed => "unconfirmed".to_owned(),
        Some(role) => role.to_string(),
        None => "unavailable".to_owned(),
    }
}

/// Why a partition takes no writes here, and what to do about it.
pub fn standing(partition: &PartitionStatus) -> String {
    let state = match (&partition.source, &partition.info.moving_to) {
        _ if partition.info.unconfirmed => {
            "has replicas, and waits for `seqfeed confirm` after a restart".to_owned()
        }
        (Some(source), _) => format!("is a replica of {source}"),
        (_, Some(node)) => {
            format!("is moving to {node:?}; if that has stopped, run `seqfeed move` again")
        }
        _ if partition.info.role == Some(Role::Dead) => {
            "is dead; if another node has been promoted, write to that one".to_owned()
        }
        _ => format!("is {}", role(partition)),
    };
    format!("partition {} {state}", partition.id)
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.access.config()?;
    let mut client = Client::connect(&arguments.node.address, &config).await?;
    let ids = arguments.selection.among(&client)?;
    let mut sources = Sources {
        config: config
            .connect_timeout(SOURCE_TIMEOUT)
            .reply_timeout(SOURCE_TIMEOUT),
        clients: BTreeMap::new(),
    };
    if arguments.json {
        return print_json(&mut client, &ids, &mut sources).await;
    }
    let mut partitions = Vec::new();
    for page in ids.chunks(PAGE_PARTITIONS) {
        for (mut partition, lag) in with_lags(&mut client, page, &mut sources).await? {
            // The table shows neither, and they are the parts that grow.
            (partition.info.failover_log, partition.readers) = (Vec::new(), Vec::new());
            partitions.push((partition, lag));
        }
    }
    say(&format!(
        "Node {:?}, with {}",
        client.name(),
        counted(client.partition_count(), "partition")
    ))?;
    print_table(&rows(&partitions))?;
    let collections = BTreeSet::from_iter(
        partitions
            .iter()
            .flat_map(|(partition, _)| &partition.info.collections),
    );
    Ok(collections
        .iter()
        .try_for_each(|(id, name)| say(&format!("Collection {id} is {name:?}")))?)
}

/// Prints each page before it asks for the next. A failure leaves the object unclosed.
async fn print_json(client: &mut Client, ids: &[PartitionId], sources: &mut Sources) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    out.write_all(b"{\"name\":")?;
    write_json(&client.name(), &mut out)?;
    out.write_all(b",\"partitions\":[")?;
    let mut separator = "";
    for page in ids.chunks(PAGE_PARTITIONS) {
        for (partition, lag) in with_lags(client, page, sources).await? {
            out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
            write_json(&to_json(&partition, lag), &mut out)?;
        }
    }
    out.write_all(b"]}\n")?;
    Ok(out.flush()?)
}

/// A lag is how far a replica is behind the active copy, or else how far that is ahead of any other.
async fn with_lags(
    client: &mut Client,
    ids: &[PartitionId],
    sources: &mut Sources,
) -> Result<Vec<(PartitionStatus, Option<u64>)>> {
    let partitions = client.status(ids.iter().copied()).await?;
    let ahead = sources.seqnos_of_active_copies(&partitions).await;
    let lag = |partition: &PartitionStatus| {
        if matches!(partition.info.role, Some(Role::Replica | Role::Pending)) {
            let active = ahead.get(&partition.id);
            return active.map(|high| high.saturating_sub(partition.info.high_seqno.0));
        }
        let readers = partition.readers.iter().map(|reader| reader.lag_seqnos);
        let absent = partition.absent_replicas.iter().map(|&(_, lag)| lag);
        Some(readers.chain(absent).max().unwrap_or(0))
    };
    let lags = Vec::from_iter(partitions.iter().map(lag));
    Ok(partitions.into_iter().zip(lags).collect())
}

/// The nodes that replicas follow.
struct Sources {
    config: ClientConfig,
    /// `None` for one that has failed, so that it is waited for only once.
    clients: BTreeMap<String, Option<Client>>,
}

impl Sources {
    /// Goes from source to source. A partition is left out if that leads to no active copy.
    async fn seqnos_of_active_copies(
        &mut self,
        partitions: &[PartitionStatus],
    ) -> BTreeMap<PartitionId, u64> {
        let (mut seqnos, mut replicas) = (BTreeMap::new(), partitions.to_vec());
        for _ in 0..MAX_SOURCES_IN_A_ROW {
            let mut by_source = BTreeMap::<_, Vec<_>>::new();
            for partition in std::mem::take(&mut replicas) {
                if let Some(source) = partition.source {
                    by_source.entry(source).or_default().push(partition.id);
                }
            }
            let asked = by_source.into_iter().map(|(source, ids)| {
                let (known, config) = (self.clients.remove(&source), &self.config);
                async move {
                    let answer = async {
                        let mut client = match known {
                            Some(client) => client?,
                            None => Client::connect(&source, config).await.ok()?,
                        };
                        let statuses = client.status(ids).await.ok()?;
                        Some((client, statuses))
                    };
                    let answer = answer.await;
                    (source, answer.unzip())
                }
            });
            for (source, (client, statuses)) in futures_util::future::join_all(asked).await {
                self.clients.insert(source, client);
                replicas.extend(statuses.into_iter().flatten());
            }
            let active = replicas
                .iter()
                .filter(|it| it.info.role == Some(Role::Active));
            seqnos.extend(active.map(|partition| (partition.id, partition.info.high_seqno.0)));
        }
        seqnos
    }
}

fn to_json(partition: &PartitionStatus, lag: Option<u64>) -> serde_json::Value {
    let info = &partition.info;
    json!({
        "partition": partition.id,
        "role": role(partition),
        "term": info.term,
        "whole": info.is_whole(),
        "high_seqno": info.high_seqno.0,
        "durable_seqno": info.durable_seqno.0,
        "high_prepared_seqno": info.high_prepared_seqno.0,
        "failover_log": Vec::from_iter(info.failover_log.iter().map(|branch| json!({"uuid": format!("{:016x}", branch.uuid), "start": branch.start.0}))),
        "open_prepares": info.open_prepares,
        "lag_seqnos": lag,
        "source": partition.source,
        "streaming": partition.is_streaming,
        "moving_to": info.moving_to,
        "topology": info.topology.as_ref().map(|topology| Vec::from_iter(topology.chains())),
        "readers": Vec::from_iter(partition.readers.iter().map(|reader| json!({"name": reader.name, "lag_seqnos": reader.lag_seqnos}))),
        "absent_replicas": Vec::from_iter(partition.absent_replicas.iter().map(|(name, lag)| json!({"name": name, "lag_seqnos": lag}))),
    })
}

fn chains(topology: &Topology) -> String {
    let names = |chain: &[Option<String>]| {
        Vec::from_iter(chain.iter().map(|name| name.as_deref().unwrap_or("-"))).join(" ")
    };
    Vec::from_iter(topology.chains().map(names)).join(" / ")
}

fn peer(partition: &PartitionStatus) -> String {
    match (&partition.source, &partition.info.moving_to) {
        (Some(source), _) if partition.is_streaming && partition.info.is_whole() => source.clone(),
        (Some(source), _) if partition.is_streaming => format!("{source} (not whole yet)"),
        (Some(source), _) => format!("{source} (no stream)"),
        (_, Some(node)) => format!("(moving to {node})"),
        _ => "-".to_owned(),
    }
}

const HEADINGS: [&str; 8] = [
    "PARTITION",
    "ROLE",
    "SEQNO",
    "DURABLE",
    "LAG",
    "PREPARES",
    "TOPOLOGY",
    "SOURCE",
];

/// A row of several partitions has the sums of their figures.
fn rows(partitions: &[(PartitionStatus, Option<u64>)]) -> Vec<[String; 8]> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &(ref partition, lag) in partitions {
        let topology = partition
            .info
            .topology
            .as_ref()
            .map_or("-".to_owned(), chains);
        let own_row = (partitions.len() <= MAX_ROWS).then_some(partition.id);
        groups
            .entry((own_row, role(partition), topology, peer(partition)))
            .or_default()
            .push((partition, lag));
    }
    let rows = groups
        .into_iter()
        .map(|((_, role, topology, peer), group)| {
            let sum = |figure: fn(&PartitionStatus) -> u64| {
                group
                    .iter()
                    .map(|(partition, _)| u128::from(figure(partition)))
                    .sum::<u128>()
                    .to_string()
            };
            let lag: Option<u128> = group.iter().map(|(_, lag)| lag.map(u128::from)).sum();
            let ids = ranges(&Vec::from_iter(
                group.iter().map(|(partition, _)| partition.id),
            ));
            [
                if ids.len() > 40 {
                    format!("({} of them)", group.len())
                } else {
                    ids
                },
                role,
                sum(|partition| partition.info.high_seqno.0),
                sum(|partition| partition.info.durable_seqno.0),
                lag.map_or("?".to_owned(), |lag| lag.to_string()),
                sum(|partition| partition.info.open_prepares as u64),
                topology,
                peer,
            ]
        });
    let escaped = rows.map(|row| row.map(|cell| printable(&cell)));
    [HEADINGS.map(String::from)]
        .into_iter()
        .chain(escaped)
        .collect()
}

fn print_table(rows: &[[String; 8]]) -> io::Result<()> {
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count().min(200))
            .max()
            .unwrap_or(0)
    };
    rows.iter().try_for_each(|row| {
        let cells = row.iter().enumerate().map(|(column, cell)| match column {
            2..=5 => format!("{cell:>0$}", width(column)),
            _ => format!("{cell:<0$}", width(column)),
        });
        say(Vec::from_iter(cells).join("  ").trim_end())
    })
}
