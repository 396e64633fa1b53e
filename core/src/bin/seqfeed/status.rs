//! `seqfeed status`: a node's roles, seqnos and lag, as a table or as JSON.
//!
//! A replica does not know its own lag, so this also asks the nodes that it follows. Other
//! subcommands call `why_not_writable` to explain a refusal.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::Result;
use seqfeed::net::{self, Client, ClientConfig, ClusterStatus, PartitionStatus};
use seqfeed::{PartitionId, Role, Seqno, Topology};
use serde_json::json;

use crate::access::{Access, NodeAddresses};
use crate::cluster;
use crate::output::{counted, print_line, print_table, ranges, warn, write_json};
use crate::selection::Selection;
use crate::subscribers;

/// With more partitions than this, those with the same role, topology and source share a row.
const MAX_ROWS: usize = 32;
/// How many partitions one request asks about, which bounds the memory of both ends.
pub const PAGE_PARTITIONS: usize = 64;
/// How many sources are followed towards an active copy. Replicas may form a cycle.
const MAX_SOURCE_HOPS: usize = 8;
const SOURCE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct StatusArguments {
    #[command(flatten)]
    nodes: NodeAddresses,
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

/// Whether the node `name` has no copy of `partition`. A node on etcd keeps an empty replica in the place
/// of each partition that its cluster has not given it.
fn is_absent(partition: &PartitionStatus, name: &str, cluster: Option<&ClusterStatus>) -> bool {
    let Some(cluster) = cluster else {
        return false;
    };
    let placement = cluster.partitions.get(usize::from(partition.id));
    let is_given = placement.is_some_and(|it| it.copies.iter().any(|copy| copy == name));
    let info = &partition.info;
    let is_empty = info.high_seqno == Seqno::ZERO && info.consistent;
    !is_given && is_empty && info.role == Some(Role::Replica) && partition.source.is_none()
}

/// Explains why a partition takes no writes on this node, and what to do about it.
pub fn why_not_writable(partition: &PartitionStatus) -> String {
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

/// Connects to the first of `addresses` that answers, and warns of those before it.
async fn first_to_answer(addresses: &[String], config: &ClientConfig) -> Result<Client> {
    let (last, others) = addresses.split_last().expect("there is at least one");
    let hurried = config.clone().connect_timeout(SOURCE_TIMEOUT);
    for address in others {
        match Client::connect(address, &hurried).await {
            Ok(client) => return Ok(client),
            Err(cause @ (net::Error::Address(_) | net::Error::Login(_))) => {
                return Err(cause.into());
            }
            Err(cause) => warn(&format!("{:#}", anyhow::Error::new(cause))),
        }
    }
    Ok(Client::connect(last, config).await?)
}

pub async fn run(arguments: StatusArguments) -> Result<()> {
    let config = arguments.access.config()?;
    let mut client = first_to_answer(arguments.nodes.as_slice(), &config).await?;
    let ids = arguments.selection.among(&client)?;
    let mut sources = SourceClients {
        config: config
            .connect_timeout(SOURCE_TIMEOUT)
            .reply_timeout(SOURCE_TIMEOUT),
        clients: BTreeMap::new(),
    };
    let cluster = match client.cluster_name() {
        Some(_) => Some(client.cluster_status().await?),
        None => None,
    };
    if arguments.json {
        return print_json(&mut client, cluster.as_ref(), &ids, &mut sources).await;
    }
    let mut partitions = Vec::new();
    for page in ids.chunks(PAGE_PARTITIONS) {
        for (mut partition, lag) in with_lags(&mut client, page, &mut sources).await? {
            // The table shows neither, and they are the parts that grow.
            (partition.info.failover_log, partition.readers) = (Vec::new(), Vec::new());
            partitions.push((partition, lag));
        }
    }
    partitions.retain(|(partition, _)| !is_absent(partition, client.name(), cluster.as_ref()));
    if let Some(cluster) = &cluster {
        cluster::print(cluster)?;
        print_line("")?;
    }
    let count = counted(client.partition_count(), "partition");
    print_line(&format!("Node {:?}, with {count}", client.name()))?;
    print_table(&rows(&partitions), 2..=5)?;
    if let absent @ 1.. = ids.len() - partitions.len() {
        let absent = counted(absent, "partition");
        print_line(&format!("This node has no copy of {absent}."))?;
    }
    let mut collections = BTreeSet::new();
    for (partition, _) in partitions {
        collections.extend(partition.info.collections);
    }
    for (id, name) in collections {
        print_line(&format!("Collection {id} is {name:?}"))?;
    }
    for subscriber in client.subscribers().await? {
        print_line(&subscribers::describe(&subscriber))?;
    }
    Ok(())
}

/// Prints each page before it asks for the next. A failure leaves the object unclosed.
async fn print_json(
    client: &mut Client,
    cluster: Option<&ClusterStatus>,
    ids: &[PartitionId],
    sources: &mut SourceClients,
) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    out.write_all(b"{\"name\":")?;
    write_json(&client.name(), &mut out)?;
    out.write_all(b",\"partitions\":[")?;
    let mut separator = "";
    for page in ids.chunks(PAGE_PARTITIONS) {
        for (partition, lag) in with_lags(client, page, sources).await? {
            out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
            let is_absent = is_absent(&partition, client.name(), cluster);
            write_json(&to_json(&partition, lag, is_absent), &mut out)?;
        }
    }
    out.write_all(b"],\"subscribers\":")?;
    let named = client.subscribers().await?;
    write_json(
        &Vec::from_iter(named.iter().map(subscribers::to_json)),
        &mut out,
    )?;
    if let Some(cluster) = cluster {
        out.write_all(b",\"cluster\":")?;
        write_json(&cluster::to_json(cluster, ids), &mut out)?;
    }
    out.write_all(b"}\n")?;
    Ok(out.flush()?)
}

/// Returns each partition's status and lag. A replica's lag is how far it is behind the active
/// copy, if that can be reached. Any other copy's is that of its slowest reader or absent replica.
async fn with_lags(
    client: &mut Client,
    ids: &[PartitionId],
    sources: &mut SourceClients,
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

/// Connections to the nodes that replicas follow, by address.
struct SourceClients {
    config: ClientConfig,
    /// A node that has failed has `None`, so that it is waited for only once.
    clients: BTreeMap<String, Option<Client>>,
}

impl SourceClients {
    /// Follows each partition's sources to its active copy, and returns that copy's high seqno. A
    /// partition is left out if no active copy is reached.
    async fn seqnos_of_active_copies(
        &mut self,
        partitions: &[PartitionStatus],
    ) -> BTreeMap<PartitionId, u64> {
        let (mut seqnos, mut replicas) = (BTreeMap::new(), partitions.to_vec());
        for _ in 0..MAX_SOURCE_HOPS {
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
                .filter(|copy| copy.info.role == Some(Role::Active));
            seqnos.extend(active.map(|partition| (partition.id, partition.info.high_seqno.0)));
        }
        seqnos
    }
}

fn to_json(partition: &PartitionStatus, lag: Option<u64>, is_absent: bool) -> serde_json::Value {
    let info = &partition.info;
    let is_whole = info.is_whole() && !is_absent;
    json!({
        "partition": partition.id,
        "role": if is_absent { "absent".to_owned() } else { role(partition) },
        "term": info.term,
        "consistent": info.consistent && !is_absent,
        "whole": is_whole,
        "promotable": is_whole && info.role.is_some_and(|role| role != Role::Active),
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

/// A row for several partitions shows the sums of their counts.
fn rows(partitions: &[(PartitionStatus, Option<u64>)]) -> Vec<[String; 8]> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &(ref partition, lag) in partitions {
        let topology = partition.info.topology.as_ref();
        let topology = topology.map_or("-".to_owned(), chains);
        let own_row = (partitions.len() <= MAX_ROWS).then_some(partition.id);
        groups
            .entry((own_row, role(partition), topology, peer(partition)))
            .or_default()
            .push((partition, lag));
    }
    let mut rows = vec![HEADINGS.map(String::from)];
    for ((_, role, topology, peer), group) in groups {
        let members = || group.iter().map(|&(partition, _)| partition);
        let sum = |count: fn(&PartitionStatus) -> u64| {
            let total: u128 = members().map(count).map(u128::from).sum();
            total.to_string()
        };
        let lag: Option<u128> = group.iter().map(|(_, lag)| lag.map(u128::from)).sum();
        let mut ids = ranges(&Vec::from_iter(members().map(|partition| partition.id)));
        if ids.len() > 40 {
            ids = format!("({} of them)", group.len());
        }
        let row = [
            ids,
            role,
            sum(|partition| partition.info.high_seqno.0),
            sum(|partition| partition.info.durable_seqno.0),
            lag.map_or("?".to_owned(), |lag| lag.to_string()),
            sum(|partition| partition.info.open_prepares as u64),
            topology,
            peer,
        ];
        rows.push(row);
    }
    rows
}
