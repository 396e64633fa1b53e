//! What the redb and the fjall tests both run, each on the adapter that its `support` names.

pub mod feeds;
pub mod history;
pub mod link;
pub mod model;

mod adoption;
pub mod bad_input;
pub mod bypass;
mod collections;
mod damage;
#[cfg(unix)]
mod kills;
mod metadata;
pub mod migration;
mod partition_rules;
pub mod replicas;
mod roles;
mod space;
mod subscribers;
mod sync_transactions;
mod sync_writes;
mod unfinished_adoption;
mod versions;
