//! What can go wrong in attaching to a database, and in writing to one.

use crate::stores::adapter::declare_errors;
pub use crate::stores::adapter::error::{Conflict, Damage};

declare_errors! {
    enum TableError {
        /// It exists, with other types or as a multimap.
        #[error("table {table:?} must have `&[u8]` keys and values: {cause}")]
        #[non_exhaustive]
        Type {
            /// The table's name.
            table: String,
            /// What redb found.
            cause: redb::TableError,
        },
    }

    enum WriteError {
        /// The table is open already, or has other types. The transaction is as it was.
        #[error("{0}")]
        Table(redb::TableError),
        /// The commit failed, and may or may not be in the file. redb takes no more writes until
        /// the database is opened again, and the feed then has whatever the tables have.
        #[error("the commit failed, and may have happened; open the database again: {0}")]
        CommitInDoubt(redb::CommitError),
    }

    enum FileError {
        /// redb failed.
        #[error("redb failed: {0}")]
        Redb(redb::Error),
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
