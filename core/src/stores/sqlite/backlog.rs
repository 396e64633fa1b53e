//! The changes that the drain has found and not yet committed, with the newest of each key.
//!
//! They are committed as one transaction however many they are, since the end of any transaction is
//! a consistent position. So what does not fit in memory waits in a scratch file. Nothing reads that
//! file after a crash: the next feed finds the same changes again.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::PathBuf;

use rusqlite::{Connection, OptionalExtension, Row, params};

use super::error::Error;
use super::folder;

/// What a change takes in memory besides its bytes.
const CHANGE_OVERHEAD_BYTES: usize = 128;

const SET_UP: &str = "
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    PRAGMA cache_size = -16384;
    BEGIN;
    CREATE TABLE changes (number INTEGER PRIMARY KEY, is_stored, value, place, key, UNIQUE (place, key));
";

#[derive(Clone)]
pub(super) struct PendingChange {
    /// Changes are committed in the order in which their keys first changed.
    pub(super) number: i64,
    /// Whether the key had a row at the last commit.
    pub(super) is_stored: bool,
    pub(super) value: Option<Vec<u8>>,
}

impl PendingChange {
    fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            number: row.get(0)?,
            is_stored: row.get(1)?,
            value: row.get(2)?,
        })
    }
}

pub(super) struct Backlog {
    /// The changes of each table, by its place. These are newer than those in the file.
    in_memory: Vec<BTreeMap<Vec<u8>, PendingChange>>,
    memory_bytes: usize,
    max_memory_bytes: usize,
    file: Option<Connection>,
    path: PathBuf,
}

impl Backlog {
    /// Removes any file that a killed feed has left at `path`.
    pub(super) fn new(path: PathBuf, max_memory_bytes: usize) -> Result<Self, Error> {
        let mut backlog = Self {
            in_memory: Vec::new(),
            memory_bytes: 0,
            max_memory_bytes,
            file: None,
            path,
        };
        backlog.remove_file().map(|()| backlog)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.memory_bytes == 0 && self.file.is_none()
    }

    pub(super) fn get(&self, place: usize, key: &[u8]) -> Result<Option<PendingChange>, Error> {
        let found = self.in_memory.get(place).and_then(|table| table.get(key));
        let (None, Some(file)) = (found, &self.file) else {
            return Ok(found.cloned());
        };
        let found = file.prepare_cached("SELECT * FROM changes WHERE place = ? AND key = ?");
        let found = found.and_then(|mut select| {
            select.query_row(params![place as i64, key], PendingChange::from_row)
        });
        found.optional().map_err(Error::history)
    }

    pub(super) fn set(
        &mut self,
        place: usize,
        key: &[u8],
        change: PendingChange,
    ) -> Result<(), Error> {
        let value_bytes = change.value.as_ref().map_or(0, Vec::len);
        self.memory_bytes += key.len() + value_bytes + CHANGE_OVERHEAD_BYTES;
        if self.in_memory.len() <= place {
            self.in_memory.resize_with(place + 1, BTreeMap::new);
        }
        self.in_memory[place].insert(key.to_vec(), change);
        if self.memory_bytes >= self.max_memory_bytes {
            self.move_to_file()?;
        }
        Ok(())
    }

    /// Some of a table's keys from `start` on, among which are the first `count`.
    pub(super) fn keys(
        &self,
        place: usize,
        (start, count): (&[u8], usize),
    ) -> Result<Vec<Vec<u8>>, Error> {
        let read = |file: &Connection| {
            let sql = "SELECT key FROM changes WHERE place = ? AND key >= ? ORDER BY key";
            let mut select = file.prepare_cached(sql)?;
            let keys = select.query_map(params![place as i64, start], |row| row.get(0))?;
            keys.take(count).collect::<Result<Vec<_>, _>>()
        };
        let keys = self.file.as_ref().map_or(Ok(Vec::new()), read);
        let mut keys = keys.map_err(Error::history)?;
        if let Some(table) = self.in_memory.get(place) {
            let changes = table.range::<[u8], _>((Bound::Included(start), Bound::Unbounded));
            keys.extend(changes.take(count).map(|(key, _)| key.clone()));
        }
        Ok(keys)
    }

    /// Gives `visit` each change in order, with its table's place and its key, and is then empty.
    pub(super) fn take(
        &mut self,
        mut visit: impl FnMut(usize, Vec<u8>, PendingChange) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.file.is_some() {
            self.move_to_file()?;
        }
        let Some(file) = &self.file else {
            let mut changes = self.take_from_memory().into_iter();
            return changes.try_for_each(|(place, key, change)| visit(place, key, change));
        };
        let select = file.prepare("SELECT * FROM changes ORDER BY number");
        let mut select = select.map_err(Error::history)?;
        let changes = select.query_map([], |row| {
            let place = row.get::<_, i64>(3)? as usize;
            Ok((place, row.get(4)?, PendingChange::from_row(row)?))
        });
        for change in changes.map_err(Error::history)? {
            let (place, key, change) = change.map_err(Error::history)?;
            visit(place, key, change)?;
        }
        drop(select);
        self.remove_file()
    }

    fn take_from_memory(&mut self) -> Vec<(usize, Vec<u8>, PendingChange)> {
        let mut changes = Vec::new();
        for (place, table) in self.in_memory.drain(..).enumerate() {
            changes.extend(table.into_iter().map(|(key, change)| (place, key, change)));
        }
        changes.sort_unstable_by_key(|(.., change)| change.number);
        self.memory_bytes = 0;
        changes
    }

    fn move_to_file(&mut self) -> Result<(), Error> {
        let changes = self.take_from_memory();
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                folder::create_private(&self.path)?;
                let file = Connection::open(&self.path).map_err(Error::history)?;
                file.execute_batch(SET_UP).map_err(Error::history)?;
                none.insert(file)
            }
        };
        let replace = file.prepare_cached("REPLACE INTO changes VALUES (?, ?, ?, ?, ?)");
        let mut replace = replace.map_err(Error::history)?;
        for (place, key, each) in changes {
            let row = params![each.number, each.is_stored, each.value, place as i64, key];
            replace.execute(row).map_err(Error::history)?;
        }
        Ok(())
    }

    fn remove_file(&mut self) -> Result<(), Error> {
        self.file = None;
        folder::remove_if_present(&self.path).map_err(Error::history)
    }
}
