//! Bringing the copy up to a snapshot of the database: one row at a time, or whole tables.
//!
//! Each operation sets a key of the copy to what the snapshot has. So they can be mixed in any
//! order and over any number of snapshots, as long as the log is read for all that changes
//! meanwhile. A table's *place* is its index in [`DatabaseCopy::tables`].

use std::ops::{ControlFlow, RangeInclusive};
use std::time::Instant;

use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::copy::DatabaseCopy;
use super::error::Error;
use super::json::Value;
use super::table::{JsonRow, Table};
use crate::stores::map::MapSnapshot;

/// How many of the copy's keys are read at once.
const KEYS_AT_ONCE: usize = 256;

/// One step's access to the database and the copy.
pub(super) struct SnapshotReader<'a> {
    pub(super) connection: &'a Connection,
    /// The snapshot's `data_version`.
    pub(super) version: i64,
    pub(super) is_utf16: bool,
    pub(super) stored: &'a dyn MapSnapshot,
    pub(super) copy: &'a mut DatabaseCopy,
    pub(super) deadline: Instant,
    pub(super) row: JsonRow,
}

impl SnapshotReader<'_> {
    /// Says to stop once the step has used its time.
    pub(super) fn flow(&self) -> ControlFlow<()> {
        match Instant::now() >= self.deadline {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    /// Copies the row at `locator`, whose key is `key`. Returns whether there is one.
    pub(super) fn refresh(
        &mut self,
        (place, table): (usize, &Table),
        (key, locator): (&[u8], &[ValueRef<'_>]),
    ) -> Result<bool, Error> {
        let is_found = table.get(self.connection, locator, &mut self.row)?;
        let has_key = is_found && self.row.key == key;
        if !has_key {
            self.copy.set(self.stored, place, (key, None))?;
        }
        if is_found {
            let JsonRow { key, value } = &self.row;
            self.copy.set(self.stored, place, (key, Some(value)))?;
        }
        Ok(has_key)
    }

    /// As [`refresh`](Self::refresh) for each of `rowids`, in one scan of a table that they are keys of.
    pub(super) fn refresh_run(
        &mut self,
        (place, table): (usize, &Table),
        rowids: RangeInclusive<i64>,
    ) -> Result<(), Error> {
        let (mut due, mut key) = (rowids.clone(), Vec::new());
        let mut remove = |copy: &mut DatabaseCopy, rowid| {
            table.write_key(&[ValueRef::Integer(rowid)], &mut key);
            copy.set(self.stored, place, (&key, None))
        };
        table.scan_rowids(self.connection, rowids, &mut self.row, |found, row| {
            let mut missing = due.by_ref().take_while(|&rowid| rowid != found);
            missing.try_for_each(|rowid| remove(self.copy, rowid))?;
            (self.copy).set(self.stored, place, (&row.key, Some(&row.value)))
        })?;
        due.try_for_each(|rowid| remove(self.copy, rowid))
    }

    /// As [`refresh`](Self::refresh), for a key of the copy. A dropped table has no rows.
    fn refresh_key(
        &mut self,
        (place, table): (usize, Option<&Table>),
        key: &[u8],
    ) -> Result<bool, Error> {
        let Some((table, locator)) = table.and_then(|table| Some((table, table.locate(key)?)))
        else {
            return self
                .copy
                .set(self.stored, place, (key, None))
                .map(|()| false);
        };
        let locator = Vec::from_iter(locator.iter().map(Value::as_sql));
        self.refresh((place, table), (key, &locator))
    }

    /// Whether `key` may not lead back to its row, since SQLite converts broken UTF-16 with a loss.
    pub(super) fn may_be_garbled(&self, key: &[u8]) -> bool {
        self.is_utf16 && (!key.is_ascii() || key.contains(&b'{'))
    }
}

/// The comparison of some tables with their copies.
pub(super) struct Comparison {
    /// The places of the tables that are left. The last is under way.
    places: Vec<usize>,
    phase: Phase,
}

#[derive(Default)]
enum Phase {
    #[default]
    Start,
    /// Copying the table's rows. `rows` counts them, and holds while the database is at `version`.
    Rows {
        after: Vec<Value>,
        rows: u64,
        version: i64,
        was_empty: bool,
    },
    /// Looking for the copy's keys in the table, from this one on.
    Keys(Vec<u8>),
}

impl Comparison {
    pub(super) fn new(places: impl DoubleEndedIterator<Item = usize>) -> Self {
        Self {
            places: places.rev().collect(),
            phase: Phase::Start,
        }
    }

    /// Has the table at `place` compared from its start, even if that is under way or over.
    pub(super) fn repeat(&mut self, place: usize) {
        if self.places.last() == Some(&place) {
            self.phase = Phase::Start;
        } else if !self.places.contains(&place) {
            self.places.insert(0, place);
        }
    }

    /// Goes on until the reader says to stop, which it then returns. The log must have been read to
    /// its end. `table` gives what the database has at a place.
    pub(super) fn step<'t>(
        &mut self,
        reader: &mut SnapshotReader<'_>,
        table: impl Fn(usize) -> Option<&'t Table>,
    ) -> Result<ControlFlow<()>, Error> {
        while let Some(&place) = self.places.last() {
            let next = advance(
                std::mem::take(&mut self.phase),
                reader,
                (place, table(place)),
            )?;
            match next {
                Some(phase) => self.phase = phase,
                None => drop(self.places.pop()),
            }
            if !self.places.is_empty() && reader.flow().is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// Does some of a table's comparison. Returns `None` at its end.
fn advance(
    phase: Phase,
    reader: &mut SnapshotReader<'_>,
    (place, table): (usize, Option<&Table>),
) -> Result<Option<Phase>, Error> {
    match (phase, table) {
        (Phase::Start, Some(_)) => Ok(Some(Phase::Rows {
            after: Vec::new(),
            rows: 0,
            version: reader.version,
            was_empty: reader.copy.tables[place].rows == 0,
        })),
        (
            Phase::Rows {
                after,
                mut rows,
                version,
                was_empty,
            },
            Some(table),
        ) => {
            let after = table.scan(reader.connection, &after, |JsonRow { key, value }| {
                if reader.may_be_garbled(key) && !reader.refresh_key((place, Some(table)), key)? {
                    return Err(Error::unsupported(&table.name, "a key is not valid UTF-16"));
                }
                reader.copy.set(reader.stored, place, (key, Some(value)))?;
                rows += 1;
                Ok(reader.flow())
            })?;
            let has_no_others =
                was_empty || (version == reader.version && rows == reader.copy.tables[place].rows);
            Ok(match after {
                Some(after) => Some(Phase::Rows {
                    after,
                    rows,
                    version,
                    was_empty,
                }),
                None => (!has_no_others).then(|| Phase::Keys(Vec::new())),
            })
        }
        (Phase::Keys(start), _) => {
            let keys = (reader.copy).keys(reader.stored, place, (&start, KEYS_AT_ONCE))?;
            let mut next = None;
            for mut key in keys {
                reader.refresh_key((place, table), &key)?;
                key.push(0);
                next = Some(Phase::Keys(key));
                if reader.flow().is_break() {
                    break;
                }
            }
            Ok(next)
        }
        (_, None) => Ok(Some(Phase::Keys(Vec::new()))),
    }
}
