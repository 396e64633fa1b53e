//! What can go wrong in attaching to a database, and in writing to one.

use crate::stores::adapter::declare_errors;
pub use crate::stores::adapter::error::{Conflict, Damage};

declare_errors! {
    enum TableError {
        /// No keyspace can have its name, whose length in bytes this holds.
        #[error("a table's name has 1 to 255 bytes, not {0}")]
        NameLength(usize),
    }

    enum WriteError {
        /// No keyspace can have the name of the unfed table, whose length in bytes this holds.
        #[error("a table's name has 1 to 255 bytes, not {0}")]
        NameLength(usize),
        /// fjall cannot hold this row of an unfed table. The transaction is as it was.
        #[error(
            "fjall takes keys of 1 to 65,535 bytes and values under 4 GiB, \
             not {key_bytes} and {value_bytes} bytes"
        )]
        #[non_exhaustive]
        UnfedRow {
            /// The length of the key.
            key_bytes: usize,
            /// The length of the value.
            value_bytes: usize,
        },
        /// The commit or its sync failed, and it may or may not be on the disk. fjall takes no more
        /// writes until the database is opened again, and the feed then has whatever the tables
        /// have.
        #[error("the commit failed, and may have happened; open the database again: {0}")]
        CommitInDoubt(fjall::Error),
    }

    enum FileError {
        /// fjall failed.
        #[error("fjall failed: {0}")]
        Fjall(fjall::Error),
    }
}

impl From<fjall::Error> for FileError {
    fn from(error: fjall::Error) -> Self {
        Self::Fjall(error)
    }
}
