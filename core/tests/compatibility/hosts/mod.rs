//! The three hosts that have fixtures. The workload leaves the same feed in each.

mod host;

mod on_fjall;
mod on_redb;
mod own;

pub use host::{Host, NOTES, ORDERS, PARTITIONS, Table, USERS, config, only};
pub use on_fjall::OnFjall;
pub use on_redb::OnRedb;
pub use own::{OwnStore, restore, saved_by};
