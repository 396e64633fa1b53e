//! The traits that a host implements over its storage. The crate's own stores are in `stores`.
//!
//! The engine opens a [`View`] of a [`Store`] to recover a partition, and to backfill changes that
//! have left the log. It takes a [`Writer`] for its own writes, such as a replica's batches.

mod chunk;
mod error;
mod limits;
mod maintenance;
mod versions;
mod writer;

pub use chunk::Chunk;
pub use error::{BoxError, StoreError};
pub(crate) use error::{HostBox, call_host, with_causes};
pub use limits::Limits;
pub use maintenance::{Maintenance, StoreCollection};
pub use versions::{KeptHistory, ScannedVersions, VersionChunk};
pub(crate) use versions::{VersionRange, VersionRecords};
pub(crate) use writer::MAX_REPAIRED_KEYS;
pub use writer::{Update, Writer};

use std::task::Waker;
use std::time::Instant;

use crate::change::{PartitionId, Seqno};
use crate::sync::Arc;

/// The host's storage, which is the source of truth. The engine's log is only a cache of it.
///
/// The host's first duty is outside this trait: it commits each change, with its seqno, before it
/// publishes it, so that every later [`view`](Self::view) has it.
///
/// The engine calls a store from its own threads and from `Engine`'s methods, and never from a
/// transaction. Any method may block. An error or a panic fails the one operation or stream that
/// made the call.
///
/// # Examples
///
/// This store is a list in memory, with one partition, whose entries are never changed or deleted.
/// `examples/own_store.rs` has keys that are. For a key-value store,
/// [`Map`](crate::stores::map::Map) is less work.
///
/// ```
/// use std::sync::{Arc, Mutex};
///
/// use seqfeed::{BoxError, Chunk, Config, Durability, Edit, Engine};
/// use seqfeed::{PartitionId, Request, Scanned, Seqno, Store, View};
///
/// #[derive(Default)]
/// struct Journal {
///     entries: Mutex<Entries>,
///     state: Mutex<Vec<(PartitionId, Vec<u8>)>>,
/// }
///
/// /// Each entry's seqno is its place in the list, counted from 1, and its key is that number.
/// #[derive(Clone, Default)]
/// struct Entries(Vec<Vec<u8>>);
///
/// impl View for Entries {
///     fn high_seqno(&self) -> Seqno {
///         Seqno(self.0.len() as u64)
///     }
///     fn purge_seqno(&self) -> Seqno {
///         Seqno::ZERO
///     }
///     fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
///         for (number, value) in (1u64..).zip(&self.0).skip(after.0 as usize) {
///             if chunk.is_full() {
///                 return Ok(Scanned::Part);
///             }
///             chunk.push(Edit::put(&number.to_be_bytes(), value).at(Seqno(number)));
///         }
///         Ok(Scanned::All)
///     }
/// }
///
/// impl Store for Journal {
///     fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
///         Ok(self.state.lock().unwrap().clone())
///     }
///     fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
///         *self.state.lock().unwrap() = states.to_vec();
///         Ok(())
///     }
///     fn sync(&self) -> Result<(), BoxError> {
///         Ok(())
///     }
///     fn view(&self, _: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
///         Ok(Box::new(self.entries.lock().unwrap().clone()))
///     }
///     fn purge(&self, _: PartitionId, _: Seqno) -> Result<Seqno, BoxError> {
///         Ok(Seqno::ZERO)
///     }
///     fn clear(&self, _: PartitionId) -> Result<(), BoxError> {
///         self.entries.lock().unwrap().0.clear();
///         Ok(())
///     }
/// }
///
/// // This entry is older than the engine, so a subscriber gets it from a view.
/// let journal = Arc::new(Journal::default());
/// journal.entries.lock().unwrap().0.push(b"opened".to_vec());
/// let engine = Engine::open(Arc::clone(&journal), Config::new())?;
///
/// // The host holds its own lock from `begin` to `publish`.
/// let (partition, mut entries) = (engine.partition(0)?, journal.entries.lock().unwrap());
/// let mut txn = partition.begin()?;
/// txn.put(&2u64.to_be_bytes(), b"closed")?;
/// entries.0.push(b"closed".to_vec());
/// txn.publish(Durability::Synced);
/// drop(entries);
///
/// let mut values = Vec::new();
/// for batch in engine.subscribe(Request::from_start().until_now())?.batches() {
///     values.extend(batch?.changes().map(|change| change.value().to_vec()));
/// }
/// assert_eq!(values, [b"opened", b"closed"]);
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub trait Store: Send + Sync + 'static {
    /// Returns the newest state saved for each partition. A new store has none.
    ///
    /// # Errors
    ///
    /// An error fails the open or the reopen.
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError>;

    /// Replaces the saved state of these partitions, and returns once that is durable.
    ///
    /// A state is opaque, and under 20 KiB. After a crash each must be the old one or the new.
    ///
    /// # Errors
    ///
    /// An error fails the operation that asked, and may fence the partitions.
    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError>;

    /// Makes all that has been committed durable.
    ///
    /// # Errors
    ///
    /// An error fails the operation that asked, and may fence the partitions that waited for it.
    fn sync(&self) -> Result<(), BoxError>;

    /// Opens a view of `partition` that holds whole transactions, including every one published
    /// so far. A partition that was never written to has an empty view.
    ///
    /// # Errors
    ///
    /// An error fails the stream, the open or the recovery that asked.
    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError>;

    /// Removes tombstones at or below `through`, and returns the partition's purge seqno.
    ///
    /// A view that lacks a tombstone must report a purge seqno at or above it. The high seqno
    /// must stay as it is, even if its own change is removed.
    ///
    /// # Errors
    ///
    /// An error fails the purge, and nothing else.
    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError>;

    /// Durably removes all the keys and records of `partition`, and sets its high and purge seqnos
    /// to zero. Its saved state stays. After a crash, the engine calls this again.
    ///
    /// # Errors
    ///
    /// An error fences the partition. Reopening it calls this again.
    fn clear(&self, partition: PartitionId) -> Result<(), BoxError>;

    /// Waits for the lock that the host holds from a transaction's `begin` to its `publish`, and
    /// holds it until the writer is dropped. With a lock for each partition, take them all, in a
    /// fixed order. Meanwhile the same thread may call [`sync`](Self::sync),
    /// [`save_state`](Self::save_state) and [`view`](Self::view).
    ///
    /// Roles, replicas, synchronous writes and collections need this and [`View::records`]. A store
    /// for a plain change feed can leave both out.
    ///
    /// # Errors
    ///
    /// An error fails the operation that asked. The default implementation always fails.
    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        Err("it has no `writer`, which roles, synchronous writes and collections need".into())
    }

    /// Returns the records of [`save_subscribers`](Self::save_subscribers), each with its number.
    ///
    /// # Errors
    ///
    /// An error fails the open.
    fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
        Ok(Vec::new())
    }

    /// Sets each of these records to the bytes given, or removes it, and returns once that is durable.
    /// [Named subscribers](crate::Engine::subscribe_as) need this, and `load_subscribers`.
    ///
    /// A record is opaque, and belongs to no partition. Its number is below 1,024, and it has about 50
    /// bytes for each partition. After a crash each must be the old one or the new.
    ///
    /// # Errors
    ///
    /// An error fails the operation that asked. The default implementation always fails.
    fn save_subscribers(&self, _records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
        Err(KeepsNoSubscribers.into())
    }

    /// Returns the longest key and value that the store can hold. The engine asks once, as it
    /// opens, and refuses any longer change before it is staged, prepared or replicated.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// The collections that every active partition must have heard of, if the store keeps a list.
    /// The engine then announces each in a partition before that takes a write, and refuses an edit
    /// in any other. It asks while it holds the [`writer`](Self::writer).
    fn collections(&self) -> Option<Vec<StoreCollection>> {
        None
    }

    /// The name of the table that holds collection 0, which has no name in DCP. A replica refuses a
    /// source that gives another, since its rows would land in the wrong table.
    fn default_collection_name(&self) -> Option<String> {
        None
    }

    /// What [`View::scan_versions`] can give. The engine asks once, as it opens.
    #[doc(hidden)]
    fn kept_history(&self) -> KeptHistory {
        KeptHistory::Newest
    }

    /// Whether the engine is to call [`maintain`](Self::maintain). It asks once, as it opens.
    fn needs_maintenance(&self) -> bool {
        false
    }

    /// Does one short step of background work, such as compaction. The engine calls this on a thread
    /// of its own, or from its [`Stepper`](crate::Stepper).
    ///
    /// # Errors
    ///
    /// An error fences every partition. The next call comes when `waker` has been called.
    fn maintain(&self, _waker: &Waker, _now: Instant) -> Result<Maintenance, BoxError> {
        Ok(Maintenance::Idle(None))
    }
}

/// The error of the default [`Store::save_subscribers`].
#[derive(Debug, thiserror::Error)]
#[error("it has no `save_subscribers`, which named subscribers need")]
pub(crate) struct KeepsNoSubscribers;

/// One partition at one moment. Later writes and purges do not change it.
///
/// A view stays on the thread that opened it. Any method may block, and a panic counts as an error.
pub trait View {
    /// The last seqno of the last transaction, or zero.
    fn high_seqno(&self) -> Seqno;

    /// No tombstone above this seqno has been removed.
    fn purge_seqno(&self) -> Seqno;

    /// Pushes the newest change of each key that last changed above `after`, tombstones included,
    /// in seqno order, until there are no more or `chunk` [is full](Chunk::is_full).
    ///
    /// The next call usually goes on from the seqno last pushed, but may start anywhere.
    ///
    /// # Errors
    ///
    /// An error ends the stream that asked.
    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError>;

    /// Returns the engine's [records](Update::records) as of this view, in key order.
    ///
    /// A store that has a [`writer`](Store::writer) must implement this, or its open prepares and
    /// its collections are lost at the next open.
    ///
    /// # Errors
    ///
    /// As [`Store::view`].
    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        Ok(Vec::new())
    }

    /// Pushes every version above `after` in seqno order, until `chunk` refuses one, or the next
    /// ones are missing. The [`scan`](Self::scan) of a store that has this must stop at the
    /// chunk's [last seqno](Chunk::through).
    #[doc(hidden)]
    fn scan_versions(
        &mut self,
        _after: Seqno,
        _chunk: &mut VersionChunk<'_>,
    ) -> Result<ScannedVersions, BoxError> {
        Ok(ScannedVersions::MissingThrough(self.high_seqno()))
    }
}

/// How far [`View::scan`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scanned {
    /// The scan pushed at least one change, and more may follow.
    Part,
    /// The scan reached the end of the view.
    All,
}

macro_rules! forward_store {
    ($pointer:ident) => {
        impl<S: Store + ?Sized> Store for $pointer<S> {
            fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
                S::load_state(self)
            }

            fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
                S::save_state(self, states)
            }

            fn sync(&self) -> Result<(), BoxError> {
                S::sync(self)
            }

            fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
                S::view(self, partition)
            }

            fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
                S::purge(self, partition, through)
            }

            fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
                S::clear(self, partition)
            }

            fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
                S::writer(self)
            }

            fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
                S::load_subscribers(self)
            }

            fn save_subscribers(&self, records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
                S::save_subscribers(self, records)
            }

            fn limits(&self) -> Limits {
                S::limits(self)
            }

            fn collections(&self) -> Option<Vec<StoreCollection>> {
                S::collections(self)
            }

            fn default_collection_name(&self) -> Option<String> {
                S::default_collection_name(self)
            }

            fn kept_history(&self) -> KeptHistory {
                S::kept_history(self)
            }

            fn needs_maintenance(&self) -> bool {
                S::needs_maintenance(self)
            }

            fn maintain(&self, waker: &Waker, now: Instant) -> Result<Maintenance, BoxError> {
                S::maintain(self, waker, now)
            }
        }
    };
}

forward_store!(Arc);
forward_store!(Box);
