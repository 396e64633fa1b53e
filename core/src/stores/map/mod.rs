//! A feed on any ordered byte map. The redb and fjall adapters are built on it.
//!
//! Implement [`Map`] for your storage engine, and [attach](Feed::attach) a [`Feed`] to it. Each has
//! an example.
//!
//! # Design
//!
//! The host's tables hold each key's newest value, and one more table holds the history. A commit
//! appends one row to the history's *journal*, in the host's own transaction. In the background, a
//! *flush* moves journal rows into each partition's *segments*, which are in seqno order, and into
//! an *index* by key, from which it learns which older entries are superseded. A view reads the
//! segments, and then the *tail*, which is the journal that has not been flushed. A feed that keeps
//! history also flushes every version, into each partition's *blocks*.

// Each module uses only those before it, except that `batch` also uses `interface` and `rows`.
mod error;
mod options;

mod batch;
mod typed;

mod interface;
#[cfg(feature = "internals")]
mod memory_tables;
mod rows;
mod undo;

mod entry;
mod journal;
mod manifest;

mod catalog;
mod index;
mod segments;
mod versions;

mod tail;

mod history;
mod view;

mod compaction;
mod syncs;

mod commit;

mod checks;
mod collections;
mod removal;
mod repair;
mod updates;

mod proposal;
mod range;
mod recorder;
mod transaction;

mod compare;
mod verify;

mod store;
mod tables;

#[cfg_attr(not(any(feature = "redb", feature = "fjall")), allow(dead_code))]
pub(crate) mod format_1;

mod attach;
mod feed;

#[cfg(any(feature = "redb", feature = "fjall"))]
mod claim;

#[cfg(feature = "testing")]
mod testing;
#[cfg(test)]
mod tests;

pub use batch::WriteBatch;
pub use error::{AttachError, Conflict, Damage, FileError, InvalidRow, TableError, WriteError};
pub use feed::Feed;
pub use interface::{ApplyError, HISTORY_TABLE, Map, MapSnapshot, RowVisitor};
#[cfg(feature = "internals")]
#[doc(hidden)]
pub use memory_tables::MemoryTables;
pub use options::{FeedOptions, Options, Retention};
pub use proposal::SyncCommitError;
pub use range::Range;
pub use syncs::SyncStats;
pub use transaction::{Table, UnfedTable, WriteTransaction};
pub use undo::WithSnapshots;

pub use crate::partition::PartitionRule;

#[cfg(all(feature = "internals", any(feature = "redb", feature = "fjall")))]
pub(crate) use attach::migrate;
#[cfg(feature = "fjall")]
pub(crate) use rows::GO_ON;
#[cfg(feature = "testing")]
pub(crate) use store::MapStore;
#[cfg(any(feature = "redb", feature = "fjall"))]
pub(crate) use {
    attach::{AdapterFiles, FORMAT, check_format},
    catalog::RESERVED_PREFIX,
    claim::DatabaseClaim,
    rows::{STOP, Visited},
};
#[cfg(feature = "redb")]
pub(crate) use {
    recorder::Recorder,
    typed::{TypedTables, check_types},
};
