//! The settings that a node keeps across restarts, in a table of its redb file.
//!
//! `serve` reads and writes them at each start. Their version is the format of the whole folder.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, Table, TableDefinition, TableError};
use seqfeed::PartitionId;
use seqfeed::stores::redb::{PartitionRule, RedbFeed};
use serde::{Deserialize, Serialize};

/// The table has one row: the format's version, and JSON. No collection can have this name.
const TABLE: TableDefinition<(), (u32, &str)> = TableDefinition::new("serve.settings");
/// The data folder's format, which must rise whenever the feed's does. The row's type never changes.
const VERSION: u32 = 2;

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub name: String,
    pub partitions: u16,
    /// The rule that the node took from its first source, unless that is the whole key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_rule: Option<StoredRule>,
    /// The last `--replica-of`. A restart with the same value does not undo a later move or promotion.
    pub replica_of: Option<String>,
    /// Whether the node has had a user. If so, a start without one needs `--drop-user`.
    #[serde(default)]
    pub has_user: bool,
    /// Whether the node has had TLS. If so, a start without it needs `--drop-tls`.
    #[serde(default)]
    pub has_tls: bool,
    /// The node's cluster on etcd. A start outside it needs `--leave-cluster`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// Format 1 kept here which partitions follow each address. The first start after that moves
    /// them to the partitions' own states.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sources: BTreeMap<String, BTreeSet<PartitionId>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredRule {
    Prefix(u16),
    Delimiter(u8),
}

impl Settings {
    pub fn new(name: String, (partitions, rule): (u16, PartitionRule)) -> Result<Self> {
        let partition_rule = match rule {
            PartitionRule::WholeKey => None,
            PartitionRule::Prefix(bytes) => Some(StoredRule::Prefix(bytes)),
            PartitionRule::Delimiter(byte) => Some(StoredRule::Delimiter(byte)),
            _ => bail!("a node cannot partition by {rule}"),
        };
        Ok(Self {
            name,
            partitions,
            partition_rule,
            ..Self::default()
        })
    }

    pub fn rule(&self) -> PartitionRule {
        match self.partition_rule {
            None => PartitionRule::WholeKey,
            Some(StoredRule::Prefix(bytes)) => PartitionRule::Prefix(bytes),
            Some(StoredRule::Delimiter(byte)) => PartitionRule::Delimiter(byte),
        }
    }
}

/// Returns `None` before the first start. Fails if the format is newer than this release reads.
pub fn read(database: &impl ReadableDatabase) -> Result<Option<Settings>> {
    let txn = database.begin_read()?;
    let table = match txn.open_table(TABLE) {
        Err(TableError::TableDoesNotExist(_)) => return Ok(None),
        table => table?,
    };
    let row = table.get(())?.context("the node's settings are missing")?;
    let (version, json) = row.value();
    ensure!(
        version <= VERSION,
        "the node's data has format {version}, and this release reads up to {VERSION}; upgrade seqfeed"
    );
    let settings = serde_json::from_str(json).context("the node's settings are damaged")?;
    ensure!(version > 0, "the node's settings are damaged");
    Ok(Some(settings))
}

pub fn write_before_attach(database: &Database, settings: &Settings) -> Result<()> {
    let txn = database.begin_write()?;
    insert(txn.open_table(TABLE)?, settings)?;
    Ok(txn.commit()?)
}

pub fn write(feed: &RedbFeed, settings: &Settings) -> Result<()> {
    let txn = feed.begin_write()?;
    insert(txn.open_unfed_table(TABLE)?, settings)?;
    Ok(txn.commit()?)
}

fn insert(mut table: Table<'_, (), (u32, &'static str)>, settings: &Settings) -> Result<()> {
    table.insert((), (VERSION, serde_json::to_string(settings)?.as_str()))?;
    Ok(())
}
