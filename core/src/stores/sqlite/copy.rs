//! The feed's copy of the tables, with the changes that have yet to be committed to it.
//!
//! Subscribers get exactly the changes to the copy, so a row that is set to what it has is no change.
//! The drain's own state is saved in the same transactions.
//!
//! ```text
//! "cursor":     schema_version:i64 schema_checksum:i64 id:i64 nonce:i64
//! "table:" name: rows:i64 is_kept:i64 highest_integer:i64
//! ```

use std::ops::ControlFlow;

use super::backlog::{Backlog, PendingChange};
use super::error::Error;
use super::log::Mark;
use super::map::SqliteMap;
use crate::change::Edit;
use crate::partition::Durability;
use crate::stores::map::{Damage, Feed, FileError, MapSnapshot, WriteBatch, WriteError};
use crate::sync::Arc;

/// SQLite reserves this name, so no table of the application's has it.
const STATE_TABLE: &str = "sqlite_state";
const CURSOR_KEY: &[u8] = b"cursor";
const TABLE_PREFIX: &[u8] = b"table:";

const SHOWN_KEY_BYTES: usize = 64;

/// A state of the application's database: the copy has every change up to an entry of the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Cursor {
    /// The schema's version and checksum.
    pub(super) schema: (i64, u32),
    pub(super) mark: Mark,
}

pub(super) struct TableCopy {
    /// As it was spelled when it was first fed.
    pub(super) name: String,
    /// How many rows it has, counting the pending changes.
    pub(super) rows: u64,
    /// Whether it has been copied whole, after which it stays fed.
    pub(super) is_kept: bool,
    is_saved: bool,
    /// No key that is an integer has been above this, so a higher one needs no lookup.
    highest_integer: i64,
}

pub(super) struct DatabaseCopy {
    /// A table's index here is its *place*. It keeps that even once it has been dropped.
    pub(super) tables: Vec<TableCopy>,
    pub(super) saved_cursor: Option<Cursor>,
    map: Arc<SqliteMap>,
    backlog: Backlog,
    changes: i64,
}

fn encode(numbers: &[i64]) -> Vec<u8> {
    numbers.iter().flat_map(|each| each.to_le_bytes()).collect()
}

fn decode<const N: usize>(bytes: &[u8]) -> Result<[i64; N], Error> {
    let (numbers, rest) = bytes.as_chunks::<8>();
    match <[_; N]>::try_from(numbers) {
        Ok(numbers) if rest.is_empty() => Ok(numbers.map(i64::from_le_bytes)),
        _ => Err(WriteError::from(FileError::Damaged(Damage::Catalog)).into()),
    }
}

impl DatabaseCopy {
    /// `map` is that of `feed`.
    pub(super) fn load(feed: &Feed, map: Arc<SqliteMap>, backlog: Backlog) -> Result<Self, Error> {
        let (snapshot, mut rows) = (feed.snapshot().map_err(Error::history)?, Vec::new());
        let scanned = snapshot.scan(STATE_TABLE, &[], None, &mut |key, value| {
            rows.push((key.to_vec(), value.to_vec()));
            ControlFlow::Continue(())
        });
        scanned.map_err(Error::history)?;
        let (mut tables, mut saved_cursor) = (Vec::new(), None);
        for (key, value) in rows {
            if let Some(name) = key.strip_prefix(TABLE_PREFIX) {
                let [rows, is_kept, highest_integer] = decode(&value)?;
                tables.push(TableCopy {
                    name: String::from_utf8_lossy(name).into_owned(),
                    rows: rows as u64,
                    is_kept: is_kept != 0,
                    is_saved: true,
                    highest_integer,
                });
            } else {
                let [version, checksum, id, nonce] = decode(&value)?;
                let (schema, mark) = ((version, checksum as u32), Mark { id, nonce });
                saved_cursor = Some(Cursor { schema, mark });
            }
        }
        Ok(Self {
            tables,
            saved_cursor,
            map,
            backlog,
            changes: 0,
        })
    }

    pub(super) fn place_of(&self, name: &str) -> Option<usize> {
        (self.tables.iter()).position(|table| table.name.eq_ignore_ascii_case(name))
    }

    /// Returns the table's place, and gives it a collection if it is new.
    pub(super) fn add_table(&mut self, feed: &Feed, name: &str) -> Result<usize, Error> {
        if let Some(place) = self.place_of(name) {
            return Ok(place);
        }
        feed.create_table(name)?;
        self.tables.push(TableCopy {
            name: name.to_owned(),
            rows: 0,
            is_kept: false,
            is_saved: false,
            highest_integer: i64::MIN,
        });
        Ok(self.tables.len() - 1)
    }

    pub(super) fn keep(&mut self, place: usize) {
        let table = &mut self.tables[place];
        table.is_saved &= std::mem::replace(&mut table.is_kept, true);
    }

    pub(super) fn rows(&self) -> u64 {
        (self.tables.iter()).fold(0, |sum, table| sum.saturating_add(table.rows))
    }

    /// Sets or removes a row. `stored` must be from after the last commit.
    pub(super) fn set(
        &mut self,
        stored: &dyn MapSnapshot,
        place: usize,
        (key, value): (&[u8], Option<&[u8]>),
    ) -> Result<(), Error> {
        let table = &mut self.tables[place];
        let integer = str::from_utf8(key).ok().and_then(|key| key.parse().ok());
        let (mut has_row, mut is_same) = (false, value.is_none());
        let mut earlier = None;
        if let Some(integer) = integer.filter(|&integer| integer > table.highest_integer) {
            if !is_same {
                table.highest_integer = integer;
            }
        } else if let Some(pending) = self.backlog.get(place, key)? {
            (has_row, is_same) = (pending.value.is_some(), pending.value.as_deref() == value);
            earlier = Some((pending.number, pending.is_stored));
        } else {
            let mut visit = |old: &[u8]| (has_row, is_same) = (true, Some(old) == value);
            (stored.get(&table.name, key, &mut visit)).map_err(Error::history)?;
        }
        if is_same {
            return Ok(());
        }
        let bytes = value.unwrap_or_default();
        (Edit::put(key, bytes).check_size()).map_err(|cause| Error::RowTooLarge {
            table: table.name.clone(),
            key: String::from_utf8_lossy(&key[..key.len().min(SHOWN_KEY_BYTES)]).into_owned(),
            cause,
        })?;
        self.changes += 1;
        table.rows =
            (table.rows.saturating_add(value.is_some().into())).saturating_sub(has_row.into());
        table.is_saved = false;
        let (number, is_stored) = earlier.unwrap_or((self.changes, has_row));
        let change = PendingChange {
            number,
            is_stored,
            value: value.map(<[u8]>::to_vec),
        };
        self.backlog.set(place, key, change)
    }

    /// Up to `count` of a table's keys from `start` on, in order. Some may be about to be removed.
    pub(super) fn keys(
        &self,
        stored: &dyn MapSnapshot,
        place: usize,
        (start, count): (&[u8], usize),
    ) -> Result<Vec<Vec<u8>>, Error> {
        let (table, mut keys) = (&self.tables[place], Vec::new());
        let scanned = stored.scan(&table.name, start, None, &mut |key, _| {
            keys.push(key.to_vec());
            match keys.len() < count {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        });
        scanned.map_err(Error::history)?;
        keys.extend(self.backlog.keys(place, (start, count))?);
        keys.sort();
        keys.dedup();
        keys.truncate(count);
        Ok(keys)
    }

    /// Commits the pending changes as one transaction, and makes them durable, which releases them to
    /// the subscribers. With them, the copy must equal the database as it was at `cursor`.
    pub(super) fn commit(&mut self, feed: &Feed, cursor: Cursor) -> Result<(), Error> {
        let has_changes = !self.backlog.is_empty();
        if Some(cursor) != self.saved_cursor || self.tables.iter().any(|table| !table.is_saved) {
            self.write(feed, cursor)?;
            self.saved_cursor = Some(cursor);
            (self.tables.iter_mut()).for_each(|table| table.is_saved = true);
        }
        if has_changes {
            feed.sync()?;
        }
        Ok(())
    }

    /// Writes straight to the map, since a `WriteTransaction` would hold every row in memory.
    fn write(&mut self, feed: &Feed, Cursor { schema, mark }: Cursor) -> Result<(), Error> {
        let mut recorder = feed.begin_recording()?;
        recorder.durability = Durability::Buffered;
        let mut rows = self.map.begin_write().map_err(Error::history)?;
        let cursor = encode(&[schema.0, schema.1.into(), mark.id, mark.nonce]);
        let mut state = WriteBatch::default();
        state.set_row(STATE_TABLE, CURSOR_KEY, Some(&cursor));
        // For each place that may have changes, its collection and its table in the map.
        let mut ids = vec![(0, 0); self.tables.len()];
        for (table, ids) in self.tables.iter().zip(&mut ids) {
            if !table.is_saved {
                let key = [TABLE_PREFIX, table.name.as_bytes()].concat();
                let numbers = [
                    table.rows as i64,
                    table.is_kept.into(),
                    table.highest_integer,
                ];
                state.set_row(STATE_TABLE, &key, Some(&encode(&numbers)));
                let id = rows.open_table(&table.name).map_err(Error::history)?;
                *ids = (recorder.check_fed(&table.name)?, id);
            }
        }
        self.backlog.take(|place, key, change| {
            let (collection, table) = ids[place];
            let mut edit = match &change.value {
                Some(value) => Edit::put(&key, value),
                None => Edit::delete(&key),
            };
            edit.metadata.collection = collection;
            // The row is written below, where it can be moved. Any failure aborts the transaction.
            let write_journal = |batch: WriteBatch| Ok(rows.write(&batch)?);
            recorder.apply(edit, change.is_stored, |_| Ok(None), write_journal)?;
            let written = match (change.is_stored, change.value) {
                (true, value) => rows.set(table, [(&*key, value.as_deref())]),
                (false, Some(value)) => rows.add(table, key, value),
                (false, None) => Ok(()),
            };
            written.map_err(Error::history)
        })?;
        Ok(recorder.commit(state, false, |batch| rows.commit(batch))?)
    }
}
