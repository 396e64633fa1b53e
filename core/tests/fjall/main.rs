//! The fjall adapter, through its public API.

#![cfg(feature = "fjall")]

#[path = "../adapters/mod.rs"]
mod adapters;
mod format_1;
mod support;

mod bad_input;
mod bypass;
mod collections;
mod group_sync;
mod model;
mod ranges;
mod replicas;
mod transactions;
