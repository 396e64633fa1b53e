//! `seqfeed put`, `get` and `delete`, which each act on one document.
//!
//! `load` shares the `--durability` option, and the functions that build a write's content.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write as _};

use anyhow::{Context, Error, Result, anyhow, ensure};
use seqfeed::net::{self, ClientConfig, Condition, Content, Key, Refusal, Write};
use seqfeed::{DurabilityLevel, MAX_VALUE_BYTES, Requirement};
use serde_json::json;

use crate::access::{Access, NodeAddresses, Target};
use crate::output::{json_line, printable};
use crate::status::why_not_writable;

// The formats that Couchbase's SDKs keep in a document's flags.
const JSON_FORMAT: u32 = 2 << 24;
const BINARY_FORMAT: u32 = 3 << 24;
const TEXT_FORMAT: u32 = 4 << 24;

pub fn json_content(json: impl Into<Vec<u8>>) -> Content {
    let mut content = Content::new(json);
    (content.flags, content.is_json) = (JSON_FORMAT, true);
    content
}

/// Flags `value` as JSON, text or binary, whichever it is, so that an SDK can decode it.
pub fn content_of(value: Vec<u8>) -> Content {
    let flags = match str::from_utf8(&value) {
        Ok(text) if serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok() => {
            return json_content(value);
        }
        Ok(_) => TEXT_FORMAT,
        Err(_) => BINARY_FORMAT,
    };
    let mut content = Content::new(value);
    content.flags = flags;
    content
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum DurabilityChoice {
    /// The active node has synced it, and no replica is waited for
    None,
    /// A majority of the topology has it, and the active node has synced it
    Majority,
    /// A majority of the topology has synced it
    PersistOnMajority,
}

#[derive(Clone, Copy, clap::Args)]
pub struct DurabilityOption {
    /// What a write waits for [default: persist-on-majority if its partition has a topology, and
    /// otherwise none]
    #[arg(long = "durability", value_name = "LEVEL")]
    level: Option<DurabilityChoice>,
}

impl DurabilityOption {
    /// The default is left to the server, since a topology can change at any time.
    pub fn apply_to(self, write: &mut Write) {
        let level = match self.level {
            Some(DurabilityChoice::None) => None,
            Some(DurabilityChoice::Majority) => Some(DurabilityLevel::Majority),
            Some(DurabilityChoice::PersistOnMajority) | None => {
                Some(DurabilityLevel::PersistOnMajority)
            }
        };
        write.durability = level.map(Requirement::from);
        write.plain_without_topology = self.level.is_none();
    }
}

/// Returns the refusal's message, and what the user can do about it. On etcd the user sets neither a
/// topology nor the durability.
pub fn with_write_advice(refusal: &Refusal, is_on_etcd: bool) -> String {
    let advice = match refusal {
        _ if is_on_etcd => "",
        Refusal::Impossible => ", or give --durability none",
        Refusal::Ambiguous => "; check that a majority of its topology is up",
        _ => "",
    };
    format!("{refusal}{advice}")
}

pub async fn collection_id(target: &mut Target, name: Option<&str>) -> Result<u32> {
    let Some(name) = name else {
        return Ok(0);
    };
    let id = match target {
        Target::Node(client) => client.collection_id(name).await,
        Target::Cluster(cluster) => cluster.collection_id(name).await,
    };
    id.with_context(|| format!("collection {name:?}"))
}

#[derive(clap::Args)]
struct DocumentAddress {
    #[command(flatten)]
    nodes: NodeAddresses,
    /// The document's key
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    /// The document's collection [default: the default collection]
    #[arg(long, value_name = "NAME")]
    collection: Option<String>,
}

impl DocumentAddress {
    async fn connect(self, access: &Access) -> Result<(DocumentClient, Key)> {
        let (nodes, config) = (self.nodes, access.config()?);
        let mut target = nodes.connect(&config).await?;
        let collection = collection_id(&mut target, self.collection.as_deref()).await?;
        let key = Key::new(collection, self.key.as_encoded_bytes());
        Ok((
            DocumentClient {
                target,
                nodes,
                config,
            },
            key,
        ))
    }
}

struct DocumentClient {
    target: Target,
    nodes: NodeAddresses,
    config: ClientConfig,
}

impl DocumentClient {
    async fn explain(&mut self, key: &Key, cause: net::Error) -> Error {
        use Refusal::{Exists, NotFound, TooLarge, UnknownCollection};
        let is_on_etcd = matches!(&self.target, Target::Cluster(it) if it.cluster_name().is_some());
        let problems = match cause {
            net::Error::Document(NotFound | Exists | TooLarge | UnknownCollection) => String::new(),
            _ if is_on_etcd => self.nodes.problems(&self.config).await,
            _ => String::new(),
        };
        let net::Error::Document(refusal) = cause else {
            return anyhow!("{:#}{problems}", Error::from(cause));
        };
        let name = String::from_utf8_lossy(&key.bytes);
        if let (Target::Node(client), Refusal::NotActive) = (&mut self.target, &refusal)
            && let Ok(status) = client.status([client.partition_of(&key.bytes)]).await
        {
            return anyhow!("{name:.80}: {refusal}: {}", why_not_writable(&status[0]));
        }
        let message = with_write_advice(&refusal, is_on_etcd);
        anyhow!("{name:.80}: {message}{problems}")
    }
}

#[derive(clap::Args)]
struct WriteOptions {
    /// Only if the document still has this CAS
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    cas: Option<u64>,
    #[command(flatten)]
    durability: DurabilityOption,
}

impl WriteOptions {
    /// Sends the write, and prints its partition, seqno and CAS. The CAS is a string, since it is
    /// too large for a number in most JSON readers.
    async fn write(&self, client: &mut DocumentClient, mut write: Write) -> Result<()> {
        write.condition = self.cas.map_or(write.condition, Condition::Cas);
        self.durability.apply_to(&mut write);
        let (partition, outcome) = match &mut client.target {
            Target::Node(client) => {
                let outcome = client.write([&write]).await?.remove(0);
                (
                    client.partition_of(&write.key.bytes),
                    outcome.map_err(Into::into),
                )
            }
            Target::Cluster(cluster) => (
                cluster.partition_of(&write.key.bytes),
                cluster.write(&write).await,
            ),
        };
        let written = match outcome {
            Ok(written) => written,
            Err(cause) => return Err(client.explain(&write.key, cause).await),
        };
        let receipt = json!({"partition": partition, "seqno": written.seqno.0, "cas": written.cas.to_string()});
        Ok(json_line(&receipt, &mut io::stdout())?)
    }
}

#[derive(clap::Args)]
pub struct PutArguments {
    #[command(flatten)]
    target: DocumentAddress,
    /// Its value, or - to read that from standard input
    #[arg(allow_negative_numbers = true)]
    value: OsString,
    #[command(flatten)]
    options: WriteOptions,
    #[command(flatten)]
    access: Access,
}

impl PutArguments {
    pub async fn run(self) -> Result<()> {
        let mut value = self.value.into_encoded_bytes();
        if value == b"-" {
            value.clear();
            io::stdin()
                .take(MAX_VALUE_BYTES as u64 + 1)
                .read_to_end(&mut value)?;
            ensure!(
                value.len() <= MAX_VALUE_BYTES,
                "the value is longer than {MAX_VALUE_BYTES} bytes"
            );
        }
        let (mut client, key) = self.target.connect(&self.access).await?;
        self.options
            .write(&mut client, Write::set(key, content_of(value)))
            .await
    }
}

#[derive(clap::Args)]
pub struct DeleteArguments {
    #[command(flatten)]
    target: DocumentAddress,
    #[command(flatten)]
    options: WriteOptions,
    #[command(flatten)]
    access: Access,
}

impl DeleteArguments {
    pub async fn run(self) -> Result<()> {
        let (mut client, key) = self.target.connect(&self.access).await?;
        self.options.write(&mut client, Write::delete(key)).await
    }
}

#[derive(clap::Args)]
pub struct GetArguments {
    #[command(flatten)]
    target: DocumentAddress,
    /// Print its CAS instead
    #[arg(long)]
    cas: bool,
    #[command(flatten)]
    access: Access,
}

impl GetArguments {
    /// A pipe or a file gets exactly the value's bytes.
    pub async fn run(self) -> Result<()> {
        let (mut client, key) = self.target.connect(&self.access).await?;
        let found = match &mut client.target {
            Target::Node(client) => client.get(&key).await,
            Target::Cluster(cluster) => cluster.get(&key).await,
        };
        let document = match found.and_then(|found| Ok(found.ok_or(Refusal::NotFound)?)) {
            Ok(document) => document,
            Err(cause) => return Err(client.explain(&key, cause).await),
        };
        let (mut out, value) = (io::stdout().lock(), document.content.value);
        if self.cas {
            writeln!(out, "{}", document.cas)?;
        } else if out.is_terminal() {
            String::from_utf8_lossy(&value)
                .lines()
                .try_for_each(|line| writeln!(out, "{}", printable(line)))?;
        } else {
            out.write_all(&value)?;
        }
        Ok(out.flush()?)
    }
}
