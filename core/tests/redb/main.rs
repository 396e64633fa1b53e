//! The redb adapter, through its public API.

#![cfg(feature = "redb")]

#[path = "../adapters/mod.rs"]
mod adapters;
mod disk;
mod format_1;
mod support;

mod bad_input;
mod bypass;
mod crashes;
mod equal_keys;
mod model;
mod replicas;
mod space;
mod stepped_compaction;
mod transactions;
mod typed;
mod typed_replicas;
