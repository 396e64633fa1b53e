//! Tests of the embedded engine, through its public API.

#![cfg(feature = "memory")]

#[path = "../support/mod.rs"]
mod support;

mod announcements;
mod api;
mod backfill;
mod bad_input;
mod durability;
mod errors;
mod failover;
mod faulty_stores;
mod hosts;
mod known_faults;
mod memory;
mod model;
mod obvious_loops;
mod partitions;
mod purge;
mod reading;
mod recovery;
mod subscribers;
mod threads;
mod transactions;
mod versions;
