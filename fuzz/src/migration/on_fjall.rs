//! Format 1 on fjall, for the `migration` target.

use std::sync::LazyLock;

use fjall::{Database, KeyspaceCreateOptions};
use seqfeed::stores::fjall::{AttachError, FjallFeed, Options};
use seqfeed::stores::map::MemoryTables;
use tempfile::TempDir;

use crate::Choices;
use crate::damage::{self, set_checksum};
use crate::history::TABLES;

const META: &str = "seqfeed.meta";
const RECORDS: &str = "seqfeed.records";
const KEYSPACES: [&str; 5] = [META, RECORDS, TABLES[0], TABLES[1], TABLES[2]];

static FIXTURE: LazyLock<MemoryTables> = LazyLock::new(|| {
    let (folder, mut tables) = (super::unpack("fjall.sz"), MemoryTables::default());
    let database = Database::builder(&folder).open().unwrap();
    for name in KEYSPACES {
        let keyspace = database.keyspace(name, KeyspaceCreateOptions::default);
        for row in keyspace.unwrap().iter() {
            let (key, value) = row.into_inner().unwrap();
            tables.rows_mut(name).insert(key.to_vec(), value.to_vec());
        }
    }
    tables
});

pub(super) fn damaged(choices: &mut Choices<'_>, damages: usize) -> MemoryTables {
    let mut tables = FIXTURE.clone();
    // The fixture lacks the rows that only a crash leaves: of a drop, and of a reset.
    if choices.one_in(2) {
        let (records, mut removal) = (tables.rows_mut(RECORDS), b"orders....".to_vec());
        set_checksum(&[], &mut removal);
        records.insert(b"w\0\0\0\0\0\x08".to_vec(), removal);
        records.insert(b"oemptied".to_vec(), Vec::new());
    }
    if choices.one_in(16) {
        let meta = tables.rows_mut(META);
        meta.insert(b"resetting".to_vec(), Vec::new());
    }
    for _ in 0..damages {
        let rows = tables.rows_mut(choices.pick(&[RECORDS, RECORDS, RECORDS, META]));
        if let Some(key) = damage::pick_key(choices, rows) {
            damage::row(choices, rows, key, |_, row| set_checksum(&[], row));
        }
    }
    tables
}

/// Returns the tables after the migration.
pub(super) fn migrate(tables: &MemoryTables) -> Result<MemoryTables, AttachError> {
    let folder = TempDir::new().unwrap();
    // So little is written that fjall has no work for a thread.
    let builder = Database::builder(&folder).worker_threads_unchecked(0);
    let database = builder.open().unwrap();
    let mut batch = database.batch();
    for name in KEYSPACES {
        let keyspace = database.keyspace(name, KeyspaceCreateOptions::default);
        let keyspace = keyspace.unwrap();
        for (key, value) in tables.rows(name) {
            batch.insert(&keyspace, key.as_slice(), value.as_slice());
        }
    }
    batch.commit().unwrap();
    let map = FjallFeed::migrate(database, &Options::new(super::config()))?;
    Ok(super::copy(&*map))
}
