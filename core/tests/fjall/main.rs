//! The fjall adapter, through its public API.

#![cfg(feature = "fjall")]

#[path = "../adapters/mod.rs"]
mod adapters;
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
