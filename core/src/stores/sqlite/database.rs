//! The feed's one connection to the application's database, and its transactions.
//!
//! It never waits while it holds a lock, so the application waits only for work that is under way.
//! It never opens the file itself, since closing a descriptor drops every lock that the process has.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rusqlite::{Connection, OpenFlags};

use super::error::Error;
use super::file_id::FileId;
use super::sql::number;
use crate::sync::thread;

/// SQLite tells nobody when a lock is free. Its own waits grow to 100 ms, and so can miss every gap
/// that a busy writer leaves.
const LOCK_INTERVAL: Duration = Duration::from_millis(1);
/// Each table that is in use has a few statements.
const CACHED_STATEMENTS: usize = 512;

pub(super) struct Database {
    pub(super) connection: Connection,
    /// With links resolved, as SQLite resolves them to find its own files.
    pub(super) path: PathBuf,
    id: FileId,
}

impl Database {
    /// Fails unless `path` is a database that can be written to. It creates nothing.
    pub(super) fn open(path: &Path, wait: Duration) -> Result<Self, Error> {
        let path = fs::canonicalize(path).map_err(Error::Open)?;
        let metadata = fs::metadata(&path).map_err(Error::Open)?;
        // SQLite would take a file of one byte or none for a new database, and write over it.
        if !metadata.is_file() || metadata.len() <= 1 {
            return Err(Error::NotADatabase);
        }
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&path, flags)?;
        connection.busy_timeout(Duration::ZERO)?;
        connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        if connection.is_readonly("main")? {
            return Err(Error::ReadOnly);
        }
        let database = Self {
            connection,
            path,
            id: FileId::of(&metadata),
        };
        database.begin_read(wait)?;
        database.end()?;
        Ok(database)
    }

    /// The connection would go on reading a file that the application no longer writes to.
    pub(super) fn check_in_place(&self) -> Result<(), Error> {
        let is_in_place = self.id.is_at(&self.path).map_err(Error::Open)?;
        is_in_place.then_some(()).ok_or(Error::Replaced)
    }

    /// Opens a snapshot. Returns a number that changes with each commit of another connection.
    pub(super) fn begin_read(&self, wait: Duration) -> Result<i64, Error> {
        self.when_unlocked(wait, || {
            self.connection.prepare_cached("BEGIN")?.execute([])?;
            number(&self.connection, "PRAGMA data_version")
        })
    }

    /// Commits what `work` does, or nothing. No snapshot may be open.
    pub(super) fn write<T>(
        &self,
        wait: Duration,
        work: impl FnOnce(&Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // Without WAL, any weaker lock would leave the commit to wait for readers, and keep new ones out.
        self.when_unlocked(wait, || self.connection.execute_batch("BEGIN EXCLUSIVE"))?;
        let written = work(&self.connection).and_then(|outcome| {
            self.connection.execute_batch("COMMIT")?;
            Ok(outcome)
        });
        let ended = self.end();
        written.and_then(|outcome| ended.map(|()| outcome))
    }

    fn when_unlocked<T>(
        &self,
        wait: Duration,
        begin: impl Fn() -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        loop {
            let error = match begin() {
                Ok(outcome) => return Ok(outcome),
                Err(error) => Error::from(error),
            };
            self.end()?;
            if !matches!(error, Error::Busy) || start.elapsed() >= wait {
                return Err(error);
            }
            thread::sleep(LOCK_INTERVAL);
        }
    }

    pub(super) fn is_reading(&self) -> bool {
        !self.connection.is_autocommit()
    }

    /// Lets go of every lock.
    pub(super) fn end(&self) -> Result<(), Error> {
        if self.is_reading() {
            self.connection.prepare_cached("ROLLBACK")?.execute([])?;
        }
        Ok(())
    }

    /// Whether the open snapshot keeps the application from committing.
    pub(super) fn blocks_writers(&self) -> Result<bool, Error> {
        let mode = |row: &rusqlite::Row<'_>| row.get::<_, String>(0);
        Ok(self.connection.query_row("PRAGMA journal_mode", [], mode)? != "wal")
    }
}
