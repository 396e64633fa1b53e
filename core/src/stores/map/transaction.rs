//! A host's transaction on a map that takes its writes as one batch.

use std::cell::RefCell;
use std::fmt;
use std::ops::RangeBounds;

use super::batch::WriteBatch;
use super::error::WriteError;
use super::interface::{Map, MapSnapshot, declared_types};
use super::proposal::SyncCommitError;
use super::range::{Bounds, KeyRange, Range, RangeSource, Written};
use super::recorder::Recorder;
use super::rows::RowReader;
use super::typed::check_types;
use crate::change::{Edit, Seqno};
use crate::durability::{Requirement, SyncWrite};
use crate::partition::Durability;
use crate::store_api::{BoxError, Limits};

/// Writes that commit as one batch, and whose changes to fed tables then reach subscribers. They are
/// held in memory until then.
///
/// Dropping it aborts it. Until then other writers wait, and so do the engine's methods that write
/// to the store. Calling one of those from the thread that holds the transaction deadlocks.
///
/// # Examples
///
/// ```
/// # use seqfeed::Config;
/// use seqfeed::Seqno;
///
/// # mod my {
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stores/map/doc_example.rs"));
/// # }
/// # use my::MyMap;
/// # use seqfeed::stores::map::{Feed, Options};
/// # let feed = Feed::attach(MyMap::default(), Options::new(Config::new()).table("users"))?;
/// let txn = feed.begin_write()?;
/// let mut users = txn.open_table("users")?;
/// users.insert(b"ada", b"1815")?;
/// users.insert(b"alan", b"1912")?;
/// users.insert(b"grace", b"1906")?;
/// // A transaction reads its own writes.
/// assert_eq!(users.prefix("a").count(), 2);
///
/// // This row commits with the others, and takes no seqno.
/// txn.open_unfed_table("counts")?.insert(b"users", b"3")?;
/// txn.commit()?;
/// assert_eq!(feed.engine().partition(0)?.high_seqno(), Seqno(3));
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[must_use = "a transaction that is dropped is aborted"]
pub struct WriteTransaction<'a> {
    pub(super) map: &'a dyn Map,
    pub(super) batch: RefCell<WriteBatch>,
    pub(super) recorder: Recorder<'a>,
}

impl WriteTransaction<'_> {
    /// Opens a fed table. Several may be open at once. Never blocks.
    ///
    /// # Errors
    ///
    /// If the table is not fed or has no collection yet, or the transaction is poisoned.
    pub fn open_table<'t>(&'t self, name: &'t str) -> Result<Table<'t>, WriteError> {
        let collection = self.recorder.check_fed(name)?;
        self.check_holds_bytes(name)?;
        Ok(Table {
            collection,
            name,
            transaction: self,
        })
    }

    /// Opens a plain table, whose changes commit with the rest but reach no subscriber. The commit
    /// creates it if need be. Never blocks.
    ///
    /// # Errors
    ///
    /// If the table is fed or is the feed's own, or the map can have none of that name.
    pub fn open_unfed_table<'t>(&'t self, name: &'t str) -> Result<UnfedTable<'t>, WriteError> {
        self.recorder.check_unfed(name)?;
        self.check_holds_bytes(name)?;
        self.map.check_table(name).map_err(WriteError::Table)?;
        self.batch.borrow_mut().create_table(name);
        Ok(UnfedTable {
            name,
            transaction: self,
        })
    }

    /// Sets whether the commit waits for the disk, as it does by default. Never blocks.
    ///
    /// A buffered commit becomes durable with the next synced one, or at
    /// [`sync`](super::Feed::sync). Until then, only subscribers that
    /// [ask for it](crate::Request::include_buffered) see it.
    pub fn set_durability(&mut self, durability: Durability) {
        self.recorder.durability = durability;
    }

    /// Commits, and publishes the changes. Blocks on the map, and never on a subscriber.
    ///
    /// A synced commit lets the next writer in before it waits for the disk, and shares one sync
    /// with the others that wait. On return the durable watermarks have reached it.
    ///
    /// # Errors
    ///
    /// After [`WriteError::CommitInDoubt`], the partitions that it wrote to recover, or are fenced.
    /// After any other error, the transaction has been aborted.
    pub fn commit(self) -> Result<(), WriteError> {
        self.recorder
            .commit(self.batch.into_inner(), false, |batch| {
                self.map.apply(batch)
            })
    }

    /// Commits on a majority of the partition's copies, each of which gets all of the transaction or
    /// none. Blocks while the map stores its prepares, but not for any replica: wait for the result, or
    /// await it, to learn the outcome.
    ///
    /// Until it has committed, its keys keep their old values and refuse other writes. Each key's last
    /// edit is then written as by [`Engine::prepare`](crate::Engine::prepare), and not at the seqno
    /// that its table returned.
    ///
    /// # Errors
    ///
    /// If it has written to several partitions or to a table that is not fed, is poisoned or too large,
    /// or its partition's topology allows no majority: it has been aborted then. Also if the map fails.
    ///
    /// # Examples
    ///
    /// ```
    /// # use seqfeed::Config;
    /// use seqfeed::{DurabilityLevel, Topology};
    ///
    /// # mod my {
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stores/map/doc_example.rs"));
    /// # }
    /// # use my::MyMap;
    /// # use seqfeed::stores::map::{Feed, Options};
    /// # let feed = Feed::attach(MyMap::default(), Options::new(Config::new()).table("users"))?;
    /// feed.engine().set_topology(0, Topology::new(["this node"])?)?;
    ///
    /// let txn = feed.begin_write()?;
    /// txn.open_table("users")?.insert(b"ada", b"1815")?;
    /// txn.commit_with(DurabilityLevel::PersistOnMajority)?.wait()?;
    ///
    /// assert_eq!(feed.begin_write()?.open_table("users")?.get(b"ada")?.unwrap(), b"1815");
    /// # Ok::<(), seqfeed::BoxError>(())
    /// ```
    pub fn commit_with(
        self,
        requirement: impl Into<Requirement>,
    ) -> Result<SyncWrite, SyncCommitError> {
        drop(self.batch);
        self.recorder.commit_with(requirement.into())
    }

    /// Discards every change, in every partition, as a drop does. Never blocks.
    pub fn abort(self) {}

    /// A typed table is written to only through its adapter's own transaction.
    fn check_holds_bytes(&self, table: &str) -> Result<(), WriteError> {
        check_types(table, declared_types(self.map, table).as_deref(), None)
            .map_err(|error| WriteError::Table(error.into()))
    }

    fn read(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>, BoxError> {
        if let Some(written) = self.batch.borrow().row(table, key) {
            return Ok(written.map(<[u8]>::to_vec));
        }
        Ok(RowReader(&*self.map.snapshot()?).get_in(table, key, <[u8]>::to_vec)?)
    }
}

impl RangeSource for WriteTransaction<'_> {
    fn limits(&self) -> Limits {
        self.map.limits()
    }

    fn written(
        &self,
        table: &str,
        bounds: Bounds<'_>,
        wants_last: bool,
    ) -> Result<Option<Written>, WriteError> {
        self.recorder.check_not_poisoned()?;
        let mut batch = self.batch.borrow_mut();
        let row = batch.row_within(table, bounds, wants_last);
        Ok(row.map(|(key, value)| (key.to_vec(), value.map(<[u8]>::to_vec))))
    }

    fn read_map(
        &self,
        read: &mut dyn FnMut(&dyn MapSnapshot) -> Result<(), BoxError>,
    ) -> Result<(), WriteError> {
        let read = self.map.snapshot().and_then(|snapshot| read(&*snapshot));
        read.map_err(|cause| self.recorder.poison(cause))
    }
}

/// What a table needs of its transaction. As a trait object, it hides the feed's lifetime.
trait TableAccess: RangeSource {
    fn apply(&self, table: &str, edit: Edit<'_>) -> Result<Option<Seqno>, WriteError>;
    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>, WriteError>;
    fn check_unfed(&self, table: &str, key: &[u8], value: &[u8]) -> Result<(), WriteError>;
    fn set_unfed(&self, table: &str, key: &[u8], value: Option<&[u8]>);
}

impl TableAccess for WriteTransaction<'_> {
    fn apply(&self, table: &str, edit: Edit<'_>) -> Result<Option<Seqno>, WriteError> {
        let is_tombstone = edit.op.is_tombstone();
        let has_row = is_tombstone
            && self.limits().allows_key(edit.key)
            && self.get(table, edit.key)?.is_some();
        let write_row = |needs_old_value| {
            let old_value = if needs_old_value {
                self.read(table, edit.key)?
            } else {
                None
            };
            self.batch
                .borrow_mut()
                .set_row(table, edit.key, (!is_tombstone).then_some(edit.value));
            Ok(old_value)
        };
        self.recorder.apply(edit, has_row, write_row, |rows| {
            self.batch.borrow_mut().absorb(rows);
            Ok(())
        })
    }

    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>, WriteError> {
        self.recorder.check_not_poisoned()?;
        self.read(table, key)
            .map_err(|cause| self.recorder.poison(cause))
    }

    fn check_unfed(&self, table: &str, key: &[u8], value: &[u8]) -> Result<(), WriteError> {
        self.map
            .check_unfed_write(table, key, value)
            .map_err(WriteError::Table)
    }

    fn set_unfed(&self, table: &str, key: &[u8], value: Option<&[u8]>) {
        self.recorder.note_unfed(table);
        self.batch.borrow_mut().set_row(table, key, value);
    }
}

/// A fed table in a [`WriteTransaction`].
///
/// Its methods block on reads of the map, and never on a subscriber. A seqno that they return is in
/// the key's [partition](crate::Engine::partition_of), and is used again if the transaction aborts.
pub struct Table<'t> {
    name: &'t str,
    collection: u32,
    transaction: &'t dyn TableAccess,
}

impl<'t> Table<'t> {
    /// Sets `key` to `value`, and returns the seqno of the change.
    ///
    /// # Errors
    ///
    /// As [`apply`](Self::apply).
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<Seqno, WriteError> {
        Ok(self
            .apply(Edit::put(key, value))?
            .expect("a put is always a change"))
    }

    /// Deletes `key`, and returns the seqno of the change. If it is absent, there is none.
    ///
    /// # Errors
    ///
    /// As [`apply`](Self::apply).
    pub fn remove(&mut self, key: &[u8]) -> Result<Option<Seqno>, WriteError> {
        self.apply(Edit::delete(key))
    }

    /// Makes any edit, and returns its seqno. Deleting or expiring an absent key is no change.
    ///
    /// Subscribers get the edit's metadata, with the collection set to this table's.
    ///
    /// # Errors
    ///
    /// If the key or the value is too long, the key's partition is not active, or the key has a
    /// synchronous write open, the transaction is as it was. A failure of the map poisons it.
    pub fn apply(&mut self, mut edit: Edit<'_>) -> Result<Option<Seqno>, WriteError> {
        edit.metadata.collection = self.collection;
        self.transaction.apply(self.name, edit)
    }

    /// The value of `key`, as this transaction has left it so far.
    ///
    /// # Errors
    ///
    /// If the map fails, which poisons the transaction.
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, WriteError> {
        if self.transaction.limits().allows_key(key) {
            self.transaction.get(self.name, key)
        } else {
            Ok(None)
        }
    }

    /// The rows whose keys are in `range`. Only the iterator blocks, or fails.
    pub fn range<K: AsRef<[u8]>>(&self, range: impl RangeBounds<K>) -> Range<'t> {
        self.rows(KeyRange::new(range))
    }

    /// The rows whose keys start with `prefix`, which may be empty. As [`range`](Self::range).
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'t> {
        self.rows(KeyRange::with_prefix(prefix.as_ref()))
    }

    fn rows(&self, keys: KeyRange) -> Range<'t> {
        let keys = keys.shortened(self.transaction.limits().key_bytes);
        Range::new(self.transaction, self.name, keys)
    }
}

/// A plain table in a [`WriteTransaction`]. Its changes commit with the rest, and reach no subscriber.
pub struct UnfedTable<'t> {
    name: &'t str,
    transaction: &'t dyn TableAccess,
}

impl<'t> UnfedTable<'t> {
    /// Sets `key` to `value`. Never blocks.
    ///
    /// # Errors
    ///
    /// If the map cannot hold the row. The transaction is as it was.
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<(), WriteError> {
        self.transaction.check_unfed(self.name, key, value)?;
        self.transaction.set_unfed(self.name, key, Some(value));
        Ok(())
    }

    /// Deletes `key`. Never blocks.
    ///
    /// # Errors
    ///
    /// If the map cannot hold such a key. The transaction is as it was.
    pub fn remove(&mut self, key: &[u8]) -> Result<(), WriteError> {
        self.transaction.check_unfed(self.name, key, &[])?;
        self.transaction.set_unfed(self.name, key, None);
        Ok(())
    }

    /// The value of `key`, as this transaction has left it so far. Blocks on the map.
    ///
    /// # Errors
    ///
    /// If the map cannot hold such a key. Also if it fails, which poisons the transaction.
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, WriteError> {
        self.transaction.check_unfed(self.name, key, &[])?;
        self.transaction.get(self.name, key)
    }

    /// The rows whose keys are in `range`. Only the iterator blocks.
    ///
    /// # Errors
    ///
    /// If a bound is neither empty nor a key that the map can hold.
    pub fn range<K: AsRef<[u8]>>(
        &self,
        range: impl RangeBounds<K>,
    ) -> Result<Range<'t>, WriteError> {
        self.rows(KeyRange::new(range))
    }

    /// The rows whose keys start with `prefix`, which may be empty. Only the iterator blocks.
    ///
    /// # Errors
    ///
    /// As [`range`](Self::range).
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Result<Range<'t>, WriteError> {
        self.rows(KeyRange::with_prefix(prefix.as_ref()))
    }

    fn rows(&self, keys: KeyRange) -> Result<Range<'t>, WriteError> {
        (keys.keys()).try_for_each(|key| self.transaction.check_unfed(self.name, key, &[]))?;
        Ok(Range::new(self.transaction, self.name, keys))
    }
}

impl fmt::Debug for WriteTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteTransaction")
            .field("durability", &self.recorder.durability)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for UnfedTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnfedTable")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
