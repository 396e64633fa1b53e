//! The fjall adapter, through its public API.

#![cfg(feature = "fjall")]

#[path = "../redb/feeds.rs"]
mod feeds;
#[path = "../redb/link.rs"]
mod link;
mod support;

mod adoption;
mod bad_input;
mod collections;
#[cfg(unix)]
mod crashes;
mod format;
mod group_sync;
mod model;
mod replicas;
mod transactions;
mod unfinished_adoption;
