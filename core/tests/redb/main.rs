//! The redb adapter, through its public API.

#![cfg(feature = "redb")]

#[path = "../adapters/mod.rs"]
mod adapters;
mod disk;
mod support;

mod adoption;
mod bad_input;
mod collections;
mod crashes;
mod format;
mod metadata;
mod model;
mod replicas;
mod roles;
mod space;
mod sync_writes;
mod transactions;
