//! The trait that a store's author implements, so that the conformance suite can create, write to,
//! reopen and crash the store.

use super::failure::Duty;
use crate::change::{Change, PartitionId};
use crate::store_api::{BoxError, Store};

/// How many partitions the suite uses. Each key goes where [`partition_of`](crate::partition_of)
/// puts it for this count.
pub const PARTITIONS: u16 = 4;

/// Makes stores for the suite, and acts as their host.
///
/// The suite has one store at a time, and calls the harness only from the caller's thread. Any
/// method may block. An error or a panic in one is a [`Failure`](super::Failure) of that case.
pub trait Harness {
    /// The store to check.
    type Store: Store;

    /// Makes an empty store. The previous store has been dropped.
    ///
    /// # Errors
    ///
    /// If the store cannot be made.
    fn create(&mut self) -> Result<Self::Store, BoxError>;

    /// Commits `changes` as one transaction, as the host would between `begin` and `publish`.
    /// The commit need not be durable before the next [`Store::sync`].
    ///
    /// There is at least one change. Their seqnos rise from above the high seqno, with gaps.
    ///
    /// # Errors
    ///
    /// If the commit fails.
    fn commit(
        &mut self,
        store: &Self::Store,
        partition: PartitionId,
        changes: &[Change<'_>],
    ) -> Result<(), BoxError>;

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
    /// Use this for a host that never writes what those cases do, such as [`Duty::Metadata`].
    fn waives(&self, duty: Duty) -> bool {
        let _ = duty;
        false
    }
}
