//! The hosts that have fixtures.

mod host;

mod memory_map;
mod on_fjall;
mod on_redb;
mod own;

pub use host::{Host, NOTES, ORDERS, PARTITIONS, Table, USERS, config, only};
pub use memory_map::MemoryMap;
pub use on_fjall::OnFjall;
pub use on_redb::OnRedb;
pub use own::{OwnStore, restore, saved_by};
