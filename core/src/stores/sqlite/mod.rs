//! A feed over the tables of a SQLite database, which any connection or process writes in plain SQL.
//!
//! A change's key is its row's primary key, and its value is the row, both as JSON. Each table is a
//! collection. `docs/sqlite.md` has the forms, and what the application must allow for.
//!
//! ```
//! use seqfeed::stores::sqlite::{Options, SqliteFeed};
//! use seqfeed::{Config, Request};
//!
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("app.db");
//! let app = rusqlite::Connection::open(&path)?;
//! app.execute_batch("CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT)")?;
//! let feed = SqliteFeed::attach(&path, Options::new(Config::new()).table("users"))?;
//!
//! app.execute_batch("INSERT INTO users VALUES (1, 'Ada')")?;
//!
//! let mut values = Vec::new();
//! for batch in feed.engine().subscribe(Request::from_start().until_now())?.batches() {
//!     values.extend(batch?.changes().map(|change| change.value().to_vec()));
//! }
//! assert_eq!(values, [br#"{"id":1,"name":"Ada"}"#]);
//! feed.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Design
//!
//! Triggers append the key of each changed row to a *log* in the application's database, and keep
//! only its latest entries. The *drain* reads those rows, and writes what differs to a *copy* of the
//! tables, which is an ordinary [`map::Feed`](super::map::Feed) in a database of its own. Whenever
//! the log may not tell all that has happened, the drain *compares* the tables with the copy.

// Each module uses only those before it.
mod error;
mod options;

mod json;
mod sql;

mod file_id;

mod database;
mod folder;
mod map;

mod table;

mod conflicts;
mod log;

mod schema;

mod backlog;
mod copy;

mod compare;

mod drain;
mod requests;

mod feed;

pub use error::Error;
pub use feed::SqliteFeed;
pub use options::Options;

/// Opens the map that holds a feed's copy and history, for the conformance suite.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub fn open_map(folder: &std::path::Path) -> Result<impl super::map::Map + use<>, Error> {
    map::SqliteMap::open(folder.join(folder::HISTORY_FILE))
}
