//! A feed over the tables of a [redb] database.
//!
//! The tables stay ordinary ones, of any key and value types, which plain redb reads. Write to them
//! through a [`RedbFeed`], and it records each change in the same redb transaction. Rows that were
//! there before are adopted as changes.
//!
//! ```
//! use redb::{Database, TableDefinition};
//! use seqfeed::stores::redb::{Options, RedbFeed};
//! use seqfeed::{Config, Event, Request};
//!
//! const USERS: TableDefinition<&str, u32> = TableDefinition::new("users");
//!
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("app.redb");
//! let feed = RedbFeed::attach(Database::create(path)?, Options::new(Config::new()).table(USERS))?;
//!
//! let txn = feed.begin_write()?;
//! txn.open_table(USERS)?.insert("ada", 1815)?;
//! txn.commit()?;
//!
//! let mut changes = feed.engine().subscribe(Request::from_start())?;
//! let Some(Event::Batch(batch)) = changes.recv()? else { panic!("a change was written") };
//! for change in feed.decoder(USERS)?.changes(&batch) {
//!     assert_eq!(change?, ("ada", Some(1815)));
//! }
//! feed.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each module uses only those before it.
mod shape;

mod codec;

mod shadowed;

mod argument;
mod decoder;
mod raw;

mod map;
mod table;

mod extract;
mod format_1;
mod transaction;

mod feed;

pub use argument::Argument;
pub use decoder::Decoder;
pub use extract::{ExtractIf, Extracted};
pub use feed::{Options, RedbFeed, RedbOptions};
pub use map::DatabaseReader;
pub use table::Table;
pub use transaction::WriteTransaction;

pub use super::map::{
    AttachError, Conflict, Damage, FileError, InvalidRow, PartitionRule, Retention,
    SyncCommitError, TableError, WriteError,
};
