//! Tables in memory, on which this project's tests, models and fuzzers build their maps.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use super::batch::WriteBatch;
use super::interface::{MapSnapshot, RowVisitor};
use crate::store_api::BoxError;
use crate::sync::Arc;

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

/// A clone is a snapshot. Like redb, it panics at a table with no name.
#[derive(Clone, Debug, Default)]
pub struct MemoryTables(BTreeMap<String, Arc<Rows>>);

impl MemoryTables {
    /// A table that does not exist has no rows.
    pub fn rows(&self, table: &str) -> &Rows {
        static NO_ROWS: Rows = Rows::new();
        assert!(!table.is_empty(), "a table must have a name");
        self.0.get(table).map_or(&NO_ROWS, |rows| rows)
    }

    /// Creates the table if need be.
    pub fn rows_mut(&mut self, table: &str) -> &mut Rows {
        assert!(!table.is_empty(), "a table must have a name");
        Arc::make_mut(self.0.entry(table.to_owned()).or_default())
    }

    /// Makes the writes of `batch`.
    pub fn apply(&mut self, batch: &WriteBatch) {
        for (table, writes) in batch.tables() {
            let rows = self.rows_mut(table);
            for (key, value) in writes {
                match value {
                    Some(value) => rows.insert(key.to_vec(), value.to_vec()),
                    None => rows.remove(key),
                };
            }
        }
    }
}

impl MapSnapshot for MemoryTables {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        self.rows(table).get(key).inspect(|value| visit(value));
        Ok(())
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let range = (Included(start), end.map_or(Unbounded, Excluded));
        let mut rows = self.rows(table).range::<[u8], _>(range);
        let _ = rows.try_for_each(|(key, value)| visit(key, value));
        Ok(())
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        let range = (Included(start), Excluded(end));
        let last = self.rows(table).range::<[u8], _>(range).next_back();
        last.inspect(|(key, value)| visit(key, value));
        Ok(())
    }
}
