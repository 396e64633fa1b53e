//! What a node keeps across restarts, besides its documents.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};
use seqfeed::PartitionId;
use serde::{Deserialize, Serialize};

/// One row: the format's version, and JSON. No collection can have this name.
const TABLE: TableDefinition<(), (u32, &str)> = TableDefinition::new("serve.settings");
/// Of the whole folder, so it rises with the feed's format too. The row's type never changes.
const VERSION: u32 = 2;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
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

/// `None` before the first start.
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

pub struct SettingsTable(pub Arc<Database>);

impl SettingsTable {
    pub fn write(&self, settings: Settings) -> Result<Settings> {
        let txn = self.0.begin_write()?;
        txn.open_table(TABLE)?
            .insert((), (VERSION, serde_json::to_string(&settings)?.as_str()))?;
        txn.commit()?;
        Ok(settings)
    }

    /// The follower makes one such call at a time.
    pub fn set_source(&self, source: &str, partitions: &[PartitionId]) -> Result<()> {
        let mut settings = read(&*self.0)?.context("the node's settings are missing")?;
        settings.set_source(source, partitions);
        self.write(settings).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_has_this_json() {
        let json =
            r#"{"name":"b","partitions":3,"replica_of":"a:1","sources":{"a:1":[0,2],"c:1":[1]}}"#;
        let mut settings = Settings::new("b".to_owned(), 3);
        settings.replica_of = Some("a:1".to_owned());
        settings.set_source("a:1", &[0, 1, 2]);
        settings.set_source("c:1", &[1]);
        assert_eq!(serde_json::to_string(&settings).unwrap(), json);
        assert_eq!(serde_json::from_str::<Settings>(json).unwrap(), settings);
    }
}
