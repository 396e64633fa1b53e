//! A redb database as a [`Map`].

use std::cell::RefCell;
use std::ops::{ControlFlow, Deref};
use std::rc::Rc;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use redb::{
    CommitError, Database, DatabaseError, MultimapTableHandle, ReadTransaction, ReadableDatabase,
    ReadableTable, ReadableTableMetadata, TableDefinition, TableHandle,
};

use super::codec::Bytes;
use super::raw::{Declarations, RawTable};
use crate::partition::Durability;
use crate::store_api::BoxError;
use crate::stores::map::{
    ApplyError, AttachError, DatabaseClaim, FileError, HISTORY_TABLE, Map, MapSnapshot, RowVisitor,
    TableError, TypedTables, WriteBatch,
};
use crate::sync::Arc;

/// This table has the format, in a row that every release can read.
pub(super) const META: TableDefinition<&str, Bytes> = TableDefinition::new("seqfeed.meta");

/// `name` must not be empty, or redb panics.
pub(super) fn definition(name: &str) -> TableDefinition<'_, Bytes, Bytes> {
    TableDefinition::new(name)
}

/// The database of a [`RedbFeed`](super::RedbFeed), for reading.
pub struct DatabaseReader {
    _claim: DatabaseClaim,
    /// redb checks and shrinks a database only through `&mut`. Nothing else locks this for writing.
    database: RwLock<Arc<Database>>,
    quick_repair: bool,
    pub(super) declared: Declarations,
}

impl DatabaseReader {
    /// Begins a read transaction, as `Database::begin_read` does. Blocks only while the file is being
    /// checked or shrunk.
    ///
    /// # Errors
    ///
    /// If redb fails.
    pub fn begin_read(&self) -> Result<ReadTransaction, redb::TransactionError> {
        self.database().begin_read()
    }

    pub(super) fn new(database: Arc<Database>, quick_repair: bool) -> Result<Self, AttachError> {
        let _claim = DatabaseClaim::new(&*database)?;
        let mut txn = database.begin_write().map_err(FileError::database)?;
        // redb has no other way to ask for its concurrency mode.
        txn.set_durability(redb::Durability::None)
            .map_err(|_| AttachError::SharedBetweenProcesses)?;
        drop(txn);
        Ok(Self {
            _claim,
            database: RwLock::new(database),
            quick_repair,
            declared: Declarations::default(),
        })
    }

    fn database(&self) -> RwLockReadGuard<'_, Arc<Database>> {
        self.database.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn begin_write(&self) -> Result<redb::WriteTransaction, redb::TransactionError> {
        self.database().begin_write()
    }

    /// `None` if the table does not exist. This needs no types.
    pub(super) fn row_count(&self, table: &str) -> Result<Option<u64>, BoxError> {
        match self.begin_read()?.open_untyped_table(definition(table)) {
            Err(redb::TableError::TableDoesNotExist(_)) => Ok(None),
            rows => Ok(Some(rows?.len()?)),
        }
    }

    /// Makes the writes of `batch` in `txn`, if the feed still owns the database.
    pub(super) fn write(
        &self,
        txn: &redb::WriteTransaction,
        batch: &WriteBatch,
    ) -> Result<(), BoxError> {
        for (old, new) in batch.renames() {
            txn.open_table(definition(old))?;
            txn.delete_table(definition(new))?;
            txn.rename_table(definition(old), definition(new))?;
        }
        for (name, mut writes) in batch.tables() {
            if name == META.name() {
                let mut meta = txn.open_table(META)?;
                for (key, value) in writes {
                    meta.insert(str::from_utf8(key)?, value.unwrap_or_default())?;
                }
                continue;
            }
            let is_history = name == HISTORY_TABLE;
            if !is_history && let Some(types) = self.declared.typed(name) {
                types.write(txn, name, &mut writes)?;
                continue;
            }
            let mut table = txn.open_table(definition(name))?;
            if is_history {
                batch.check_owner(table.last()?.as_ref().map(|(key, _)| key.value()))?;
            }
            for (key, value) in writes {
                match value {
                    Some(value) => table.insert(key, value)?,
                    None => table.remove(key)?,
                };
            }
        }
        Ok(())
    }

    pub(super) fn commit(
        &self,
        mut txn: redb::WriteTransaction,
        durability: Durability,
    ) -> Result<(), ApplyError> {
        match durability {
            Durability::Synced => txn.set_quick_repair(self.quick_repair),
            Durability::Buffered => txn
                .set_durability(redb::Durability::None)
                .map_err(not_committed)?,
        }
        txn.commit().map_err(|error| match error {
            CommitError::TransactionPoisoned => not_committed(error),
            error => error.into(),
        })
    }

    /// Runs `work` with the database to itself. Returns `None` if a transaction is being begun.
    pub(super) fn exclusively<T>(
        &self,
        work: impl FnOnce(&mut Database) -> T,
    ) -> Result<Option<T>, BoxError> {
        let Ok(mut database) = self.database.try_write() else {
            return Ok(None);
        };
        let shared = "redb can check or shrink only a database that is not shared; give `attach` the `Database` itself";
        Ok(Some(work(Arc::get_mut(&mut database).ok_or(shared)?)))
    }
}

impl std::fmt::Debug for DatabaseReader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DatabaseReader").finish_non_exhaustive()
    }
}

pub(super) fn not_committed(cause: impl Into<BoxError>) -> ApplyError {
    ApplyError::NotCommitted(cause.into())
}

/// The error for a table that redb has refused to open with some types.
pub(super) fn other_types(table: &str, cause: redb::TableError) -> TableError {
    TableError::Type {
        table: table.to_owned(),
        cause: cause.into(),
    }
}

pub(super) struct RedbMap(pub(super) DatabaseReader);

impl Map for RedbMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        let txn = Box::new(self.0.begin_read()?);
        Ok(Box::new(RedbSnapshot::new(txn, &self.0)))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let txn = self.0.begin_write().map_err(not_committed)?;
        self.0.write(&txn, batch).map_err(not_committed)?;
        self.0.commit(txn, Durability::Buffered)
    }

    fn sync(&self) -> Result<(), BoxError> {
        // Readers are told the message of this error, so it is redb's own.
        let committed = self.0.commit(self.0.begin_write()?, Durability::Synced);
        committed.map_err(ApplyError::into_cause)
    }

    fn check_table(&self, table: &str) -> Result<(), BoxError> {
        let failed = |cause: redb::Error| TableError::from(FileError::database(cause));
        let txn = self.0.begin_read().map_err(|cause| failed(cause.into()))?;
        Err(Box::new(
            match self.0.declared.of(table).open(&txn, table) {
                Ok(_) | Err(redb::TableError::TableDoesNotExist(_)) => return Ok(()),
                Err(redb::TableError::Storage(cause)) => failed(cause.into()),
                Err(cause) => other_types(table, cause),
            },
        ))
    }

    fn is_free(&self, table: &str) -> Result<bool, BoxError> {
        let txn = self.0.begin_read()?;
        Ok(txn.list_tables()?.all(|other| other.name() != table)
            && txn
                .list_multimap_tables()?
                .all(|other| other.name() != table))
    }

    fn delete_table(&self, table: &str) -> Result<(), BoxError> {
        let txn = self.0.begin_write()?;
        // A read transaction now sees what this one does.
        if self.0.row_count(table)? == Some(0) {
            txn.delete_table(definition(table))?;
        }
        Ok(self
            .0
            .commit(txn, Durability::Buffered)
            .map_err(FileError::from)?)
    }

    fn can_rename_tables(&self) -> bool {
        true
    }

    fn typed_tables(&self) -> Option<&dyn TypedTables> {
        (!self.0.declared.is_empty()).then_some(&self.0.declared)
    }

    /// redb does not verify a page as it reads it.
    fn check_integrity(&self) -> Result<bool, BoxError> {
        match self.0.exclusively(Database::check_integrity)? {
            None | Some(Err(DatabaseError::TransactionInProgress)) => Ok(false),
            Some(Ok(true)) => Ok(true),
            Some(Ok(false)) => {
                Err("the file was damaged, and redb has repaired it; attach again".into())
            }
            Some(Err(cause)) => Err(cause.into()),
        }
    }
}

type OpenTable = Option<Rc<dyn RawTable>>;

/// A read transaction, owned or borrowed, with the tables that have been opened in it.
pub(super) struct RedbSnapshot<'a, T> {
    txn: T,
    declared: &'a Declarations,
    /// The history, and the last other table. Each is `None` if it does not exist.
    tables: RefCell<[Option<(String, OpenTable)>; 2]>,
}

impl<'a, T: Deref<Target = ReadTransaction>> RedbSnapshot<'a, T> {
    pub(super) fn new(txn: T, database: &'a DatabaseReader) -> Self {
        Self {
            txn,
            declared: &database.declared,
            tables: RefCell::default(),
        }
    }

    fn table(&self, name: &str) -> Result<OpenTable, BoxError> {
        let cached = &mut self.tables.borrow_mut()[usize::from(name != HISTORY_TABLE)];
        if let Some((_, table)) = cached.as_ref().filter(|(open, _)| open == name) {
            return Ok(table.clone());
        }
        let table = match self.declared.of(name).open(&self.txn, name) {
            Err(redb::TableError::TableDoesNotExist(_)) => None,
            table => Some(table?),
        };
        Ok(cached.insert((name.to_owned(), table)).1.clone())
    }
}

impl<T: Deref<Target = ReadTransaction>> MapSnapshot for RedbSnapshot<'_, T> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        (self.table(table)?).map_or(Ok(()), |table| table.get(key, visit))
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        (self.table(table)?).map_or(Ok(()), |table| table.scan((start, end), false, visit))
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        let visit = &mut |key: &[u8], value: &[u8]| {
            visit(key, value);
            ControlFlow::Break(())
        };
        (self.table(table)?).map_or(Ok(()), |table| table.scan((start, Some(end)), true, visit))
    }
}

#[cfg(all(test, feature = "testing"))]
#[test]
fn redb_passes_the_conformance_suite() {
    crate::stores::conformance::check_map(|folder| {
        let database = Database::create(folder.join("feed.redb"))?;
        Ok(RedbMap(DatabaseReader::new(database.into(), false)?))
    })
    .unwrap();
}
