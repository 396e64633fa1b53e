//! The errors that name no library.

use std::fmt;

use crate::change::PartitionId;
use crate::partition::{CollectionError, Unavailable};

/// How much of a key an error message shows.
const SHOWN_KEY_BYTES: usize = 64;
const RENUMBER: &str = "to take a source's ids, delete the partitions here and create them again";

/// An adapter's `TableError`, as far as the code that adds and drops tables needs to know it.
pub(crate) trait TableFault: From<CollectionError> + fmt::Display {
    fn not_active(table: &str, cause: Unavailable) -> Self;
    fn not_fed(table: &str) -> Self;
    fn unannounced(table: &str) -> Self;
    fn undroppable(table: &str) -> Self;

    /// Whether a key has a synchronous write open.
    fn is_held_up(&self) -> bool;

    /// Whether the same call could succeed once more partitions are active, or once it is no longer
    /// held up.
    fn is_premature(&self) -> bool;
}

/// A collection can have no table here, so the engine's commit was refused and wrote nothing.
///
/// The engine reports it inside [`StoreError::Failed`](crate::StoreError::Failed).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Conflict {
    /// Its id belongs to another table.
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
    /// The table of its name is another collection.
    #[error(
        "collection {collection} cannot be table {table:?}, which is collection {other} here; \
         {RENUMBER}"
    )]
    #[non_exhaustive]
    NameTaken {
        /// The collection's id.
        collection: u32,
        /// Its name.
        table: String,
        /// The id that the table has.
        other: u32,
    },
    /// Its name is reserved, or is that of a table that is not fed.
    #[error(
        "collection {collection} cannot be table {table:?}, which is reserved or is not fed; \
         use another name for one of them"
    )]
    #[non_exhaustive]
    NotFed {
        /// The collection's id.
        collection: u32,
        /// Its name.
        table: String,
    },
    /// The feed has 4,096 tables besides the first.
    #[error("collection {collection} can have no table: the feed has too many; drop some")]
    #[non_exhaustive]
    TooMany {
        /// The collection's id.
        collection: u32,
    },
}

impl Conflict {
    pub(crate) fn id_taken(collection: u32, table: &str) -> Self {
        let table = table.to_owned();
        Self::IdTaken { collection, table }
    }

    pub(crate) fn name_taken(collection: u32, table: &str, other: u32) -> Self {
        let table = table.to_owned();
        Self::NameTaken {
            collection,
            table,
            other,
        }
    }

    pub(crate) fn not_fed(collection: u32, table: &str) -> Self {
        let table = table.to_owned();
        Self::NotFed { collection, table }
    }
}

pub(crate) fn shown(key: &[u8]) -> String {
    let (start, rest) = key.split_at(key.len().min(SHOWN_KEY_BYTES));
    let ellipsis = if rest.is_empty() { "" } else { "..." };
    format!("{}{ellipsis}", start.escape_ascii())
}

/// Which of the feed's records is damaged. A later format may keep other records, and name those.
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
    /// The recent changes, in a redb file.
    #[error("a row of the journal is missing or cannot be read")]
    Journal,
    /// The older changes of a partition, in a redb file.
    #[error("a block of partition {0} is missing or cannot be read")]
    Block(PartitionId),
    /// The index of a partition's keys.
    #[error("the index of partition {0} cannot be read, or disagrees with its changes")]
    Index(PartitionId),
    /// Which partitions hold a collection, or what is left to remove of one, in a fjall database.
    #[error("a record of the collections cannot be read")]
    Collections,
    /// One change.
    #[error("a change is malformed, or of an unknown kind or collection")]
    Entry,
    /// A large value, which only the user's table holds, is not the one that was recorded.
    #[error("table {0:?} was written to around the feed")]
    Bypassed(String),
}

impl Damage {
    pub(crate) fn remedy(&self) -> &'static str {
        match self {
            Self::Bypassed(_) => "attach with `verify` to adopt it afresh",
            _ => "restore a backup, or replace the records as the adapter's manual says",
        }
    }
}
