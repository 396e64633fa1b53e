//! A SQLite database of the feed's own as a [`Map`], which holds the copy and the history.
//!
//! It is in WAL mode, so a snapshot is a read transaction on a connection of its own. The caller
//! keeps other processes out.

use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rusqlite::{Connection, Params, params};

use super::error::Error;
use super::folder::failed;
use super::sql::{number, query};
use crate::store_api::BoxError;
use crate::stores::map::{ApplyError, AttachError, Map, MapSnapshot, RowVisitor, WriteBatch};
use crate::sync::Mutex;

/// The version of these tables and of the drain's saved state, as the file's `user_version`.
const FORMAT: u32 = 2;
const IDLE_READERS: usize = 4;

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

    fn write(&self, connection: &Connection, batch: &WriteBatch) -> rusqlite::Result<()> {
        let mut name = connection.prepare_cached("INSERT OR IGNORE INTO tables VALUES (?, ?)")?;
        let mut put = connection.prepare_cached(
            "INSERT INTO rows VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
        )?;
        let mut delete =
            connection.prepare_cached("DELETE FROM rows WHERE source = ? AND key = ?")?;
        for (table, writes) in batch.tables() {
            let id = self.id_for(table);
            name.execute(params![id, table])?;
            for (key, value) in writes {
                match value {
                    Some(value) => put.execute(params![id, key, value])?,
                    None => delete.execute(params![id, key])?,
                };
            }
        }
        Ok(())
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
        let not_committed = |cause: rusqlite::Error| ApplyError::NotCommitted(cause.into());
        let mut writer = self.writer.lock();
        writer.is_synced = false;
        let transaction = writer.connection.transaction().map_err(not_committed)?;
        self.write(&transaction, batch).map_err(not_committed)?;
        Ok(transaction.commit()?)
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
