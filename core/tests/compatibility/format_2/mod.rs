//! The fixtures of format 2 open whole. What these files expect of them may never change.

pub mod cluster_map;
pub mod failover;
pub mod history;
pub mod sqlite;
pub mod typed;

mod fixtures;
mod partitions;

pub use fixtures::FIXTURES;
pub use partitions::check_whole;
