//! A SQLite database of the feed's own as a [`Map`], which holds the copy and the history.
//!
//! It is in WAL mode, so a snapshot is a read transaction on a connection of its own. The caller
//! keeps other processes out.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use foldhash::HashMap;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Params, params, params_from_iter};

use super::error::Error;
use super::folder::failed;
use super::sql::{number, query};
use crate::store_api::BoxError;
use crate::stores::map::{ApplyError, AttachError, Map, MapSnapshot, RowVisitor, WriteBatch};
use crate::sync::{Mutex, MutexGuard};

/// The version of these tables and of the drain's saved state, as the file's `user_version`.
const FORMAT: u32 = 2;
const IDLE_READERS: usize = 4;
/// New rows are inserted this many to a statement, if their values are short.
const ROWS_PER_INSERT: usize = 32;
const SHORT_VALUE_BYTES: usize = 4096;

// Without a rowid, a search would read the whole of each long value that it passes.
const SET_UP: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -16384;
    PRAGMA wal_autocheckpoint = 8192;
    PRAGMA journal_size_limit = 67108864;
    CREATE TABLE IF NOT EXISTS tables (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE IF NOT EXISTS rows (source INTEGER, key BLOB, value BLOB, UNIQUE (source, key));
";

pub(super) struct SqliteMap {
    path: PathBuf,
    /// An id is never given to another table, so it is right for every snapshot.
    table_ids: Mutex<HashMap<String, i64>>,
    idle_readers: Mutex<Vec<Connection>>,
    writer: Mutex<MapWriter>,
}

struct MapWriter {
    connection: Connection,
    is_synced: bool,
}

impl SqliteMap {
    pub(super) fn open(path: PathBuf) -> Result<Self, Error> {
        let folder = path.parent().unwrap_or(Path::new("")).to_owned();
        let failed = |cause: rusqlite::Error| failed(&folder, cause.to_string());
        let connection = Connection::open(&path).map_err(failed)?;
        let found = number(&connection, "PRAGMA user_version").map_err(failed)? as u32;
        if found > FORMAT {
            let supported = FORMAT;
            return Err(AttachError::NewerFormat { found, supported }.into());
        }
        connection.execute_batch(SET_UP).map_err(failed)?;
        let ids = query(&connection, "SELECT name, id FROM tables", |row| {
            Ok((row.get(0)?, row.get(1)?))
        });
        Ok(Self {
            path,
            table_ids: Mutex::new(ids.map_err(failed)?.into_iter().collect()),
            idle_readers: Mutex::default(),
            writer: Mutex::new(MapWriter {
                connection,
                is_synced: false,
            }),
        })
    }

    /// Blocks while anyone else is writing or syncing.
    pub(super) fn begin_write(&self) -> rusqlite::Result<MapTransaction<'_>> {
        let mut writer = self.writer.lock();
        writer.is_synced = false;
        writer.connection.prepare_cached("BEGIN")?.execute([])?;
        Ok(MapTransaction {
            map: self,
            writer,
            new_rows: Vec::new(),
        })
    }

    fn id_for(&self, table: &str) -> i64 {
        let mut ids = self.table_ids.lock();
        if let Some(&id) = ids.get(table) {
            return id;
        }
        let id = ids.values().max().map_or(0, |id| id.wrapping_add(1));
        ids.insert(table.to_owned(), id);
        id
    }
}

/// Writes that go to the file as they come, so that there can be any number. A drop aborts them.
pub(super) struct MapTransaction<'a> {
    map: &'a SqliteMap,
    writer: MutexGuard<'a, MapWriter>,
    /// The rows that wait for others to share a statement, each after its table's id.
    new_rows: Vec<(i64, Vec<u8>, Vec<u8>)>,
}

impl MapTransaction<'_> {
    /// Returns the table's id, and creates it if need be.
    pub(super) fn open_table(&self, table: &str) -> rusqlite::Result<i64> {
        let (id, sql) = (
            self.map.id_for(table),
            "INSERT OR IGNORE INTO tables VALUES (?, ?)",
        );
        (self.writer.connection.prepare_cached(sql)?).execute(params![id, table])?;
        Ok(id)
    }

    /// Sets or removes rows of one table.
    pub(super) fn set<'r>(
        &self,
        table: i64,
        rows: impl IntoIterator<Item = (&'r [u8], Option<&'r [u8]>)>,
    ) -> rusqlite::Result<()> {
        let connection = &self.writer.connection;
        let mut put = connection.prepare_cached(
            "INSERT INTO rows VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
        )?;
        for (key, value) in rows {
            match value {
                Some(value) => put.execute(params![table, key, value])?,
                None => connection
                    .prepare_cached("DELETE FROM rows WHERE source = ? AND key = ?")?
                    .execute(params![table, key])?,
            };
        }
        Ok(())
    }

    /// Adds a row whose key the table lacks, and which the transaction writes only once.
    pub(super) fn add(&mut self, table: i64, key: Vec<u8>, value: Vec<u8>) -> rusqlite::Result<()> {
        // With any other conflict clause, SQLite would keep a journal for the statement.
        static SQL: LazyLock<String> = LazyLock::new(|| {
            let rows = ["(?,?,?)"; ROWS_PER_INSERT].join(",");
            format!("INSERT OR FAIL INTO rows VALUES {rows}")
        });
        if value.len() > SHORT_VALUE_BYTES {
            return self.set(table, [(&*key, Some(&*value))]);
        }
        self.new_rows.push((table, key, value));
        if self.new_rows.len() == ROWS_PER_INSERT {
            let values = self.new_rows.iter().flat_map(|(table, key, value)| {
                [
                    ValueRef::Integer(*table),
                    ValueRef::Blob(key),
                    ValueRef::Blob(value),
                ]
            });
            (self.writer.connection.prepare_cached(&SQL)?).execute(params_from_iter(values))?;
            self.new_rows.clear();
        }
        Ok(())
    }

    pub(super) fn write(&self, batch: &WriteBatch) -> rusqlite::Result<()> {
        (batch.tables()).try_for_each(|(table, rows)| self.set(self.open_table(table)?, rows))
    }

    /// Commits, with `batch` as the last of the writes.
    pub(super) fn commit(self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let mut new_rows = self.new_rows.iter();
        new_rows
            .try_for_each(|(table, key, value)| self.set(*table, [(&**key, Some(&**value))]))
            .and_then(|()| self.write(batch))
            .map_err(not_committed)?;
        (self.writer.connection.prepare_cached("COMMIT")?).execute([])?;
        Ok(())
    }
}

impl Drop for MapTransaction<'_> {
    fn drop(&mut self) {
        if !self.writer.connection.is_autocommit() {
            // If this fails, so does the next `BEGIN`.
            let _ = self.writer.connection.execute_batch("ROLLBACK");
        }
    }
}

fn not_committed(cause: rusqlite::Error) -> ApplyError {
    ApplyError::NotCommitted(cause.into())
}

impl Map for SqliteMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        let idle = self.idle_readers.lock().pop();
        let flags = rusqlite::OpenFlags::default() - rusqlite::OpenFlags::SQLITE_OPEN_CREATE;
        let connection = idle.map_or_else(|| Connection::open_with_flags(&self.path, flags), Ok)?;
        connection.prepare_cached("BEGIN")?.execute([])?;
        // A transaction takes its snapshot only at its first read.
        number(&connection, "PRAGMA data_version")?;
        Ok(Box::new(SqliteSnapshot {
            map: self,
            connection: Some(connection),
        }))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        self.begin_write().map_err(not_committed)?.commit(batch)
    }

    fn sync(&self) -> Result<(), BoxError> {
        let mut writer = self.writer.lock();
        if !writer.is_synced {
            // SQLite has no call for this, but one synced commit syncs all the WAL before it.
            writer.connection.execute_batch(&format!(
                "PRAGMA synchronous = FULL; PRAGMA user_version = {FORMAT}; PRAGMA synchronous = NORMAL"
            ))?;
            writer.is_synced = true;
        }
        Ok(())
    }

    /// Nothing else writes to this file, so a row that differs from the history is damaged.
    fn check_integrity(&self) -> Result<bool, BoxError> {
        Err("the feed's copy is damaged; detach the feed, and attach it again".into())
    }
}

struct SqliteSnapshot<'a> {
    map: &'a SqliteMap,
    /// This is taken only by the drop.
    connection: Option<Connection>,
}

impl SqliteSnapshot<'_> {
    fn id(&self, table: &str) -> Option<i64> {
        self.map.table_ids.lock().get(table).copied()
    }

    /// `sql` selects keys and their values.
    fn visit(
        &self,
        sql: &str,
        params: impl Params,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let connection = self.connection.as_ref().expect("it has not been dropped");
        let mut statement = connection.prepare_cached(sql)?;
        let mut rows = statement.query(params)?;
        while let Some(row) = rows.next()?
            && visit(row.get_ref(0)?.as_blob()?, row.get_ref(1)?.as_blob()?).is_continue()
        {}
        Ok(())
    }
}

impl MapSnapshot for SqliteSnapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        let sql = "SELECT key, value FROM rows WHERE source = ? AND key = ?";
        self.visit(sql, params![self.id(table), key], &mut |_, value| {
            visit(value);
            std::ops::ControlFlow::Break(())
        })
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let Some(end) = end else {
            let sql = "SELECT key, value FROM rows WHERE source = ? AND key >= ? ORDER BY key";
            return self.visit(sql, params![self.id(table), start], visit);
        };
        let sql =
            "SELECT key, value FROM rows WHERE source = ? AND key >= ? AND key < ? ORDER BY key";
        self.visit(sql, params![self.id(table), start, end], visit)
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        let sql = "SELECT key, value FROM rows WHERE source = ? AND key >= ? AND key < ? \
                   ORDER BY key DESC";
        let params = params![self.id(table), start, end];
        self.visit(sql, params, &mut |key, value| {
            visit(key, value);
            std::ops::ControlFlow::Break(())
        })
    }
}

impl Drop for SqliteSnapshot<'_> {
    fn drop(&mut self) {
        let end = |connection: &Connection| connection.prepare_cached("ROLLBACK")?.execute([]);
        let ended = (self.connection.take()).filter(|connection| end(connection).is_ok());
        let mut idle = self.map.idle_readers.lock();
        if idle.len() < IDLE_READERS {
            idle.extend(ended);
        }
    }
}
