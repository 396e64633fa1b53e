//! One redb transaction, whose writes to fed tables are recorded.

use std::fmt;

use redb::{
    CommitError, Key, MultimapTable, MultimapTableDefinition, MultimapTableHandle, TableDefinition,
    TableHandle, Value,
};

use super::map::{DatabaseReader, not_committed, other_types};
use super::shadowed::{self, SHADOWED};
use super::table::{EqualKeys, Recording, RowWriter, Table};
use crate::change::{Edit, Seqno};
use crate::durability::{Requirement, SyncWrite};
use crate::partition::Durability;
use crate::stores::map::{FileError, Recorder, SyncCommitError, WriteBatch, WriteError};

/// A redb write transaction whose changes to fed tables reach subscribers when it commits.
///
/// Dropping it aborts it. Until then other writers wait, and so do `sync` and the engine's methods
/// that write to the store. Calling one of those from the thread that holds the transaction deadlocks.
///
/// # Examples
///
/// ```
/// use seqfeed::{Config, Seqno};
///
/// # use redb::{Database, ReadableTable, TableDefinition};
/// # use seqfeed::stores::redb::{Options, RedbFeed};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("app.redb");
/// const USERS: TableDefinition<&str, u32> = TableDefinition::new("users");
/// const COUNTS: TableDefinition<&str, u64> = TableDefinition::new("counts");
/// let feed = RedbFeed::attach(Database::create(path)?, Options::new(Config::new()).table(USERS))?;
///
/// let txn = feed.begin_write()?;
/// txn.open_table(USERS)?.insert("ada", 1815)?;
/// // This row commits with the other, and takes no seqno.
/// txn.open_unfed_table(COUNTS)?.insert("users", 1)?;
/// txn.commit()?;
/// assert_eq!(feed.engine().partition(0)?.high_seqno(), Seqno(1));
///
/// let users = feed.database().begin_read()?.open_table(USERS)?;
/// assert_eq!(users.get("ada")?.unwrap().value(), 1815);
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[must_use = "a transaction that is dropped is aborted"]
pub struct WriteTransaction<'a> {
    pub(super) txn: redb::WriteTransaction,
    pub(super) database: &'a DatabaseReader,
    /// This is last, so that the next writer finds redb free.
    pub(super) recorder: Recorder<'a>,
}

impl WriteTransaction<'_> {
    /// Opens a fed table. Several may be open at once. Blocks on redb's file.
    ///
    /// # Errors
    ///
    /// If the table is not fed, has no collection yet, is open already or has other types, or redb
    /// fails.
    pub fn open_table<K: Key + 'static, V: Value + 'static>(
        &self,
        table: TableDefinition<'_, K, V>,
    ) -> Result<Table<'_, K, V>, WriteError> {
        let collection = self.recorder.check_fed(table.name())?;
        let rows = self.opened(table.name(), self.txn.open_table(table))?;
        Table::new(rows, collection, self, || {
            let shadowed = self.opened(SHADOWED.name(), self.txn.open_table(SHADOWED))?;
            let has_shadowed = shadowed::has_any(&shadowed, table.name());
            Ok(EqualKeys {
                locked: self.recorder.locked_keys(collection, K::compare),
                has_shadowed: has_shadowed.map_err(|cause| self.poison(cause))?,
            })
        })
    }

    /// Opens a plain table, whose changes commit with the rest but reach no subscriber.
    /// Blocks on redb's file.
    ///
    /// # Errors
    ///
    /// If the table is fed, is the feed's own, is open already or has other types, or redb fails.
    pub fn open_unfed_table<K: Key + 'static, V: Value + 'static>(
        &self,
        table: TableDefinition<'_, K, V>,
    ) -> Result<redb::Table<'_, K, V>, WriteError> {
        self.recorder.check_unfed(table.name())?;
        let opened = self.opened(table.name(), self.txn.open_table(table));
        opened.inspect(|_| self.recorder.note_unfed(table.name()))
    }

    /// As [`open_unfed_table`](Self::open_unfed_table), for a multimap table. None can be fed.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn open_multimap_table<K: Key + 'static, V: Key + 'static>(
        &self,
        table: MultimapTableDefinition<'_, K, V>,
    ) -> Result<MultimapTable<'_, K, V>, WriteError> {
        self.recorder.check_unfed(table.name())?;
        let opened = self.opened(table.name(), self.txn.open_multimap_table(table));
        opened.inspect(|_| self.recorder.note_unfed(table.name()))
    }

    fn opened<T>(&self, name: &str, table: Result<T, redb::TableError>) -> Result<T, WriteError> {
        table.map_err(|error| match error {
            redb::TableError::Storage(error) => self.recorder.poison(error),
            open @ redb::TableError::TableAlreadyOpen(..) => WriteError::Table(open.into()),
            other => WriteError::Table(other_types(name, other).into()),
        })
    }

    /// Sets whether the commit waits for the disk, as it does by default. Never blocks.
    ///
    /// A buffered commit becomes durable with the next synced one, or at
    /// [`sync`](crate::stores::map::Feed::sync). Until then, only subscribers that
    /// [ask for it](crate::Request::include_buffered) see it.
    pub fn set_durability(&mut self, durability: Durability) {
        self.recorder.durability = durability;
    }

    /// Commits, and publishes the changes. Blocks on redb's file, and never on a subscriber.
    ///
    /// # Errors
    ///
    /// After [`WriteError::CommitInDoubt`], the partitions are fenced. After any other error, the
    /// transaction has been aborted.
    pub fn commit(self) -> Result<(), WriteError> {
        let (txn, database, durability) = (self.txn, self.database, self.recorder.durability);
        let committed = self.recorder.commit(WriteBatch::default(), true, |batch| {
            database.write(&txn, batch).map_err(not_committed)?;
            database.commit(txn, durability)
        });
        committed.map_err(|error| match error {
            // A closure of the host's has panicked in an unfed table, and redb has rolled back.
            WriteError::File(FileError::Database(cause))
                if matches!(cause.downcast_ref(), Some(CommitError::TransactionPoisoned)) =>
            {
                WriteError::Poisoned
            }
            error => error,
        })
    }

    /// Commits on a majority of the partition's copies, each of which gets all of the transaction or
    /// none. Blocks while redb stores its prepares, but not for any replica: wait for the result, or
    /// await it, to learn the outcome.
    ///
    /// Until it has committed, its keys keep their old values and refuse other writes. Each key's last
    /// edit is then written as by [`Engine::prepare`](crate::Engine::prepare), and not at the seqno
    /// that its table returned.
    ///
    /// # Errors
    ///
    /// If it has written to several partitions or opened a table that is not fed, is poisoned or too large,
    /// or its partition's topology allows no majority: it has been aborted then. Also if redb fails.
    pub fn commit_with(
        self,
        requirement: impl Into<Requirement>,
    ) -> Result<SyncWrite, SyncCommitError> {
        drop(self.txn);
        self.recorder.commit_with(requirement.into())
    }

    /// Discards every change, in every partition, as a drop does. Blocks while redb rolls back.
    pub fn abort(self) {}
}

impl Recording for WriteTransaction<'_> {
    fn record(
        &self,
        edit: Edit<'_>,
        has_row: bool,
        write_row: &mut RowWriter<'_>,
    ) -> Result<Option<Seqno>, WriteError> {
        self.recorder.apply(edit, has_row, write_row, |batch| {
            self.database.write(&self.txn, &batch)
        })
    }

    fn poison(&self, cause: redb::StorageError) -> WriteError {
        self.recorder.poison(cause)
    }

    fn remove_shadowed(&self, table: &str, collection: u32, held: &[u8]) -> Result<(), WriteError> {
        let mut rows = self.opened(SHADOWED.name(), self.txn.open_table(SHADOWED))?;
        let waiting = shadowed::behind(&rows, table, held).map_err(|cause| self.poison(cause))?;
        for (key, value) in waiting {
            let mut edit = Edit::delete(&key);
            edit.metadata.collection = collection;
            self.record(edit, true, &mut |needs_old| {
                rows.remove((table, held, &key[..]))?;
                Ok(needs_old.then(|| value.clone()))
            })?;
        }
        Ok(())
    }
}

impl fmt::Debug for WriteTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteTransaction")
            .field("durability", &self.recorder.durability)
            .finish_non_exhaustive()
    }
}
