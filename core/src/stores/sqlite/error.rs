//! Why a feed over SQLite could not start, or has stopped.

use std::io;
use std::path::PathBuf;

use rusqlite::ErrorCode;

use crate::change::TooLarge;
use crate::store_api::BoxError;
use crate::stores::map::{AttachError, FileError, TableError, WriteError};
use crate::subscription::SubscribeError;
use crate::sync::Arc;

/// A feed could not be attached or detached, or has stopped. No change is lost: once the cause is
/// gone, the next attach goes on from where this feed was.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The database's file is missing, or out of reach.
    #[error("the database cannot be opened")]
    Open(#[source] io::Error),
    /// The file is empty, is encrypted, or holds something else.
    #[error("the file is not a SQLite database")]
    NotADatabase,
    /// The database cannot be written to.
    #[error("the database is read-only, and a feed must add triggers to it")]
    ReadOnly,
    /// Another feed is attached to the database, in this process or another.
    #[error("the database has a feed already; subscribe to that one, or stop it first")]
    AlreadyAttached,
    /// Another connection held its lock for the whole [timeout](super::Options::busy_timeout).
    #[error("the database stays locked by another connection")]
    Busy,
    /// A table that the options name is not in the database, and has never been fed.
    #[error("the database has no table {0:?}")]
    NoSuchTable(String),
    /// The [positions](super::Options::check_positions) are from other tables or other partitions.
    #[error("the positions do not suit this feed")]
    Positions(#[source] SubscribeError),
    /// A table is of a kind that cannot be fed.
    #[error("table {table:?} cannot be fed, since {reason}; name the other tables")]
    #[non_exhaustive]
    Unsupported {
        /// The table's name.
        table: String,
        /// What is in the way.
        reason: String,
    },
    /// A row's key or value is over the engine's limit, as JSON.
    #[error("row {key} of table {table:?} is too large to be fed; shorten or remove it")]
    #[non_exhaustive]
    RowTooLarge {
        /// The table's name.
        table: String,
        /// The start of the row's key.
        key: String,
        /// Which limit it is over.
        #[source]
        cause: TooLarge,
    },
    /// The database's file has been removed, or another has taken its name.
    #[error("the database's file has been removed or replaced; attach again")]
    Replaced,
    /// SQLite failed on the application's database.
    #[error("the database failed")]
    Database(#[source] BoxError),
    /// The feed's folder, beside the database, could not be made, used or removed.
    #[error("the feed's own files in {} cannot be used", path.display())]
    #[non_exhaustive]
    Folder {
        /// The folder.
        path: PathBuf,
        /// What went wrong.
        #[source]
        cause: BoxError,
    },
    /// The feed's history could not be opened.
    #[error(transparent)]
    Attach(#[from] AttachError),
    /// A table could not be added to the history.
    #[error(transparent)]
    Table(#[from] TableError),
    /// The history could not be read or written.
    #[error(transparent)]
    Write(#[from] WriteError),
    /// The feed's thread has panicked.
    #[error("the feed's thread has panicked")]
    Panicked,
    /// The feed has stopped for good, and its streams have ended with this cause.
    #[error("the feed has stopped")]
    Stopped(#[source] Arc<Error>),
}

impl Error {
    pub(super) fn unsupported(table: &str, reason: impl Into<String>) -> Self {
        let (table, reason) = (table.to_owned(), reason.into());
        Self::Unsupported { table, reason }
    }

    pub(super) fn history(cause: impl Into<BoxError>) -> Self {
        Self::Write(FileError::database(cause).into())
    }
}

#[doc(hidden)]
impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => Self::Busy,
            Some(ErrorCode::NotADatabase) => Self::NotADatabase,
            Some(ErrorCode::ReadOnly) => Self::ReadOnly,
            // rusqlite's own source only repeats its message.
            _ => Self::Database(error.to_string().into()),
        }
    }
}
