//! Partitions: transactions, the durable watermark, roles, and the engine's own writes.

mod board;
mod collections;
mod discarded;
mod epoch;
mod error;
mod handle;
mod info;
mod inherited;
mod keeper;
mod lifecycle;
mod names;
mod posting;
mod prepares;
pub(crate) mod replica;
mod report;
mod roles;
mod session;
mod table;
mod transaction;

pub use discarded::Discarded;
pub(crate) use epoch::{Epoch, Status, Visibility};
pub use error::{
    AdminError, CollectionError, PrepareError, StageError, Unavailable, UnknownPartition,
};
pub use handle::{Partition, SyncPoint};
pub use info::PartitionInfo;
pub(crate) use keeper::Keeper;
pub(crate) use lifecycle::LoadError;
pub(crate) use names::NameClaim;
pub(crate) use posting::FeedRefused;
pub use prepares::Prepares;
pub(crate) use roles::{Decision, Feeder};
pub(crate) use table::{Listener, PartitionTable};
pub use transaction::{Durability, Transaction};
