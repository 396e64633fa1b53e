//! The trait that a store's author implements, so that the conformance suite can create, write to,
//! read, reopen and crash the store as its host does.

use super::failure::Duty;
use crate::change::Edit;
use crate::partition::Partition;
use crate::store_api::{BoxError, Store};

/// How many partitions the suite uses. Each key goes where [`partition_of`](crate::partition_of)
/// puts it for this count.
pub const PARTITIONS: u16 = 4;

/// A row as the host's own readers see it: its collection, its key and its value.
pub type HostRow = (u32, Vec<u8>, Vec<u8>);

/// How the storage under a host's commit path is to fail. It returns an error either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitFault {
    /// It commits nothing.
    BeforeCommit,
    /// It commits everything.
    AfterCommit,
}

/// Makes stores for the suite, and acts as their host.
///
/// The suite has one store at a time, and calls the harness only from the caller's thread. Any
/// method may block. An error or a panic in one is a [`Failure`](super::Failure) of that case.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// use seqfeed::stores::conformance::{Duty, Harness, HostRow, PARTITIONS, check_store};
/// use seqfeed::stores::memory::MemoryStore;
/// use seqfeed::{BoxError, Durability, Edit, Partition, Store};
///
/// struct Host;
///
/// impl Harness for Host {
///     type Store = MemoryStore;
///
///     fn create(&mut self) -> Result<MemoryStore, BoxError> {
///         Ok(MemoryStore::new())
///     }
///
///     fn commit(
///         &mut self,
///         store: &MemoryStore,
///         partition: &Partition,
///         edits: &[Edit<'_>],
///     ) -> Result<(), BoxError> {
///         store.write(partition, edits.iter().copied(), Durability::Buffered)?;
///         Ok(())
///     }
///
///     fn rows(&mut self, store: &MemoryStore) -> Result<Vec<HostRow>, BoxError> {
///         let mut rows = Vec::new();
///         for partition in 0..PARTITIONS {
///             store.for_each(partition, |row| {
///                 rows.push((row.metadata().collection, row.key().into(), row.value().into()));
///             });
///         }
///         Ok(rows)
///     }
///
///     fn reopen(&mut self, store: MemoryStore) -> Result<MemoryStore, BoxError> {
///         Ok(store)
///     }
///
///     fn crash(&mut self, store: MemoryStore) -> Result<MemoryStore, BoxError> {
///         Ok(store.after_crash())
///     }
///
///     // A commit to memory cannot fail.
///     fn waives(&self, duty: Duty) -> bool {
///         duty == Duty::FailedCommit
///     }
/// }
///
/// check_store(&mut Host).unwrap();
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub trait Harness {
    /// The store to check.
    type Store: Store;

    /// Makes an empty store. The previous store has been dropped.
    ///
    /// # Errors
    ///
    /// If the store cannot be made.
    fn create(&mut self) -> Result<Self::Store, BoxError>;

    /// Calls the host's real commit path, which takes its lock, begins a transaction on
    /// `partition`, [stages](crate::Transaction::stage) every edit, commits and publishes. The
    /// commit need not be durable before the next [`Store::sync`].
    ///
    /// There is at least one edit. `partition` may belong to another engine at each call, and its
    /// high seqno may be above the store's.
    ///
    /// # Errors
    ///
    /// As the commit path, which some cases cause to fail.
    fn commit(
        &mut self,
        store: &Self::Store,
        partition: &Partition,
        edits: &[Edit<'_>],
    ) -> Result<(), BoxError>;

    /// Returns every row of every partition, in any order. Read them as the host's users do, and
    /// not through a [`View`](crate::View). A key that has been deleted has none.
    ///
    /// # Errors
    ///
    /// If they cannot be read.
    fn rows(&mut self, store: &Self::Store) -> Result<Vec<HostRow>, BoxError>;

    /// Has the storage fail in the next [`commit`](Self::commit), and only in that one.
    ///
    /// # Errors
    ///
    /// By default, always. A host whose commits cannot fail [waives](Self::waives)
    /// [`Duty::FailedCommit`].
    fn fail_next_commit(
        &mut self,
        _store: &Self::Store,
        _fault: CommitFault,
    ) -> Result<(), BoxError> {
        Err("the harness needs `fail_next_commit`, or must waive this duty".into())
    }

    /// Closes `store`, which has been synced, and opens its files again.
    ///
    /// # Errors
    ///
    /// If the store cannot be closed or opened.
    fn reopen(&mut self, store: Self::Store) -> Result<Self::Store, BoxError>;

    /// Opens what a crash would leave of `store`: as little as possible of what was not synced.
    ///
    /// By default this only reopens, and so cannot reveal a missing sync.
    ///
    /// # Errors
    ///
    /// If what is left cannot be opened.
    fn crash(&mut self, store: Self::Store) -> Result<Self::Store, BoxError> {
        self.reopen(store)
    }

    /// Whether to leave out the cases of `duty`. By default none are.
    ///
    /// Use this for a host that never writes what those cases do, such as [`Duty::Metadata`]. A
    /// store with short keys or values declares its [`limits`](Store::limits), and waives nothing.
    fn waives(&self, duty: Duty) -> bool {
        let _ = duty;
        false
    }
}
