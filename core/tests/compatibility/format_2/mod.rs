//! What the workloads leave in format 2.

pub mod cluster_map;
pub mod failover;
pub mod history;
pub mod sqlite;
pub mod typed;

mod partitions;

pub use partitions::{TRANSACTION, check_whole};
