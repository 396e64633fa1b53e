//! A fjall database as a [`Map`], whose tables are its keyspaces.

use std::borrow::Cow;
use std::fmt;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;

use fjall::{
    Database, Guard, Keyspace, KeyspaceCreateOptions, KvPair, PersistMode, Readable, Slice,
    Snapshot,
};
use foldhash::HashMap;

use crate::store_api::BoxError;
use crate::stores::map::{
    ApplyError, AttachError, DatabaseClaim, Map, MapSnapshot, RowVisitor, TableError, WriteBatch,
};
use crate::sync::{Arc, Mutex};

/// This keyspace has the format, and the rows that no other can hold.
pub(super) const META: &str = "seqfeed.meta";

/// Where a row is kept. No keyspace can hold the empty key, so that row is in [`META`].
pub(super) fn locate<'a>(table: &'a str, key: &'a [u8]) -> (&'a str, Cow<'a, [u8]>) {
    match key {
        [] => (META, format!("empty-key:{table}").into_bytes().into()),
        _ => (table, key.into()),
    }
}

type Keyspaces = Arc<HashMap<String, Keyspace>>;

pub(super) struct FjallMap {
    /// This keeps a second feed in this process off the database. fjall's own lock keeps other processes
    /// out, and it has no savepoints, so a commit need not check who owns the history.
    _claim: DatabaseClaim,
    pub(super) database: Database,
    /// This lock is held across a commit, so that one is under way at a time.
    committing: Mutex<()>,
    /// No reader waits for a commit, since this lock is only ever held for a moment.
    readers: Mutex<ReaderState>,
}

#[derive(Default)]
struct ReaderState {
    /// The keyspaces that have been written to. A snapshot keeps those that are deleted readable.
    keyspaces: Keyspaces,
    /// A snapshot from just before the commit that is under way. A flush of fjall's raises the seqno
    /// at which it opens snapshots, so one that is opened in mid-batch could see part of the batch.
    before_commit: Option<Snapshot>,
}

impl FjallMap {
    pub(super) fn new(database: Database) -> Result<Self, AttachError> {
        Ok(Self {
            _claim: DatabaseClaim::new(&*database)?,
            database,
            committing: Mutex::default(),
            readers: Mutex::default(),
        })
    }

    pub(super) fn existing(&self, name: &str) -> fjall::Result<Option<Keyspace>> {
        let open = || self.database.keyspace(name, KeyspaceCreateOptions::default);
        self.database.keyspace_exists(name).then(open).transpose()
    }

    /// Creates the keyspace, durably, if there is none. The caller holds the commit lock.
    fn for_writing(&self, keyspaces: &mut Keyspaces, name: &str) -> Result<Keyspace, BoxError> {
        if let Some(keyspace) = keyspaces.get(name) {
            return Ok(keyspace.clone());
        }
        self.check_table(name)?;
        let keyspace = self
            .database
            .keyspace(name, KeyspaceCreateOptions::default)?;
        Arc::make_mut(keyspaces).insert(name.to_owned(), keyspace.clone());
        Ok(keyspace)
    }

    fn to_fjall_batch(
        &self,
        keyspaces: &mut Keyspaces,
        batch: &WriteBatch,
    ) -> Result<fjall::OwnedWriteBatch, BoxError> {
        let mut converted = self.database.batch();
        for (table, writes) in batch.tables() {
            let keyspace = self.for_writing(keyspaces, table)?;
            for (key, value) in writes {
                let meta = key
                    .is_empty()
                    .then(|| self.for_writing(keyspaces, META))
                    .transpose()?;
                let (keyspace, (_, key)) = (meta.as_ref().unwrap_or(&keyspace), locate(table, key));
                match value {
                    Some(value) => converted.insert(keyspace, &*key, value),
                    None => converted.remove(keyspace, &*key),
                }
            }
        }
        Ok(converted)
    }

    pub(super) fn open_snapshot(&self) -> FeedSnapshot<'_> {
        let readers = self.readers.lock();
        let snapshot = (readers.before_commit.clone()).unwrap_or_else(|| self.database.snapshot());
        FeedSnapshot {
            map: self,
            snapshot,
            keyspaces: Arc::clone(&readers.keyspaces),
        }
    }
}

impl Map for FjallMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        Ok(Box::new(self.open_snapshot()))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let _committing = self.committing.lock();
        let mut keyspaces = {
            let mut readers = self.readers.lock();
            readers.before_commit = Some(self.database.snapshot());
            Arc::clone(&readers.keyspaces)
        };
        let converted = self
            .to_fjall_batch(&mut keyspaces, batch)
            .map_err(ApplyError::NotCommitted);
        let committed = converted.and_then(|batch| Ok(batch.commit()?));
        *self.readers.lock() = ReaderState {
            keyspaces,
            before_commit: None,
        };
        committed
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(self.database.persist(PersistMode::SyncData)?)
    }

    /// Refuses a name that would make fjall panic.
    fn check_table(&self, table: &str) -> Result<(), BoxError> {
        match u8::try_from(table.len()) {
            Ok(1..) => Ok(()),
            _ => Err(TableError::NameLength(table.len()).into()),
        }
    }

    /// Refuses a key or a value of a size that would make fjall panic.
    fn check_unfed_write(&self, _table: &str, key: &[u8], value: &[u8]) -> Result<(), BoxError> {
        let (key_bytes, value_bytes) = (key.len(), value.len());
        match (u16::try_from(key_bytes), u32::try_from(value_bytes)) {
            (Ok(1..), Ok(_)) => Ok(()),
            _ => Err(format!("fjall takes keys of 1 to 65,535 bytes and values under 4 GiB, not {key_bytes} and {value_bytes} bytes").into()),
        }
    }

    /// A batch cannot create a keyspace, so a crash may have left an empty one of ours.
    fn is_free(&self, table: &str) -> Result<bool, BoxError> {
        Ok((self.existing(table)?).map_or(Ok(true), |keyspace| keyspace.is_empty())?)
    }

    fn delete_table(&self, table: &str) -> Result<(), BoxError> {
        let _committing = self.committing.lock();
        // fjall deletes a keyspace durably at once, so the commit that dropped it must be synced first.
        self.sync()?;
        Arc::make_mut(&mut self.readers.lock().keyspaces).remove(table);
        Ok(self
            .existing(table)?
            .map_or(Ok(()), |keyspace| self.database.delete_keyspace(keyspace))?)
    }
}

/// The tables of a [`FjallFeed`](super::FjallFeed) at one moment, with all of each transaction or
/// none of it. A table that does not exist has no rows. Its methods block on fjall's files.
pub struct FeedSnapshot<'a> {
    map: &'a FjallMap,
    snapshot: Snapshot,
    keyspaces: Keyspaces,
}

impl FeedSnapshot<'_> {
    fn keyspace(&self, table: &str) -> fjall::Result<Option<Cow<'_, Keyspace>>> {
        match self.keyspaces.get(table) {
            Some(keyspace) => Ok(Some(Cow::Borrowed(keyspace))),
            None => Ok(self.map.existing(table)?.map(Cow::Owned)),
        }
    }

    /// The value of `key` in `table`.
    ///
    /// # Errors
    ///
    /// If fjall fails.
    pub fn get(&self, table: &str, key: impl AsRef<[u8]>) -> fjall::Result<Option<Slice>> {
        let (table, key) = locate(table, key.as_ref());
        let keyspace = self
            .keyspace(table)?
            .filter(|_| u16::try_from(key.len()).is_ok());
        keyspace.map_or(Ok(None), |keyspace| self.snapshot.get(&*keyspace, key))
    }

    /// The rows of `table` whose keys are in `range`, in key order.
    ///
    /// # Errors
    ///
    /// If fjall fails.
    pub fn range<'k>(
        &self,
        table: &str,
        range: impl RangeBounds<&'k [u8]>,
    ) -> fjall::Result<impl DoubleEndedIterator<Item = fjall::Result<KvPair>>> {
        let empty = if range.contains(&&[][..]) {
            self.get(table, [])?
        } else {
            None
        };
        let bounds: (Bound<&[u8]>, Bound<&[u8]>) =
            (range.start_bound().cloned(), range.end_bound().cloned());
        let rest = self
            .keyspace(table)?
            .map(|keyspace| self.snapshot.range::<&[u8], _>(&*keyspace, bounds));
        let empty = empty.map(|value| Ok((Slice::from([]), value)));
        Ok(empty
            .into_iter()
            .chain(rest.into_iter().flatten().map(Guard::into_inner)))
    }
}

impl MapSnapshot for FeedSnapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        Self::get(self, table, key)?.inspect(|value| visit(value));
        Ok(())
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        for row in self.range(table, (Included(start), end.map_or(Unbounded, Excluded)))? {
            let (key, value) = row?;
            if visit(&key, &value).is_break() {
                break;
            }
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
        self.range(table, start..end)?
            .next_back()
            .transpose()?
            .inspect(|(key, value)| visit(key, value));
        Ok(())
    }
}

impl fmt::Debug for FeedSnapshot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FeedSnapshot").finish_non_exhaustive()
    }
}

/// fjall buffers commits until a sync or a full buffer, so a copy of the folder lacks the latest.
#[cfg(all(test, feature = "testing"))]
#[test]
fn fjall_passes_the_conformance_suite() {
    crate::stores::conformance::check_map(|folder| {
        Ok(FjallMap::new(
            Database::builder(folder)
                .manual_journal_persist(true)
                .open()?,
        )?)
    })
    .unwrap();
}
