//! The two traits that a storage engine implements to get a feed.

use std::ops::ControlFlow;

use super::batch::WriteBatch;
use super::typed::TypedTables;
use crate::store_api::{BoxError, Limits};

/// The table in which a feed keeps its history. Its keys have at most 13 bytes.
pub const HISTORY_TABLE: &str = "seqfeed.history";

/// Named tables of ordered byte keys, which can be written to atomically.
///
/// The host's fed tables are tables of the map, and so is [`HISTORY_TABLE`]. Any method may block,
/// and may be called from several threads at once.
///
/// # Examples
///
/// ```
#[doc = include_str!("doc_example.rs")]
///
/// use seqfeed::stores::map::{Feed, Options};
///
/// let feed = Feed::attach(MyMap::default(), Options::new(seqfeed::Config::new()).table("users"))?;
/// assert_eq!(feed.collection("users"), Some(0));
/// # Ok::<(), BoxError>(())
/// ```
pub trait Map: Send + Sync + 'static {
    /// Opens the tables as they are now, with every batch whole or absent.
    ///
    /// # Errors
    ///
    /// An error fails the operation or the stream that asked.
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError>;

    /// Commits `batch` atomically, and creates any table that it names. It need not be durable until
    /// the next [`sync`](Self::sync), but a crash may lose only the latest batches.
    ///
    /// # Errors
    ///
    /// An error that is converted with `?` says that the batch may have been committed.
    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError>;

    /// Makes every batch that has been applied durable.
    ///
    /// # Errors
    ///
    /// An error fences the partitions that waited for the sync.
    fn sync(&self) -> Result<(), BoxError>;

    /// Checks that the map can have a table of this name, before it is fed or a transaction opens it.
    /// A replica's source chooses names too, which may be any 1 to 251 bytes of UTF-8.
    ///
    /// # Errors
    ///
    /// If the map can have no such table, or has one that does not hold bytes.
    fn check_table(&self, _table: &str) -> Result<(), BoxError> {
        Ok(())
    }

    /// Checks a write to a table that is not fed, before it joins a batch.
    ///
    /// # Errors
    ///
    /// If [`apply`](Self::apply) could not make it. That refuses only this write.
    fn check_unfed_write(&self, _table: &str, _key: &[u8], _value: &[u8]) -> Result<(), BoxError> {
        Ok(())
    }

    /// Whether a replica may create a table of this name for its source. By default it may if no
    /// table of that name has rows.
    ///
    /// # Errors
    ///
    /// An error fails the replica's commit.
    fn is_free(&self, table: &str) -> Result<bool, BoxError> {
        is_empty(&*self.snapshot()?, table)
    }

    /// Deletes a table that has been dropped and has no rows. By default it stays.
    ///
    /// # Errors
    ///
    /// An error fails the drop, which is finished before the next write.
    fn delete_table(&self, _table: &str) -> Result<(), BoxError> {
        Ok(())
    }

    /// Whether [`apply`](Self::apply) carries out [`WriteBatch::renames`]. If not, there are none.
    fn can_rename_tables(&self) -> bool {
        false
    }

    /// Checks the map's own checksums. The feed asks before it takes a row that differs from its
    /// history for a write, and not for damage. Returns false if that cannot be done just now.
    ///
    /// The default suits a map that verifies whatever it reads.
    ///
    /// # Errors
    ///
    /// If the map is damaged, or can never be checked. That fences every partition.
    fn check_integrity(&self) -> Result<bool, BoxError> {
        Ok(true)
    }

    /// The longest key and value of a fed table. [`HISTORY_TABLE`] must take values of 21 MiB, or of
    /// 41 MiB if old values are kept.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// The tables that take only some bytes, if there are any. It is not part of the API.
    #[doc(hidden)]
    fn typed_tables(&self) -> Option<&dyn TypedTables> {
        None
    }
}

/// The names of a table's types, unless it holds bytes.
pub(super) fn declared_types(map: &dyn Map, table: &str) -> Option<String> {
    map.typed_tables()?.types_of(table)
}

/// Is shown each key and value of a scan, and says whether to go on.
pub type RowVisitor<'a> = dyn FnMut(&[u8], &[u8]) -> ControlFlow<()> + 'a;

/// A [`Map`] at one moment. A table that does not exist has no rows.
///
/// A snapshot stays on its thread, which may have several. A visitor may read from it too.
#[allow(clippy::missing_errors_doc, reason = "any error is the map's own")]
pub trait MapSnapshot {
    /// Shows `visit` the value of `key`, if there is one.
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError>;

    /// Shows `visit` the rows from `start` on, and below `end` if there is one, in key order.
    /// `start` need not be a key that the map could hold: it may be empty, or a byte too long.
    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError>;

    /// Shows `visit` the last row from `start` on and below `end`, if there is one.
    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError>;
}

pub(super) fn is_empty(snapshot: &dyn MapSnapshot, table: &str) -> Result<bool, BoxError> {
    let mut is_empty = true;
    snapshot.scan(table, &[], None, &mut |_, _| {
        is_empty = false;
        ControlFlow::Break(())
    })?;
    Ok(is_empty)
}

/// Why [`Map::apply`] failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum ApplyError {
    /// None of the batch has been committed, or ever will be.
    NotCommitted(BoxError),
    /// The batch may have been committed. A later snapshot shows whether it has.
    InDoubt(BoxError),
}

impl ApplyError {
    pub(crate) fn into_cause(self) -> BoxError {
        let (Self::NotCommitted(cause) | Self::InDoubt(cause)) = self;
        cause
    }
}

impl<E: Into<BoxError>> From<E> for ApplyError {
    fn from(cause: E) -> Self {
        Self::InDoubt(cause.into())
    }
}
