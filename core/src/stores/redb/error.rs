//! What can go wrong in attaching to a database, and in writing to one.

use crate::change::{PartitionId, TooLarge};
use crate::engine::{ConfigError, OpenError};
use crate::partition::{StageError, Unavailable};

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
    /// A table to be fed has a name that starts with `seqfeed.`.
    #[error("the table name {0:?} is reserved for the feed's own records")]
    ReservedName(String),
    /// A table to be fed exists, with other types or as a multimap.
    #[error("table {table:?} must have `&[u8]` keys and values: {cause}")]
    TableType {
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
    /// redb failed, or the feed's records are damaged.
    #[error(transparent)]
    File(#[from] FileError),
    /// The engine could not be opened.
    #[error(transparent)]
    Engine(#[from] OpenError),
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
    /// The table has never been named in [`Options::table`](super::Options::table).
    #[error("table {0:?} is not fed; name it in the options, or use `open_unfed_table`")]
    NotFed(String),
    /// The table is fed, or is one of the feed's own, so it cannot be opened as unfed.
    #[error("table {0:?} belongs to the feed, and a plain write to it would go unseen")]
    Fed(String),
    /// The table is open already, or has other types. The transaction is as it was.
    #[error(transparent)]
    Table(redb::TableError),
    /// The key's partition has no seqno left. The transaction is poisoned.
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
