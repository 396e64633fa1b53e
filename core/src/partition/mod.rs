//! Partitions: transactions, the durable watermark, roles, and the engine's own writes.

mod board;
mod collections;
mod epoch;
mod error;
mod handle;
mod info;
mod inherited;
mod keeper;
mod lifecycle;
mod posting;
mod prepares;
pub(crate) mod replica;
mod roles;
mod session;
mod standing;
mod table;
mod transaction;

pub(crate) use epoch::{Epoch, Status, Visibility};
pub use error::{
    AdminError, CollectionError, PrepareError, StageError, Unavailable, UnknownPartition,
};
pub use handle::{Partition, SyncPoint};
pub use info::PartitionInfo;
pub(crate) use keeper::Keeper;
pub(crate) use lifecycle::LoadError;
pub(crate) use posting::FeedRefused;
pub use prepares::Prepares;
pub(crate) use roles::Appointment;
pub use standing::Role;
pub(crate) use table::{Listener, PartitionTable};
pub use transaction::{Durability, Transaction};
