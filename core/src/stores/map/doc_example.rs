use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Mutex;

use seqfeed::BoxError;
use seqfeed::stores::map::{ApplyError, Map, MapSnapshot, RowVisitor, WriteBatch};

/// A map in memory. A real one would use its storage engine's batches and snapshots.
#[derive(Default)]
pub struct MyMap(Mutex<Tables>);

#[derive(Clone, Default)]
struct Tables(BTreeMap<String, BTreeMap<Vec<u8>, Vec<u8>>>);

impl Map for MyMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        Ok(Box::new(self.0.lock().unwrap().clone()))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let mut tables = self.0.lock().unwrap();
        for (table, writes) in batch.tables() {
            let rows = tables.0.entry(table.into()).or_default();
            for (key, value) in writes {
                match value {
                    Some(value) => rows.insert(key.into(), value.into()),
                    None => rows.remove(key),
                };
            }
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl MapSnapshot for Tables {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        if let Some(value) = self.0.get(table).and_then(|rows| rows.get(key)) {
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
        if let Some(rows) = self.0.get(table) {
            let bounds = (Included(start), end.map_or(Unbounded, Excluded));
            let mut rows = rows.range::<[u8], _>(bounds);
            let _ = rows.try_for_each(|(key, value)| visit(key, value));
        }
        Ok(())
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        let (rows, bounds) = (self.0.get(table), (Included(start), Excluded(end)));
        if let Some((key, value)) = rows.and_then(|rows| rows.range::<[u8], _>(bounds).last()) {
            visit(key, value);
        }
        Ok(())
    }
}
