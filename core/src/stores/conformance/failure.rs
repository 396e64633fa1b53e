//! What the conformance suite returns when a store fails it: the duty, the case, and what was seen.

use std::fmt;

use crate::store_api::{BoxError, StoreError, with_causes};

/// A store did not do its duty. The message includes the finding and all of its causes.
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

/// Gives each duty one sentence, as both its documentation and its message.
macro_rules! duties {
    ($($name:ident: $sentence:literal,)*) => {
        /// Something that a store must do. It displays as a sentence that says what.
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
    Order: "A view has every commit so far, in seqno order, and ends at the last seqno",
    EachKeyOnce: "A scan gives each key once, at its newest seqno",
    Tombstones: "A scan gives deletions and expiries, as they were committed",
    Metadata: "A change keeps its metadata",
    Collections: "A change keeps its collection, and equal keys in two are unrelated",
    Chunks: "A scan starts just above any seqno, and returns when its chunk is full",
    Limits: "Keys and values may be empty or at their limits, and seqnos use 64 bits",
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
    WriterLock: "There is one writer at a time, whose thread can still sync, save and view",
    Records: "A view gives the engine's records as of its moment, in key order",
    DropCollection: "A drop removes a collection's keys and tombstones from one partition",
    AtomicApply: "An update's changes, records and high seqno take effect together",
    Rewind: "A rewind goes back to a consistent point at or below its bound",
    Repair: "A repair replaces exactly its keys, and sets the records and the high seqno with them",
    Replication: "An engine on the store can be a replica, roll back, and be promoted",
}
