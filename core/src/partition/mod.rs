//! Partitions: transactions, the durable watermark, roles, and the engine's own writes.

mod collections;
mod discarded;
mod engine_write;
mod epoch;
mod error;
mod handle;
mod info;
mod inherited;
mod lifecycle;
mod names;
mod prepares;
pub(crate) mod replica;
mod replication;
mod replication_state;
mod report;
mod roles;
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
pub(crate) use lifecycle::LoadError;
pub(crate) use names::NameClaim;
pub use prepares::Prepares;
pub(crate) use replication::ConsumerRefused;
pub(crate) use roles::{Decision, StreamAction};
pub(crate) use table::{Listener, PartitionTable};
pub use transaction::{Durability, Transaction};
pub(crate) use writer_thread::WriterThread;
