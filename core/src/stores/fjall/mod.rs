//! A feed over the keyspaces of a [fjall] database, which are called tables here.
//!
//! The keyspaces stay ordinary ones, which plain fjall reads. Write to them through a
//! [`FjallFeed`], and it records each change in the same atomic batch. Rows that were there before
//! are adopted as changes.
//!
//! ```
//! use seqfeed::stores::fjall::{FjallFeed, Options};
//! use seqfeed::{Config, Event, Request};
//!
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path();
//! let db = fjall::Database::builder(path).open()?;
//! let feed = FjallFeed::attach(db, Options::new(Config::new()).table("users"))?;
//!
//! let txn = feed.begin_write()?;
//! txn.open_table("users")?.insert(b"ada", b"1815")?;
//! txn.commit()?;
//!
//! let mut changes = feed.engine().subscribe(Request::from_start())?;
//! let Some(Event::Batch(batch)) = changes.recv()? else { panic!("a change was written") };
//! assert_eq!(batch.changes().next().unwrap().key(), b"ada");
//! feed.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each module uses only those before it.
mod map;

mod format_1;

mod feed;

pub use feed::FjallFeed;
pub use map::FeedSnapshot;

pub use super::map::{
    AttachError, Conflict, Damage, FileError, Options, PartitionRule, Range, Retention,
    SyncCommitError, SyncStats, Table, TableError, UnfedTable, WriteError, WriteTransaction,
};
