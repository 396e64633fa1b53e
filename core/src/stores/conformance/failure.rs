//! What the conformance suite returns when a map or a store fails it: the duty, the case, and what
//! was seen.

use std::error::Error;
use std::fmt;

use crate::store_api::{BoxError, StoreError, with_causes};

/// A map or a store did not do its duty. The message includes the finding and all of its causes.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{duty:?}: {duty}. But in the case `{case}`, {}", with_causes(finding))]
#[non_exhaustive]
pub struct Failure {
    /// The duty that was being checked.
    pub duty: Duty,
    /// The name of the case.
    pub case: &'static str,
    /// What the suite saw.
    pub finding: Finding,
}

/// What the suite saw.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Finding {
    /// The store returned a wrong result, which this describes.
    #[error("{0}")]
    Mismatch(String),
    /// The store or the harness failed or panicked, or an engine refused what the store returned.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<BoxError> for Finding {
    fn from(error: BoxError) -> Self {
        StoreError::Failed(error.into()).into()
    }
}

/// Makes a finding of any error of the crate's own.
pub(super) fn failed(error: impl Error + Send + Sync + 'static) -> Finding {
    BoxError::from(error).into()
}

/// Gives each duty one sentence, as both its documentation and its message.
macro_rules! duties {
    ($($name:ident: $sentence:literal,)*) => {
        /// Something that a map, a store or its host must do. It displays as a sentence that says what.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Duty {
            $(#[doc = concat!($sentence, ".")] $name,)*
        }

        impl fmt::Display for Duty {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => $sentence,)*
                })
            }
        }
    };
}

duties! {
    MapRows: "A snapshot has what the batches before it have put, and not what they have deleted",
    MapRanges: "`scan` and `last` go by the order of bytes, from `start` on and below `end`",
    MapLimits: "A map holds any key and value within its `limits`, and 21 MiB values of history",
    MapSnapshots: "A snapshot never changes, and holds up neither writes nor other reads",
    MapThreads: "Any thread may apply, sync and read, and sees all of a batch or none of it",
    MapTables: "A table has any name that `check_table` allows, and can be free, be deleted and, if the map offers it, be renamed",
    MapDurability: "A reopen keeps what was synced, and a crash loses only the latest whole batches",
    Transactions: "A feed on the map commits to its tables what it gives to its subscribers",
    Adoption: "A feed on the map adopts the rows that its tables have",
    CommitPath: "The host publishes what it commits, and commits nothing that the engine refuses",
    FailedCommit: "After a commit fails, the engine and the store agree on whether it happened",
    Order: "A view has every commit so far, in seqno order, and ends at the last seqno",
    EachKeyOnce: "A scan gives each key once, at its newest seqno",
    Tombstones: "A scan gives deletions and expiries, as they were committed",
    Metadata: "A change keeps its metadata",
    Collections: "A change keeps its collection, and equal keys in two are unrelated",
    Chunks: "A scan starts just above any seqno, and returns when its chunk is full",
    Limits: "Keys and values may be as short and as long as `limits` says, and seqnos use 64 bits",
    Partitions: "A write to one partition leaves the others as they are",
    FixedView: "Later writes and purges do not change a view",
    WholeTransactions: "A view has all of a transaction or none of it",
    Purge: "A purge removes only tombstones within its bound, and reports those that it has",
    SavedState: "The newest state saved for each partition is the one loaded",
    Clear: "A clear empties one partition, zeroes its seqnos, and keeps its saved state",
    Reopen: "A store holds the same after it is closed and opened again",
    Durability: "A crash loses only whole transactions that were not synced",
    Feed: "An engine on the store gives a subscriber every change",
    Apply: "A writer stores an update's changes and its high seqno",
    WriterLock: "A writer shuts out others and the host, and its thread can sync, save and view",
    Records: "A view gives the engine's records as of its moment, in key order",
    DropCollection: "A drop removes a collection's keys and tombstones from one partition",
    AtomicApply: "An update's changes, records and high seqno take effect together",
    Rewind: "A rewind goes back to a consistent point at or below its bound",
    Repair: "A repair replaces exactly its keys, and sets the records and the high seqno with them",
    Replication: "An engine on the store can be a replica, roll back, and be promoted",
}
