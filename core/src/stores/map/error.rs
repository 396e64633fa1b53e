//! The errors of a feed on a map, which the redb and fjall adapters share.

use crate::change::{PartitionId, TooLarge};
use crate::engine::{ConfigError, OpenError};
use crate::partition::{CollectionError, PartitionRule, StageError, Unavailable};
use crate::store_api::BoxError;

/// How much of a key an error message shows.
const SHOWN_KEY_BYTES: usize = 64;
const RENUMBER: &str = "to take a source's ids, delete the partitions here and create them again";

/// A feed could not be attached. The user's tables are as they were.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AttachError {
    /// A setting of the engine is out of range.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The database is shared, and another feed is attached to it.
    #[error("the database has a feed already; share that one, or close it first")]
    AlreadyAttached,
    /// The database was opened in a mode that lets other processes use it.
    #[error("a feed needs the database to itself; open it in the default concurrency mode")]
    SharedBetweenProcesses,
    /// A later release wrote the feed's history. Nothing has been written.
    #[error(
        "the feed has format {found}, and this release reads up to {supported}; upgrade seqfeed"
    )]
    #[non_exhaustive]
    NewerFormat {
        /// The file's format.
        found: u32,
        /// The newest format that this release reads.
        supported: u32,
    },
    /// The count is fixed when a feed is first attached, because it decides where each key goes.
    #[error(
        "the feed has {stored} partitions, but the engine was given {configured}; \
         the count cannot change, so give it {stored}, or start from an empty database"
    )]
    #[non_exhaustive]
    PartitionCount {
        /// The count in the file.
        stored: u16,
        /// The count in the [`Config`](crate::Config).
        configured: u16,
    },
    /// The rule is fixed when a feed is first attached, because it decides where each key goes.
    #[error(
        "the feed partitions by {stored}, but the options say {configured}; \
         the rule cannot change, so keep the first, or start from an empty database"
    )]
    #[non_exhaustive]
    PartitionRule {
        /// The rule in the file.
        stored: PartitionRule,
        /// The rule in the options.
        configured: PartitionRule,
    },
    /// The last attach had [`keep_history`](super::FeedOptions::keep_history), and this one has
    /// neither that nor [`drop_history`](super::FeedOptions::drop_history). Nothing has been written.
    #[error("the feed keeps history; give `keep_history`, or `drop_history` to delete it")]
    KeepsHistory,
    /// The same for [`keep_old_values`](super::FeedOptions::keep_old_values).
    #[error("the feed keeps old values; give `keep_old_values`, or `drop_history` to keep no more")]
    KeepsOldValues,
    /// A table cannot be fed.
    #[error(transparent)]
    Table(#[from] TableError),
    /// The database failed, or the feed's history is damaged.
    #[error(transparent)]
    File(#[from] FileError),
    /// The engine could not be opened.
    #[error(transparent)]
    Engine(#[from] OpenError),
}

/// A table could not be added to the feed, or dropped. Its rows are as they were, unless the
/// database failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TableError {
    /// The name starts with `seqfeed.`.
    #[error("the table name {0:?} is reserved; take one that does not start with `seqfeed.`")]
    ReservedName(String),
    /// The database cannot have a table whose name has this many bytes.
    #[error("a table cannot have a name of {0} bytes")]
    NameLength(usize),
    /// The table exists, with other types or as a multimap.
    #[error("table {table:?} has other types than its definition")]
    #[non_exhaustive]
    Type {
        /// The table's name.
        table: String,
        /// What the database found.
        #[source]
        cause: BoxError,
    },
    /// A fed table is typed, and the options do not give its types.
    #[error("table {table:?} is fed with the types {types:?}; give the options its definition")]
    #[non_exhaustive]
    Undeclared {
        /// The table's name.
        table: String,
        /// The names of its key type and its value type.
        types: String,
    },
    /// The map can have no table of this name.
    #[error("the database refuses table {table:?}")]
    #[non_exhaustive]
    Refused {
        /// The table's name.
        table: String,
        /// The map's reason.
        #[source]
        cause: BoxError,
    },
    /// A row that was to be adopted is over a size limit.
    #[error(
        "key \"{}\" of table {table:?} cannot be adopted; shorten or remove the row",
        shown(key)
    )]
    #[non_exhaustive]
    RowTooLarge {
        /// The table's name.
        table: String,
        /// The row's key. The message shows its start, escaped.
        key: Vec<u8>,
        /// Which limit it is over.
        #[source]
        cause: TooLarge,
    },
    /// A row that was to be adopted is in a partition that is not active, or no partition is.
    #[error("table {table:?} cannot be added or dropped here")]
    #[non_exhaustive]
    NotActive {
        /// The table's name.
        table: String,
        /// What the partition is instead.
        #[source]
        cause: Unavailable,
    },
    /// The first table cannot be dropped.
    #[error("table {0:?} is the default collection, which cannot be dropped; remove its rows")]
    DefaultCollection(String),
    /// Another table has the collection id that this name gives, which is very rare.
    #[error("table {table:?} would have the same collection id as {other:?}; take another name")]
    #[non_exhaustive]
    SameId {
        /// The new table's name.
        table: String,
        /// The table that has the id.
        other: String,
    },
    /// The engine could not announce the change.
    #[error(transparent)]
    Collection(#[from] CollectionError),
    /// The table to be dropped is not fed, or a write failed.
    #[error(transparent)]
    Write(#[from] WriteError),
}

impl From<FileError> for TableError {
    fn from(error: FileError) -> Self {
        Self::Write(error.into())
    }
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
    #[error("table {0:?} has no collection yet; make a partition active, or follow a source")]
    Unannounced(String),
    /// The table is fed, or is one of the feed's own, so it cannot be opened as unfed.
    #[error("table {0:?} belongs to the feed; write to a fed table through `open_table`")]
    Fed(String),
    /// The key has a synchronous write open, or its partition has no seqno left. The transaction is
    /// as it was.
    #[error(transparent)]
    Stage(#[from] StageError),
    /// The database refuses the table or the row: for example, the table is open already or has
    /// other types. The transaction is as it was.
    #[error(transparent)]
    Table(BoxError),
    /// The database failed, or the feed's history is damaged. The transaction is poisoned.
    #[error(transparent)]
    File(#[from] FileError),
    /// An earlier failure left the transaction half done. None of it is, or can be, committed.
    #[error("an earlier operation in the transaction failed; abort it, and begin another")]
    Poisoned,
    /// The commit or its sync failed, and it may or may not be on the disk. redb and fjall take no
    /// more writes until they are opened again, and the feed then has whatever the tables have.
    #[error("the commit failed, and may have happened; open the database again")]
    CommitInDoubt(#[source] BoxError),
}

/// The database could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// The database failed. The cause is its own error.
    #[error("the database failed")]
    Database(#[source] BoxError),
    /// The feed's history is not as it was written.
    #[error("the feed's history is damaged: {0}; {remedy}", remedy = .0.remedy())]
    Damaged(Damage),
    /// A table differs from the history, and that may be damage, so the difference is not fed.
    #[error(
        "table {table:?} differs from the feed's history and may be damaged, since the database did not pass its integrity check: {reason}"
    )]
    #[non_exhaustive]
    IntegrityCheck {
        /// The table's name.
        table: String,
        /// What the check found, or why it cannot be made.
        reason: String,
    },
    /// The history no longer ends where this feed left it, so the feed writes nothing more. Also the
    /// answer to a snapshot of another database.
    #[error(
        "the database has been restored to an earlier state, or another feed has been attached to it; \
         attach again"
    )]
    NotOwner,
}

impl FileError {
    /// Wraps an error of the database's, unless it is one of ours that has passed through a map.
    pub(crate) fn database(cause: impl Into<BoxError>) -> Self {
        cause
            .into()
            .downcast()
            .map_or_else(Self::Database, |own| *own)
    }
}

impl From<Damage> for FileError {
    fn from(damage: Damage) -> Self {
        Self::Damaged(damage)
    }
}

/// Which part of the feed's history is damaged.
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
    /// The record of a named subscriber.
    #[error("a named subscriber cannot be read")]
    Subscribers,
    /// The high and purge seqnos of a partition.
    #[error("the seqnos of partition {0} cannot be read")]
    Seqnos(PartitionId),
    /// The open prepares and the collections of a partition.
    #[error("one of the engine's records for partition {0} cannot be read")]
    EngineRecords(PartitionId),
    /// The recent changes.
    #[error("a row of the journal is missing or cannot be read")]
    Journal,
    /// The older changes of a partition.
    #[error("a segment of partition {0} is missing or cannot be read")]
    Segment(PartitionId),
    /// The versions that are [retained](super::FeedOptions::keep_history).
    #[error("a row of the retained versions cannot be read")]
    Versions,
    /// The index of keys.
    #[error("the index of keys cannot be read, or disagrees with the changes")]
    Index,
    /// A value that only the user's table holds is not the one that was recorded.
    #[error("table {0:?} was written to around the feed")]
    Bypassed(String),
}

impl Damage {
    fn remedy(&self) -> &'static str {
        match self {
            Self::Bypassed(_) => "the feed is looking for what has changed, so subscribe again",
            _ => "restore a backup, or replace the history as the manual says",
        }
    }
}

/// A collection or a row can have no place here, so the engine's commit was refused and wrote nothing.
///
/// The engine reports it inside [`StoreError::Failed`](crate::StoreError::Failed), or
/// [`PrepareError::Refused`](crate::PrepareError::Refused).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Conflict {
    /// The collection's id belongs to another table.
    #[error(
        "collection {collection} is table {table:?} here, and may not be at its source; {RENUMBER}"
    )]
    #[non_exhaustive]
    IdTaken {
        /// The collection's id.
        collection: u32,
        /// The table that has the id.
        table: String,
    },
    /// The table of the collection's name is another collection.
    #[error(
        "collection {collection} cannot be table {table:?}, which is collection {other} here; {RENUMBER}"
    )]
    #[non_exhaustive]
    NameTaken {
        /// The collection's id.
        collection: u32,
        /// The collection's name.
        table: String,
        /// The id that the table has.
        other: u32,
    },
    /// The collection's name is reserved, is refused by the map, or is that of a table that is not fed.
    #[error(
        "collection {collection} cannot be table {table:?}, which is not allowed or is not fed; \
         use another name for one of them"
    )]
    #[non_exhaustive]
    NotFed {
        /// The collection's id.
        collection: u32,
        /// The collection's name.
        table: String,
    },
    /// The feed has 4,096 tables besides the first.
    #[error("collection {collection} can have no table: the feed has too many; drop some")]
    #[non_exhaustive]
    TooMany {
        /// The collection's id.
        collection: u32,
    },
    /// A change or a synchronous write does not have the types of its table.
    #[error(transparent)]
    InvalidRow(#[from] InvalidRow),
    /// A change or a synchronous write is in another partition than the feed's rule gives its key.
    #[error(
        "key \"{}\" is in partition {partition}, but belongs in {expected}, since this feed partitions by {rule}",
        shown(key)
    )]
    #[non_exhaustive]
    OtherPartition {
        /// The key. The message shows its start, escaped.
        key: Vec<u8>,
        /// The partition that it came in.
        partition: PartitionId,
        /// The partition that the rule gives.
        expected: PartitionId,
        /// The feed's rule.
        rule: PartitionRule,
    },
    /// A synchronous write has a key that its table's type takes for one that has other bytes.
    #[error(
        "table {table:?} takes key \"{}\" for \"{}\"; give the key those bytes, or remove that one first",
        shown(key),
        shown(other)
    )]
    #[non_exhaustive]
    EqualKey {
        /// The table's name.
        table: String,
        /// The refused key.
        key: Vec<u8>,
        /// The key that the table has, or that the same transaction puts.
        other: Vec<u8>,
    },
}

/// The bytes of a key or of its value are not an encoding of a typed table's types.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "key \"{}\" or its value is not of the types {types:?}, which table {table:?} has",
    shown(key)
)]
#[non_exhaustive]
pub struct InvalidRow {
    /// The table's name.
    pub table: String,
    /// The names of its key type and its value type.
    pub types: String,
    /// The key. The message shows its start, escaped.
    pub key: Vec<u8>,
}

fn shown(key: &[u8]) -> String {
    let (start, rest) = key.split_at(key.len().min(SHOWN_KEY_BYTES));
    let ellipsis = if rest.is_empty() { "" } else { "..." };
    format!("{}{ellipsis}", start.escape_ascii())
}
