//! The rows of one table.

use std::borrow::Cow;
use std::ops::Bound;

use fjall::{Guard, Keyspace, KvPair, Readable, Slice, Snapshot};

use super::error::{FileError, TableError};
use super::layout::EMPTY_KEY_PREFIX;
use crate::change::Edit;

/// A user's keyspace, and the one row of it that fjall cannot hold there.
pub(super) struct Rows {
    pub(super) keyspace: Keyspace,
    pub(super) meta: Keyspace,
}

impl Rows {
    pub(super) fn name(&self) -> &str {
        self.keyspace.name()
    }

    /// Where the row of `key` is kept.
    pub(super) fn place<'k>(&self, key: &'k [u8]) -> (&Keyspace, Cow<'k, [u8]>) {
        match key {
            [] => {
                let stand_in = [EMPTY_KEY_PREFIX, self.name()].concat();
                (&self.meta, stand_in.into_bytes().into())
            }
            _ => (&self.keyspace, key.into()),
        }
    }

    pub(super) fn get(&self, snapshot: &Snapshot, key: &[u8]) -> fjall::Result<Option<Slice>> {
        let (keyspace, key) = self.place(key);
        snapshot.get(keyspace, key)
    }

    /// The rows after the key `last`, or all of them, in key order.
    pub(super) fn after(&self, last: Option<Slice>) -> impl Iterator<Item = fjall::Result<KvPair>> {
        let (meta, stand_in) = self.place(&[]);
        let empty = last.is_none().then(|| meta.get(stand_in).transpose());
        let empty = (empty.flatten()).map(|value| Ok((Slice::from([]), value?)));
        let start = last.filter(|last| !last.is_empty());
        let start = start.map_or(Bound::Unbounded, Bound::Excluded);
        let rest = self.keyspace.range((start, Bound::Unbounded));
        empty.into_iter().chain(rest.map(Guard::into_inner))
    }

    /// Visits each row as a put, and fails at one that is too large to be a change.
    pub(super) fn for_each(
        &self,
        mut visit: impl FnMut(Edit<'_>) -> Result<(), TableError>,
    ) -> Result<(), TableError> {
        self.after(None).try_for_each(|row| {
            let (key, value) = row.map_err(FileError::from)?;
            let edit = Edit::put(&key, &value);
            TableError::check_row(self.name(), edit)?;
            visit(edit)
        })
    }
}
