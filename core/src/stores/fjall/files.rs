//! The database and its keyspaces: commits, snapshots and syncs.

use std::time::Duration;

use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode, Snapshot};
use foldhash::HashMap;

use super::error::{FileError, TableError};
use super::group::{Group, Round};
use super::layout::{META, RECORDS, is_keyspace_name};
use super::rows::Rows;
use crate::stores::adapter::catalog::{Catalog, RESERVED_PREFIX};
use crate::stores::adapter::roster::Roster;
use crate::sync::{Arc, AtomicBool, Mutex};

/// A catalog, and its keyspaces by name. The handle keeps a deleted one readable for older views.
pub(super) struct Listed {
    pub(super) catalog: Arc<Catalog>,
    pub(super) keyspaces: HashMap<String, Keyspace>,
}

impl Listed {
    /// Creates the keyspaces that are missing.
    pub(super) fn open(db: &Database, catalog: Arc<Catalog>) -> fjall::Result<Arc<Self>> {
        let names = catalog.tables.iter().map(|fed| &fed.name);
        let opened = names.map(|name| Ok((name.clone(), open_keyspace(db, name)?)));
        let keyspaces = opened.collect::<fjall::Result<_>>()?;
        Ok(Arc::new(Self { catalog, keyspaces }))
    }
}

/// Creates it, durably, if there is none. `name` must be one that a keyspace can have.
pub(super) fn open_keyspace(db: &Database, name: &str) -> fjall::Result<Keyspace> {
    db.keyspace(name, KeyspaceCreateOptions::default)
}

/// The rows that a table has before it is fed, if it exists.
pub(super) fn unfed_rows(db: &Database, name: &str) -> Result<Option<Keyspace>, TableError> {
    if name.starts_with(RESERVED_PREFIX) {
        return Err(TableError::ReservedName(name.to_owned()));
    }
    if !is_keyspace_name(name) {
        return Err(TableError::NameLength(name.len()));
    }
    Ok(existing(db, name).map_err(FileError::from)?)
}

pub(super) fn existing(db: &Database, name: &str) -> fjall::Result<Option<Keyspace>> {
    (db.keyspace_exists(name).then(|| open_keyspace(db, name))).transpose()
}

pub(super) struct Files {
    pub(super) db: Database,
    pub(super) meta: Keyspace,
    pub(super) records: Keyspace,
    pub(super) roster: Roster,
    pub(super) group: Group,
    /// There may be sweeps or orphans to see to. The writers' lock orders its uses.
    pub(super) is_untidy: AtomicBool,
    /// Held for each commit, and to open a snapshot. A flush or a compaction raises the seqno at
    /// which fjall opens snapshots, so one that is opened in mid-batch could see part of the batch.
    gate: Mutex<Arc<Listed>>,
}

impl Files {
    pub(super) fn open(db: Database, roster: Roster) -> fjall::Result<Self> {
        Ok(Self {
            meta: open_keyspace(&db, META)?,
            records: open_keyspace(&db, RECORDS)?,
            gate: Mutex::new(Listed::open(&db, roster.catalog.load_full())?),
            db,
            roster,
            group: Group::default(),
            is_untidy: AtomicBool::new(true),
        })
    }

    pub(super) fn rows(&self, keyspace: Keyspace) -> Rows {
        let meta = self.meta.clone();
        Rows { keyspace, meta }
    }

    pub(super) fn listed(&self) -> Arc<Listed> {
        Arc::clone(&self.gate.lock())
    }

    /// Blocks while a commit is under way.
    pub(super) fn snapshot(&self) -> (Snapshot, Arc<Listed>) {
        let listed = self.gate.lock();
        (self.db.snapshot(), Arc::clone(&listed))
    }

    /// Commits without a sync. `relisted` has the catalog that the batch saves, if it saves one.
    pub(super) fn commit(
        &self,
        batch: fjall::OwnedWriteBatch,
        relisted: Option<Arc<Listed>>,
    ) -> fjall::Result<()> {
        let mut listed = self.gate.lock();
        batch.commit()?;
        if let Some(relisted) = relisted {
            self.roster.catalog.store(Arc::clone(&relisted.catalog));
            *listed = relisted;
        }
        Ok(())
    }

    /// Makes every commit so far durable. It waits for no writer, so a writer may call it.
    pub(super) fn sync(&self) -> fjall::Result<()> {
        self.wait_for(self.group.next_round([]), Duration::ZERO)
    }

    pub(super) fn wait_for(&self, round: Round, window: Duration) -> fjall::Result<()> {
        let fsync = || self.db.persist(PersistMode::SyncData);
        (self.group).wait_for(round, window, self.roster.partitions(), fsync)
    }
}
