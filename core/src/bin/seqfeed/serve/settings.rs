//! What a node keeps across restarts, besides its documents.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};
use seqfeed::PartitionId;
use serde::{Deserialize, Serialize};

/// One row: the format's version, and JSON. No collection can have this name.
const TABLE: TableDefinition<(), (u32, &str)> = TableDefinition::new("serve.settings");
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub name: String,
    pub partitions: u16,
    /// The last `--replica-of`. Given again, it does not undo the moves made since.
    pub replica_of: Option<String>,
    /// The partitions that follow each address, while they are replicas.
    pub sources: BTreeMap<String, BTreeSet<PartitionId>>,
}

impl Settings {
    pub fn new(name: String, partitions: u16) -> Self {
        Self {
            name,
            partitions,
            replica_of: None,
            sources: BTreeMap::new(),
        }
    }

    pub fn set_source(&mut self, source: &str, partitions: &[PartitionId]) {
        self.sources
            .entry(source.to_owned())
            .or_default()
            .extend(partitions);
        self.sources.retain(|address, followers| {
            if address != source {
                followers.retain(|partition| !partitions.contains(partition));
            }
            !followers.is_empty()
        });
    }
}

pub struct SettingsTable(pub Arc<Database>);

impl SettingsTable {
    pub fn read(&self) -> Result<Option<Settings>> {
        let txn = self.0.begin_read()?;
        let table = match txn.open_table(TABLE) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(None),
            table => table?,
        };
        let row = table.get(())?.context("the node's settings are missing")?;
        let (version, json) = row.value();
        ensure!(
            version == VERSION,
            "the node's settings have format {version}, and this release reads {VERSION}"
        );
        serde_json::from_str(json).context("the node's settings are damaged")
    }

    pub fn write(&self, settings: Settings) -> Result<Settings> {
        let txn = self.0.begin_write()?;
        txn.open_table(TABLE)?
            .insert((), (VERSION, serde_json::to_string(&settings)?.as_str()))?;
        txn.commit()?;
        Ok(settings)
    }

    /// The follower makes one such call at a time.
    pub fn set_source(&self, source: &str, partitions: &[PartitionId]) -> Result<()> {
        let mut settings = self.read()?.context("the node's settings are missing")?;
        settings.set_source(source, partitions);
        self.write(settings).map(drop)
    }
}
