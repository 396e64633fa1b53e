//! A map in memory that is correct but for one chosen flaw. Like LMDB, it has short keys and no
//! empty one. Its file says which saved copy of the tables is its own.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};
use std::thread::{self, ThreadId};

use seqfeed::stores::map::{ApplyError, HISTORY_TABLE, Map, MapSnapshot, RowVisitor, WriteBatch};
use seqfeed::{BoxError, Limits};

const KEY_BYTES: usize = 511;
const VALUE_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapFlaw {
    None,
    FailsOnAMissingTable,
    FailsOnAZeroInAName,
    GetFindsTheNextKey,
    IncludesTheEnd,
    IgnoresAStop,
    LastIgnoresTheStart,
    OrdersSignedBytes,
    DeletesOnAnEmptyValue,
    DeclaresAnEmptyKey,
    DeclaresLongerKeys,
    DeclaresLongerValues,
    LimitsTheHistorysValues,
    FailsOnALongStart,
    WritesWaitForSnapshots,
    ReadsLiveRows,
    HasOneSnapshotAtATime,
    FailsInAVisitor,
    ShowsHalfABatch,
    LosesOtherThreadsWrites,
    IsAlwaysFree,
    DeletesTablesByPrefix,
    IgnoresRenames,
    SavesNothing,
    SavesOnlyAtClose,
    SavesOneTableEarly,
    IgnoresDeletesIn(&'static str),
    IgnoresOtherThreadsDeletesIn(&'static str),
}

type Rows = rpds::RedBlackTreeMapSync<Vec<u8>, Vec<u8>>;
type Tables = BTreeMap<String, Rows>;

pub struct FlawedMap {
    flaw: MapFlaw,
    host: ThreadId,
    file: PathBuf,
    saved: Arc<Mutex<Vec<Tables>>>,
    /// The tables, and what they were halfway through the last batch to "one".
    tables: Mutex<(Tables, Tables)>,
    readers: RwLock<()>,
}

/// Returns the closure that opens such a map.
pub fn opener(flaw: MapFlaw) -> impl FnMut(&Path) -> Result<FlawedMap, BoxError> {
    let saved = Arc::new(Mutex::new(Vec::<Tables>::new()));
    move |folder| {
        let file = folder.join("copy");
        let tables = match fs::read_to_string(&file) {
            Ok(number) => saved.lock().unwrap()[number.parse::<usize>()?].clone(),
            Err(_) => Tables::new(),
        };
        Ok(FlawedMap {
            flaw,
            host: thread::current().id(),
            file,
            saved: Arc::clone(&saved),
            tables: Mutex::new((tables.clone(), tables)),
            readers: RwLock::default(),
        })
    }
}

impl FlawedMap {
    fn save(&self, tables: &Tables) -> Result<(), BoxError> {
        let mut saved = self.saved.lock().unwrap();
        if self.flaw != MapFlaw::SavesNothing {
            fs::write(&self.file, saved.len().to_string())?;
            saved.push(tables.clone());
        }
        Ok(())
    }

    fn is_on_another_thread(&self) -> bool {
        thread::current().id() != self.host
    }

    fn ignores_deletes_in(&self, table: &str) -> bool {
        match self.flaw {
            MapFlaw::IgnoresDeletesIn(name) => name == table,
            MapFlaw::IgnoresOtherThreadsDeletesIn(name) => {
                name == table && self.is_on_another_thread()
            }
            _ => false,
        }
    }
}

impl Drop for FlawedMap {
    fn drop(&mut self) {
        self.save(&self.tables.lock().unwrap().0).unwrap();
    }
}

impl Map for FlawedMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        if self.flaw == MapFlaw::HasOneSnapshotAtATime && self.readers.try_write().is_err() {
            return Err("no reader slot is free".into());
        }
        let _reader = self.readers.read().unwrap();
        let (whole, half) = self.tables.lock().unwrap().clone();
        let is_half = self.flaw == MapFlaw::ShowsHalfABatch && self.is_on_another_thread();
        Ok(Box::new(FlawedSnapshot {
            map: self,
            tables: if is_half { half } else { whole },
            is_visiting: Cell::new(false),
            _reader,
        }))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let flaw = self.flaw;
        let _alone = (flaw == MapFlaw::WritesWaitForSnapshots).then(|| self.readers.write());
        let (whole, half) = &mut *self.tables.lock().unwrap();
        for (old, new) in batch.renames().filter(|_| flaw != MapFlaw::IgnoresRenames) {
            let rows = whole.remove(old).unwrap_or_default();
            whole.insert(new.into(), rows);
        }
        for (table, writes) in batch.tables() {
            if flaw == MapFlaw::LosesOtherThreadsWrites && self.is_on_another_thread() {
                continue;
            }
            if flaw == MapFlaw::FailsOnAZeroInAName && table.contains('\0') {
                return Err("not a C string".into());
            }
            let is_limited = table != HISTORY_TABLE || flaw == MapFlaw::LimitsTheHistorysValues;
            let rows = whole.entry(table.into()).or_default();
            for (key, value) in writes {
                let is_too_long =
                    is_limited && value.is_some_and(|value| value.len() > VALUE_BYTES);
                if !(1..=KEY_BYTES).contains(&key.len()) || is_too_long {
                    return Err("bad size".into());
                }
                match value
                    .filter(|value| !value.is_empty() || flaw != MapFlaw::DeletesOnAnEmptyValue)
                {
                    Some(value) => rows.insert_mut(key.into(), value.into()),
                    None if self.ignores_deletes_in(table) => {}
                    None => _ = rows.remove_mut(key),
                }
            }
            if table == "one"
                && matches!(flaw, MapFlaw::ShowsHalfABatch | MapFlaw::SavesOneTableEarly)
            {
                half.clone_from(whole);
            }
        }
        if flaw == MapFlaw::SavesOneTableEarly {
            self.save(half)?;
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        match self.flaw {
            MapFlaw::SavesOnlyAtClose => Ok(()),
            _ => self.save(&self.tables.lock().unwrap().0),
        }
    }

    fn is_free(&self, table: &str) -> Result<bool, BoxError> {
        let exists = self.tables.lock().unwrap().0.contains_key(table);
        Ok(!exists || self.flaw == MapFlaw::IsAlwaysFree)
    }

    fn delete_table(&self, table: &str) -> Result<(), BoxError> {
        self.tables
            .lock()
            .unwrap()
            .0
            .retain(|name, _| match self.flaw {
                MapFlaw::DeletesTablesByPrefix => !name.starts_with(table),
                _ => name != table,
            });
        Ok(())
    }

    fn can_rename_tables(&self) -> bool {
        true
    }

    fn limits(&self) -> Limits {
        let limits = Limits::default()
            .key_bytes(KEY_BYTES)
            .value_bytes(VALUE_BYTES);
        match self.flaw {
            MapFlaw::DeclaresAnEmptyKey => limits,
            MapFlaw::DeclaresLongerKeys => limits.no_empty_key().key_bytes(KEY_BYTES + 1),
            MapFlaw::DeclaresLongerValues => limits.no_empty_key().value_bytes(VALUE_BYTES + 1),
            _ => limits.no_empty_key(),
        }
    }
}

struct FlawedSnapshot<'a> {
    map: &'a FlawedMap,
    tables: Tables,
    is_visiting: Cell<bool>,
    _reader: RwLockReadGuard<'a, ()>,
}

impl FlawedSnapshot<'_> {
    fn rows(&self, table: &str) -> Result<Rows, BoxError> {
        let rows = match self.map.flaw {
            MapFlaw::ReadsLiveRows => self.map.tables.lock().unwrap().0.get(table).cloned(),
            MapFlaw::FailsInAVisitor if self.is_visiting.get() => {
                return Err("the cursor is in use".into());
            }
            _ => self.tables.get(table).cloned(),
        };
        match (rows, self.map.flaw) {
            (None, MapFlaw::FailsOnAMissingTable) => Err("no such table".into()),
            (rows, _) => Ok(rows.unwrap_or_default()),
        }
    }
}

impl MapSnapshot for FlawedSnapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        if !(1..=KEY_BYTES).contains(&key.len()) {
            return Err("bad size".into());
        }
        if let Some((found, value)) = self.rows(table)?.range(key.to_vec()..).next()
            && (found == key || self.map.flaw == MapFlaw::GetFindsTheNextKey)
        {
            visit(value);
        }
        Ok(())
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let (flaw, rows) = (self.map.flaw, self.rows(table)?);
        if flaw == MapFlaw::FailsOnALongStart && start.len() > KEY_BYTES {
            return Err("bad size".into());
        }
        let is_inside = |key: &[u8]| {
            end.is_none_or(|end| key < end || (key == end && flaw == MapFlaw::IncludesTheEnd))
        };
        let mut inside = rows
            .range(start.to_vec()..)
            .take_while(|row| is_inside(row.0));
        let mut sorted = Vec::new();
        if flaw == MapFlaw::OrdersSignedBytes {
            sorted.extend(&mut inside);
            sorted.sort_by_key(|(key, _)| key[0].cast_signed());
        }
        self.is_visiting.set(true);
        for (key, value) in sorted.into_iter().chain(inside) {
            if visit(key, value).is_break() && flaw != MapFlaw::IgnoresAStop {
                break;
            }
        }
        self.is_visiting.set(false);
        Ok(())
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        if let Some((key, value)) = self.rows(table)?.range(..end.to_vec()).next_back()
            && (**key >= *start || self.map.flaw == MapFlaw::LastIgnoresTheStart)
        {
            visit(key, value);
        }
        Ok(())
    }
}
