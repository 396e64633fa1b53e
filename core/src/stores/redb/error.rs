//! What can go wrong in attaching to a database, and in writing to one.

use crate::change::{PartitionId, TooLarge};
use crate::engine::{ConfigError, OpenError};
use crate::partition::{CollectionError, StageError, Unavailable};

/// How much of a key an error message shows.
const SHOWN_KEY_BYTES: usize = 64;

/// [`RedbFeed::attach`](super::RedbFeed::attach) failed. The user's tables are as they were.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AttachError {
    /// A setting of the engine is out of range.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The database is shared, and another feed is attached to it.
    #[error("the database has a feed already; share that one, or close it first")]
    AlreadyAttached,
    /// A later version of this crate wrote the file.
    #[error("the feed has format {found}, and this version of seqfeed reads up to {supported}")]
    NewerFormat {
        /// The file's format.
        found: u32,
        /// The newest that this version reads.
        supported: u32,
    },
    /// The count is fixed when a feed is first attached, because it decides where each key goes.
    #[error("the feed has {stored} partitions, but the engine was given {configured}")]
    PartitionCount {
        /// The count in the file.
        stored: u16,
        /// The count in the [`Config`](crate::Config).
        configured: u16,
    },
    /// A table cannot be fed.
    #[error(transparent)]
    Table(#[from] TableError),
    /// [`verify`](super::Options::verify) found a write around the feed, and cannot adopt the
    /// tables afresh, because this partition is not active.
    #[error("the tables were written to around the feed, and partition {0} is not active")]
    Diverged(PartitionId),
    /// redb failed, or the feed's records are damaged.
    #[error(transparent)]
    File(#[from] FileError),
    /// The engine could not be opened.
    #[error(transparent)]
    Engine(#[from] OpenError),
}

/// A table could not be added to the feed, or dropped. Its rows are as they were, unless redb failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TableError {
    /// Its name starts with `seqfeed.`.
    #[error("the table name {0:?} is reserved for the feed's own records")]
    ReservedName(String),
    /// It exists, with other types or as a multimap.
    #[error("table {table:?} must have `&[u8]` keys and values: {cause}")]
    Type {
        /// The table's name.
        table: String,
        /// What redb found.
        cause: redb::TableError,
    },
    /// A row that was to be adopted is over a size limit.
    #[error("key \"{}\" of table {table:?} cannot be adopted: {cause}", shown(key))]
    RowTooLarge {
        /// The table's name.
        table: String,
        /// The row's key. The message shows its start, escaped.
        key: Vec<u8>,
        /// Which limit it is over.
        cause: TooLarge,
    },
    /// A row that was to be adopted is in a partition that is not active, or no partition is.
    #[error("table {table:?} cannot be added or dropped here: {cause}")]
    NotActive {
        /// The table's name.
        table: String,
        /// What the partition is instead.
        cause: Unavailable,
    },
    /// The first table cannot be dropped.
    #[error("table {0:?} is the default collection, which cannot be dropped")]
    Default(String),
    /// The engine could not announce the change.
    #[error(transparent)]
    Collection(#[from] CollectionError),
    /// The table to be dropped is not fed, or a write failed.
    #[error(transparent)]
    Write(#[from] WriteError),
}

impl TableError {
    pub(super) fn not_active(table: &str, cause: Unavailable) -> Self {
        let table = table.to_owned();
        Self::NotActive { table, cause }
    }
}

impl From<FileError> for TableError {
    fn from(error: FileError) -> Self {
        Self::Write(error.into())
    }
}

/// A collection can have no table here, so the engine's commit was refused and wrote nothing.
///
/// The engine reports it inside [`StoreError::Failed`](crate::StoreError::Failed).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Conflict {
    /// Its id belongs to another table.
    #[error("collection {collection} is table {table:?} here, and may not be at its source")]
    IdTaken {
        /// The collection's id.
        collection: u32,
        /// The table that has the id.
        table: String,
    },
    /// The table of its name is another collection.
    #[error("collection {collection} cannot be table {table:?}, which is collection {other} here")]
    NameTaken {
        /// The collection's id.
        collection: u32,
        /// Its name.
        table: String,
        /// The id that the table has.
        other: u32,
    },
    /// Its name is reserved, or is that of a table that is not fed.
    #[error("collection {collection} cannot be table {table:?}, which is reserved or is not fed")]
    NotFed {
        /// The collection's id.
        collection: u32,
        /// Its name.
        table: String,
    },
    /// The feed has 4,096 tables besides the first.
    #[error("collection {collection} can have no table: the feed has too many")]
    TooMany {
        /// The collection's id.
        collection: u32,
    },
}

impl Conflict {
    pub(super) fn id_taken(collection: u32, table: &str) -> Self {
        let table = table.to_owned();
        Self::IdTaken { collection, table }
    }

    pub(super) fn name_taken(collection: u32, table: &str, other: u32) -> Self {
        let table = table.to_owned();
        Self::NameTaken {
            collection,
            table,
            other,
        }
    }

    pub(super) fn not_fed(collection: u32, table: &str) -> Self {
        let table = table.to_owned();
        Self::NotFed { collection, table }
    }
}

fn shown(key: &[u8]) -> String {
    let (start, rest) = key.split_at(key.len().min(SHOWN_KEY_BYTES));
    let ellipsis = if rest.is_empty() { "" } else { "..." };
    format!("{}{ellipsis}", start.escape_ascii())
}

/// A write, a commit or a sync failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// The key or the value is too long. The transaction is as it was.
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    /// The key's partition takes no writes. The transaction is as it was.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The table has not been added to the feed, or has been dropped.
    #[error("table {0:?} is not fed; add it with `create_table`, or use `open_unfed_table`")]
    NotFed(String),
    /// The table is to be fed, but has no collection until a partition is active or a source
    /// announces it.
    #[error("table {0:?} has no collection yet, because no active partition has announced it")]
    Unannounced(String),
    /// The table is fed, or is one of the feed's own, so it cannot be opened as unfed.
    #[error("table {0:?} belongs to the feed, and a plain write to it would go unseen")]
    Fed(String),
    /// The table is open already, or has other types. The transaction is as it was.
    #[error(transparent)]
    Table(redb::TableError),
    /// The key has a synchronous write open, or its partition has no seqno left. The transaction
    /// is as it was.
    #[error(transparent)]
    Stage(#[from] StageError),
    /// redb failed, or the feed's records are damaged. The transaction is poisoned.
    #[error(transparent)]
    File(#[from] FileError),
    /// An earlier failure left the transaction half done. None of it is, or can be, committed.
    #[error("the transaction cannot be committed, because an earlier operation in it failed")]
    Poisoned,
    /// The commit failed, and may or may not be in the file. redb takes no more writes until the
    /// database is opened again, and the feed then has whatever the tables have.
    #[error("the commit failed, and may have happened; open the database again: {0}")]
    CommitInDoubt(redb::CommitError),
}

/// The database could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// redb failed.
    #[error("redb failed: {0}")]
    Redb(redb::Error),
    /// The feed's records are not as it wrote them.
    #[error("the feed's records are damaged: {0}")]
    Damaged(Damage),
}

impl From<Damage> for FileError {
    fn from(damage: Damage) -> Self {
        Self::Damaged(damage)
    }
}

macro_rules! from_redb {
    ($($error:ident),*) => {$(
        impl From<redb::$error> for FileError {
            fn from(error: redb::$error) -> Self {
                Self::Redb(error.into())
            }
        }
    )*};
}

from_redb!(
    CommitError,
    SetDurabilityError,
    StorageError,
    TableError,
    TransactionError
);

/// Which of the feed's records is damaged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    /// One of the feed's own tables.
    #[error("table {0:?} is missing, or has other types")]
    Table(String),
    /// The format version, the partition count or the list of tables.
    #[error("the format version or the list of tables cannot be read")]
    Catalog,
    /// The engine's saved state for a partition.
    #[error("the saved state of partition {0} cannot be read")]
    State(PartitionId),
    /// The high and purge seqnos of a partition.
    #[error("the seqnos of partition {0} cannot be read")]
    Head(PartitionId),
    /// The open prepares and the collections of a partition.
    #[error("one of the engine's records for partition {0} cannot be read")]
    Ledger(PartitionId),
    /// The recent changes.
    #[error("a row of the journal is missing or cannot be read")]
    Journal,
    /// The older changes of a partition.
    #[error("a block of partition {0} is missing or cannot be read")]
    Block(PartitionId),
    /// The index of a partition's keys.
    #[error("the index of partition {0} cannot be read, or disagrees with its blocks")]
    Index(PartitionId),
    /// One change, in a row whose checksum is right.
    #[error("a change is malformed, or of an unknown kind or collection")]
    Entry,
    /// A large value, which only the user's table holds, is not the one that was recorded.
    #[error("table {0:?} was written to around the feed; attach with `verify` to adopt it afresh")]
    Bypassed(String),
}
