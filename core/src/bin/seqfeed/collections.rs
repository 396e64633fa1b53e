//! `seqfeed collections`, `create-collection` and `drop-collection`.
//!
//! Each partition has its own list of collections. A change first asks every active copy, so that
//! it does not start while a node is down, and afterwards checks that they all have it. One that is
//! interrupted is finished by running it again.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::{Context, Result, ensure};
use seqfeed::net::{self, Client, ClientConfig, ClusterClient, PartitionStatus};
use serde_json::json;

use crate::access::{Access, NodeAddresses, Target};
use crate::output::{counted, json_line, print_line, print_table};
use crate::status::PAGE_PARTITIONS;

pub const DEFAULT_COLLECTION: &str = "_default";

/// Accepts the names that Couchbase's clients accept. None of those can name an internal table.
pub fn parse_collection(name: &str) -> Result<String, &'static str> {
    let is_valid = (1..=251).contains(&name.len())
        && !name.starts_with(['_', '%'])
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-%".contains(&byte));
    is_valid
        .then(|| name.to_owned())
        .ok_or("use 1 to 251 of A-Z, a-z, 0-9, _, - and %, and start with neither _ nor %")
}

/// How many partitions have each collection, by its name and id.
#[derive(Default)]
struct Collections(BTreeMap<(String, u32), u16>);

impl Collections {
    async fn read(target: &mut Target) -> Result<Self> {
        let client = match target {
            Target::Node(client) => client,
            Target::Cluster(cluster) => return Self::of_cluster(cluster).await,
        };
        let mut collections = Self::default();
        for page in Vec::from_iter(0..client.partition_count()).chunks(PAGE_PARTITIONS) {
            collections.add(client.status(page.to_vec()).await?);
        }
        Ok(collections)
    }

    async fn of_cluster(cluster: &mut ClusterClient) -> Result<Self> {
        let mut collections = Self::default();
        for page in Vec::from_iter(0..cluster.partition_count()).chunks(PAGE_PARTITIONS) {
            for (_, statuses) in cluster.active_copies(page.to_vec()).await? {
                collections.add(statuses);
            }
        }
        Ok(collections)
    }

    fn add(&mut self, statuses: Vec<PartitionStatus>) {
        for status in statuses {
            let default = (0, DEFAULT_COLLECTION.to_owned());
            for (id, name) in status.info.collections.into_iter().chain([default]) {
                let count = self.0.entry((name, id)).or_default();
                *count = count.saturating_add(1);
            }
        }
    }

    /// Returns each id that `name` has, with its count. It has two if a partition has missed a drop.
    fn named(&self, name: &str) -> Vec<(u32, u16)> {
        let named = self.0.iter().filter(|((other, _), _)| other == name);
        named.map(|(&(_, id), &count)| (id, count)).collect()
    }
}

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
        let mut target = self.nodes.connect(&self.access.config()?).await?;
        let mut rows = vec![["COLLECTION", "ID", "PARTITIONS"].map(String::from)];
        for ((name, id), count) in Collections::read(&mut target).await?.0 {
            if self.json {
                let collection = json!({"name": name, "id": id, "partitions": count});
                json_line(&collection, &mut io::stdout())?;
            }
            rows.push([name, id.to_string(), count.to_string()]);
        }
        if !self.json {
            print_table(&rows, 1..=2)?;
        }
        Ok(())
    }
}

/// Returns a client of every active copy, and the ids that `name` has among them.
async fn look_up(
    nodes: &NodeAddresses,
    access: &Access,
    name: &str,
) -> Result<(ClusterClient, Vec<(u32, u16)>)> {
    let config = access.config()?;
    let mut cluster = nodes.connect_to_write(&config).await?;
    let reading = async {
        check_sources(nodes, &config).await?;
        Collections::of_cluster(&mut cluster).await
    };
    let collections =
        (reading.await).context("nothing has changed, since not every partition answers")?;
    Ok((cluster, collections.named(name)))
}

/// Fails at once if a single node that is not on etcd follows one that is down. No failover will come,
/// and a cluster's client would wait for one.
async fn check_sources(nodes: &NodeAddresses, config: &ClientConfig) -> Result<()> {
    let [address] = nodes.as_slice() else {
        return Ok(());
    };
    let mut client = Client::connect(address, config).await?;
    if client.cluster_name().is_none() {
        let statuses = client.status(0..client.partition_count()).await?;
        for source in BTreeSet::from_iter(statuses.into_iter().filter_map(|it| it.source)) {
            Client::connect(&source, config).await?;
        }
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct CreateArguments {
    #[command(flatten)]
    nodes: NodeAddresses,
    /// The new collection's name
    #[arg(value_parser = parse_collection)]
    name: String,
    #[command(flatten)]
    access: Access,
}

impl CreateArguments {
    pub async fn run(self) -> Result<()> {
        let name = &self.name;
        let (mut cluster, before) = look_up(&self.nodes, &self.access, name).await?;
        let all = cluster.partition_count();
        let id_if_everywhere = |found: &[(u32, u16)]| match found {
            &[(id, count)] if count == all => Some(id),
            _ => None,
        };
        if let Some(id) = id_if_everywhere(&before) {
            return Ok(print_line(&format!(
                "The collection {name:?} exists already, with the id {id}."
            ))?);
        }
        let created = cluster.create_collection(name).await;
        created.with_context(|| format!("cannot create {name:?} in every partition"))?;
        let after = Collections::of_cluster(&mut cluster).await?.named(name);
        let id = id_if_everywhere(&after).with_context(|| {
            format!(
                "the partitions disagree about {name:?}, as `seqfeed collections` shows. If a drop of it was cut, run that again first"
            )
        })?;
        Ok(print_line(&format!(
            "Created the collection {name:?}, with the id {id}."
        ))?)
    }
}

#[derive(clap::Args)]
pub struct DropArguments {
    #[command(flatten)]
    nodes: NodeAddresses,
    /// The collection's name
    name: String,
    /// Go ahead. Without this, the command only says what it would delete
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    access: Access,
}

impl DropArguments {
    pub async fn run(self) -> Result<()> {
        let name = &self.name;
        ensure!(
            name != DEFAULT_COLLECTION,
            "the default collection cannot be dropped"
        );
        let (mut cluster, found) = look_up(&self.nodes, &self.access, name).await?;
        ensure!(
            !found.is_empty(),
            "there is no collection {name:?}; `seqfeed collections` lists those that there are"
        );
        ensure!(
            self.yes,
            "this would delete every document of {name:?} from {} and from all replicas, and cannot be undone. Give --yes to go ahead",
            counted(
                found.iter().map(|&(_, count)| count).sum::<u16>(),
                "partition"
            )
        );
        let unfinished =
            || format!("run this command again, since {name:?} may be dropped only in part");
        for &(id, _) in &found {
            let Err(cause) = cluster.drop_collection(id).await else {
                continue;
            };
            // After any other error, a node may yet carry the request out.
            let is_unchanged = matches!(cause, net::Error::Refused { .. })
                && (Collections::of_cluster(&mut cluster).await)
                    .is_ok_and(|now| now.named(name) == found);
            return Err(cause).context(match is_unchanged {
                true => format!("{name:?} was not dropped"),
                false => unfinished(),
            });
        }
        let after = Collections::of_cluster(&mut cluster).await;
        let after = after.with_context(unfinished)?.named(name);
        let is_dropped = |id: u32| found.iter().any(|&(other, _)| other == id);
        ensure!(!after.iter().any(|&(id, _)| is_dropped(id)), unfinished());
        Ok(print_line(&format!(
            "Dropped the collection {name:?}. A node that starts with `--collection {name}` creates it again, empty."
        ))?)
    }
}
