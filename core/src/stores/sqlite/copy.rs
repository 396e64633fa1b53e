//! The feed's copy of the tables, with the changes that have yet to be committed to it.
//!
//! Subscribers get exactly the changes to the copy, so a row that is set to what it has is no change.
//! The drain's own state is saved in the same transactions.
//!
//! ```text
//! "cursor":     schema_version:i64 schema_checksum:i64 id:i64 nonce:i64
//! "table:" name: rows:i64 is_kept:i64
//! ```

use std::collections::BTreeMap;
use std::ops::{Bound, ControlFlow};

use super::error::Error;
use super::log::Mark;
use crate::change::Edit;
use crate::partition::Durability;
use crate::stores::map::{Damage, Feed, FileError, MapSnapshot, WriteError};

/// SQLite reserves this name, so no table of the application's has it.
const STATE_TABLE: &str = "sqlite_state";
const CURSOR_KEY: &[u8] = b"cursor";
const TABLE_PREFIX: &[u8] = b"table:";

/// What a change takes in memory besides its bytes, here and on its way through the history.
const CHANGE_OVERHEAD_BYTES: usize = 256;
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
    /// With the pending changes.
    pub(super) rows: u64,
    /// Whether it has been copied whole, after which it stays fed.
    pub(super) is_kept: bool,
    is_saved: bool,
    pending: BTreeMap<Vec<u8>, PendingChange>,
}

struct PendingChange {
    /// Changes are committed in the order in which their keys first changed.
    number: u64,
    value: Option<Vec<u8>>,
}

pub(super) struct Copy {
    /// A table keeps its place for ever, even once it has been dropped.
    pub(super) tables: Vec<TableCopy>,
    pub(super) saved_cursor: Option<Cursor>,
    changes: u64,
    pending_bytes: usize,
    max_pending_bytes: usize,
    needs_sync: bool,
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

impl Copy {
    pub(super) fn load(feed: &Feed, max_pending_bytes: usize) -> Result<Self, Error> {
        let (snapshot, mut rows) = (feed.snapshot().map_err(Error::history)?, Vec::new());
        let scanned = snapshot.scan(STATE_TABLE, &[], None, &mut |key, value| {
            rows.push((key.to_vec(), value.to_vec()));
            ControlFlow::Continue(())
        });
        scanned.map_err(Error::history)?;
        let (mut tables, mut saved_cursor) = (Vec::new(), None);
        for (key, value) in rows {
            if let Some(name) = key.strip_prefix(TABLE_PREFIX) {
                let [rows, is_kept] = decode(&value)?;
                tables.push(TableCopy {
                    name: String::from_utf8_lossy(name).into_owned(),
                    rows: rows as u64,
                    is_kept: is_kept != 0,
                    is_saved: true,
                    pending: BTreeMap::new(),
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
            changes: 0,
            pending_bytes: 0,
            max_pending_bytes,
            needs_sync: false,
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
            pending: BTreeMap::new(),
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

    pub(super) fn is_full(&self) -> bool {
        self.pending_bytes >= self.max_pending_bytes
    }

    /// Sets or removes a row. `stored` must be from after the last commit.
    pub(super) fn set(
        &mut self,
        stored: &dyn MapSnapshot,
        place: usize,
        (key, value): (&[u8], Option<&[u8]>),
    ) -> Result<(), Error> {
        let table = &mut self.tables[place];
        let (mut has_row, mut is_same, mut number) = (false, value.is_none(), self.changes);
        if let Some(pending) = table.pending.get(key) {
            (has_row, is_same) = (pending.value.is_some(), pending.value.as_deref() == value);
            number = pending.number;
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
        self.pending_bytes += key.len() + bytes.len() + CHANGE_OVERHEAD_BYTES;
        self.changes += 1;
        table.rows =
            (table.rows.saturating_add(value.is_some().into())).saturating_sub(has_row.into());
        table.is_saved = false;
        let value = value.map(<[u8]>::to_vec);
        (table.pending).insert(key.to_vec(), PendingChange { number, value });
        Ok(())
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
        let pending = (table.pending).range::<[u8], _>((Bound::Included(start), Bound::Unbounded));
        keys.extend(pending.take(count).map(|(key, _)| key.clone()));
        keys.sort();
        keys.dedup();
        keys.truncate(count);
        Ok(keys)
    }

    /// Commits the pending changes as one transaction. With a cursor, it also makes them durable, which
    /// releases them to the subscribers. With none, the copy is in no state that the database has had,
    /// and the next attach compares the two.
    pub(super) fn commit(&mut self, feed: &Feed, cursor: Option<Cursor>) -> Result<(), Error> {
        if cursor != self.saved_cursor || self.tables.iter().any(|table| !table.is_saved) {
            self.write(feed, cursor)?;
            self.needs_sync |= self.pending_bytes != 0;
            (self.saved_cursor, self.pending_bytes) = (cursor, 0);
            for table in &mut self.tables {
                table.pending.clear();
                table.is_saved = true;
            }
        }
        if cursor.is_some() && std::mem::take(&mut self.needs_sync) {
            feed.sync()?;
        }
        Ok(())
    }

    fn write(&self, feed: &Feed, cursor: Option<Cursor>) -> Result<(), WriteError> {
        let mut transaction = feed.begin_write()?;
        transaction.set_durability(Durability::Buffered);
        let mut state = transaction.open_unfed_table(STATE_TABLE)?;
        match cursor {
            Some(Cursor { schema, mark }) => {
                let numbers = [schema.0, schema.1.into(), mark.id, mark.nonce];
                state.insert(CURSOR_KEY, &encode(&numbers))?;
            }
            None => state.remove(CURSOR_KEY)?,
        }
        let (mut opened, mut changes) = (Vec::new(), Vec::new());
        for table in self.tables.iter().filter(|table| !table.is_saved) {
            let key = [TABLE_PREFIX, table.name.as_bytes()].concat();
            state.insert(&key, &encode(&[table.rows as i64, table.is_kept.into()]))?;
            changes.extend(table.pending.iter().map(|change| (opened.len(), change)));
            opened.push(transaction.open_table(&table.name)?);
        }
        changes.sort_unstable_by_key(|(_, (_, change))| change.number);
        for (table, (key, change)) in changes {
            opened[table].apply(match &change.value {
                Some(value) => Edit::put(key, value),
                None => Edit::delete(key),
            })?;
        }
        drop(opened);
        transaction.commit()
    }
}
