//! The options of `seqfeed serve`, and the checks on them that need no store.
//!
//! The doc comments on the fields are the help text.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use seqfeed::MAX_PARTITIONS;
use seqfeed::stores::redb::Retention;
use tracing::level_filters::LevelFilter;

use super::cluster::ClusterArguments;
use crate::access::Access;
use crate::collections::parse_collection;

const MAX_COLLECTIONS: usize = 4096;

#[derive(clap::Args)]
pub struct ServeArguments {
    /// The folder for this node's data, which is created if need be
    #[arg(long, value_name = "DIR", required_unless_present = "sqlite")]
    pub data: Option<PathBuf>,
    /// Serve the changes to this SQLite database instead, read-only, as `watch` prints them
    #[arg(long, value_name = "FILE", conflicts_with_all = ["data", "advertise", "replica_of", "collection", "cache_mib", "keep_history", "keep_old_values", "drop_history"])]
    pub sqlite: Option<PathBuf>,
    /// With --sqlite, serve this table. Can be given more than once [default: all]
    #[arg(
        long,
        value_name = "NAME",
        requires = "sqlite",
        conflicts_with = "data"
    )]
    pub table: Vec<String>,
    /// Where to listen. Any address but loopback needs --user
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:11210")]
    pub listen: String,
    /// Where the other nodes reach this one [default: where it listens]
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<String>,
    /// Where to serve /metrics and /health, which need no login [default: a free port on loopback]
    #[arg(long, value_name = "ADDR")]
    pub http: Option<String>,
    /// How many partitions new data has [default: as many as --replica-of or its cluster has, which it waits for, or else 1024; with --sqlite, 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_PARTITIONS)))]
    pub partitions: Option<u16>,
    /// Be a replica of this node
    #[arg(long, value_name = "ADDR")]
    pub replica_of: Option<String>,
    /// This node's name in topologies [default: as before, or at first the address it listens on]
    #[arg(long, value_parser = parse_name)]
    pub name: Option<String>,
    /// Have a collection with this name too. Can be given more than once
    #[arg(long, value_name = "NAME", value_parser = parse_collection)]
    pub collection: Vec<String>,
    /// MiB of memory for recent changes. Readers that fall further behind are served from the disk
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(2..=1 << 18))]
    pub memory_mib: u32,
    /// MiB of memory for the store's cache of its file
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(..=1 << 18))]
    pub cache_mib: u32,
    /// Keep every version for `tail --every-version`: at least this much, as 64MiB, or this long, as 24h
    #[arg(long, value_name = "SIZE|TIME", value_parser = parse_retention)]
    pub keep_history: Option<Retention>,
    /// Also keep the value that each change replaced, for `tail --old-values`
    #[arg(long, requires = "keep_history")]
    pub keep_old_values: bool,
    /// Start without --keep-history, which deletes the history, or without --keep-old-values, though this node had it
    #[arg(long, conflicts_with = "keep_old_values")]
    pub drop_history: bool,
    /// The most that the node keeps for a named subscriber that is behind, of tombstones and of history each
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    pub max_held: ByteSize,
    /// How many connections there can be at once [default: 1024, if the limit on open files allows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections: Option<u32>,
    /// What to log on standard error: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "warn")]
    pub log: LevelFilter,
    #[command(flatten)]
    pub access: Access,
    /// Take only TLS connections, with the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in a PEM file
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Take PLAIN and HTTP logins without TLS beyond loopback too, where anyone on the path can read the password
    #[arg(long)]
    pub allow_plain_without_tls: bool,
    /// Serve with no login, though this node had a user, or its SQLite database is private
    #[arg(long, conflicts_with = "user")]
    pub drop_user: bool,
    /// Serve without TLS, though this node had it
    #[arg(long, conflicts_with = "tls_cert")]
    pub drop_tls: bool,
    /// With --sqlite, let clients drop named subscribers
    #[arg(long, requires = "sqlite")]
    pub allow_subscriber_drops: bool,
    #[command(flatten)]
    pub cluster: ClusterArguments,
}

impl ServeArguments {
    /// Refuses too many collections. The store would too, but only after a new folder was set up.
    pub fn check_collections(&self) -> Result<()> {
        let count = BTreeSet::from_iter(&self.collection).len();
        ensure!(
            count <= MAX_COLLECTIONS,
            "a node can have {MAX_COLLECTIONS} collections, and --collection names {count}"
        );
        Ok(())
    }
}

/// Refuses what could be read two ways: `64M` is megabytes to one parser, and months to the other.
fn parse_retention(text: &str) -> Result<Retention, &'static str> {
    let has_unit = text.trim_end().ends_with(char::is_alphabetic);
    let size = text.trim().parse::<ByteSize>().ok().filter(|_| has_unit);
    match (size, humantime::parse_duration(text).ok()) {
        (Some(ByteSize(bytes @ 1..)), None) => Ok(Retention::Bytes(bytes)),
        (None, Some(time)) if !time.is_zero() => Ok(Retention::Time(time)),
        (Some(_), Some(_)) => Err("that could be a size or a time; use MiB, min or months"),
        _ => Err("give a size such as 64MiB, or a time such as 24h, above zero"),
    }
}

fn parse_name(name: &str) -> Result<String, &'static str> {
    let is_valid = (1..=250).contains(&name.len()) && name != "-";
    is_valid
        .then(|| name.to_owned())
        .ok_or("a name has 1 to 250 bytes, and is not \"-\"")
}
