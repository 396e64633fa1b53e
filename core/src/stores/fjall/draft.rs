//! Writes on their way to one fjall batch.

use fjall::{Keyspace, Slice};
use foldhash::HashMap;

use super::files::Files;
use super::layout::Key;
use super::rows::Rows;

/// Each key's last value, or `None` if it is to be removed.
type Writes = HashMap<Vec<u8>, Option<Slice>>;

/// Unlike a fjall batch, it can be read, and it writes each key once: a batch's writes share one
/// seqno, which leaves their order open.
///
/// A read of what it has not written gives the newest commit, so it needs the writers' lock.
pub(super) struct Draft<'a> {
    pub(super) files: &'a Files,
    by_name: HashMap<String, (Keyspace, Writes)>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(files: &'a Files) -> Self {
        let by_name = HashMap::default();
        Self { files, by_name }
    }

    /// What it has written to `key`, if anything.
    fn written(&self, keyspace: &Keyspace, key: &[u8]) -> Option<&Option<Slice>> {
        self.by_name.get(&**keyspace.name())?.1.get(key)
    }

    fn get(&self, keyspace: &Keyspace, key: &[u8]) -> fjall::Result<Option<Slice>> {
        let written = self.written(keyspace, key).cloned();
        written.map_or_else(|| keyspace.get(key), Ok)
    }

    /// `key` and `value` must be within fjall's limits.
    pub(super) fn set(&mut self, keyspace: &Keyspace, key: &[u8], value: Option<&[u8]>) {
        let (name, write) = (&**keyspace.name(), (key.to_vec(), value.map(Slice::from)));
        match self.by_name.get_mut(name) {
            Some((_, writes)) => writes.extend([write]),
            None => {
                let first = (keyspace.clone(), Writes::from_iter([write]));
                self.by_name.insert(name.to_owned(), first);
            }
        }
    }

    pub(super) fn record(&self, key: &Key) -> fjall::Result<Option<Slice>> {
        self.get(&self.files.records, key.as_ref())
    }

    pub(super) fn has_removed_record(&self, key: &[u8]) -> bool {
        matches!(self.written(&self.files.records, key), Some(None))
    }

    pub(super) fn set_record(&mut self, key: impl AsRef<[u8]>, row: &[u8]) {
        self.set(&self.files.records, key.as_ref(), Some(row));
    }

    pub(super) fn remove_record(&mut self, key: impl AsRef<[u8]>) {
        self.set(&self.files.records, key.as_ref(), None);
    }

    pub(super) fn row(&self, rows: &Rows, key: &[u8]) -> fjall::Result<Option<Slice>> {
        let (keyspace, key) = rows.place(key);
        self.get(keyspace, &key)
    }

    pub(super) fn set_row(&mut self, rows: &Rows, key: &[u8], value: Option<&[u8]>) {
        let (keyspace, key) = rows.place(key);
        self.set(keyspace, &key, value);
    }

    pub(super) fn into_batch(self) -> fjall::OwnedWriteBatch {
        let mut batch = self.files.db.batch();
        for (keyspace, writes) in self.by_name.into_values() {
            for (key, value) in writes {
                match value {
                    Some(value) => batch.insert(&keyspace, key, value),
                    None => batch.remove(&keyspace, key),
                }
            }
        }
        batch
    }
}
