//! The redb adapter, through its public API.

#![cfg(feature = "redb")]

mod disk;
mod feeds;
mod link;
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
mod unfinished_adoption;
