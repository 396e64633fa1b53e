//! Partitions: the host's transactions, the durable watermark, roles, and the engine's own writes.
//!
//! [`PartitionTable`] holds what all threads share. The host writes through `handle` and
//! `transaction`, which never call the store. Whatever does call the store is a plain function of
//! the table and the store: in `lifecycle`, `roles`, `replica`, `resolve` and `collections`. Those
//! run on the thread that called [`Engine`](crate::Engine), or on the writer thread.
//!
//! # Lock order
//!
//! 1. The engine's write lock, `PartitionTable::write_lock`. It orders the engine's own writes and
//!    its changes to whole partitions, and is held across calls to the store.
//! 2. The host's write lock, which `Store::writer` takes.
//! 3. A partition's lease: the sole right to append to its log. Taking it never blocks.
//! 4. The named subscribers, and then a partition's `ReplicationState`. Neither is held across a call
//!    to the store.
//!
//! The job queue, the name registry and the discard handler each have a mutex, under which none of
//! these is taken. The host's transactions take only 2 and 3, and reading a batch takes none. A
//! transaction on a map takes 1 too, so that it can be committed synchronously.

pub(crate) mod collections;
mod discarded;
mod engine_write;
mod epoch;
mod error;
mod handle;
mod info;
pub(crate) mod lifecycle;
mod listeners;
mod names;
mod ordered_keys;
mod prepares;
mod reload;
pub(crate) mod repair;
pub(crate) mod replica;
mod replication;
mod report;
pub(crate) mod resolve;
pub(crate) mod roles;
mod schema;
pub(crate) mod subscribers;
mod table;
mod transaction;
mod writer_thread;

pub use discarded::Discarded;
pub(crate) use epoch::{Epoch, EpochStatus, Visibility};
pub use error::{
    AdminError, CollectionError, PrepareError, StageError, Unavailable, UnknownPartition,
};
pub use handle::{Partition, SyncPoint};
pub use info::PartitionInfo;
pub(crate) use listeners::Listener;
pub(crate) use names::NameClaim;
pub(crate) use ordered_keys::KeyOrder;
#[cfg(feature = "redb")]
pub(crate) use ordered_keys::OrderedKeys;
pub(crate) use prepares::EngineLock;
pub use prepares::Prepares;
pub(crate) use replication::ConsumerRefused;
pub(crate) use roles::{ConsumerAction, StateChange};
pub use schema::PartitionRule;
pub(crate) use schema::{BYTE_TYPES, Partitioner, Schema, TableTypes};
pub use subscribers::{MAX_SUBSCRIBERS, Saving, SubscriberError, SubscriberInfo};
pub(crate) use table::PartitionTable;
pub use transaction::{Durability, Transaction};
pub(crate) use writer_thread::WriterThread;
