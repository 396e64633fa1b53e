//! The transport, between engines in this process, on loopback.

#![cfg(all(feature = "net", feature = "memory"))]

#[path = "../support/causes.rs"]
mod causes;
mod coordinated;
mod raw;
mod support;
mod wire;

mod buffers;
mod errors;
mod following;
mod formats;
mod limits;
mod login;
mod moving;
mod nodes;
mod partition_rules;
mod privacy;
mod queries;
mod rest;
mod routed_feeds;
mod routed_names;
mod routed_writes;
mod silence;
mod subscribers;
mod subscribing;
mod syncs;
#[cfg(feature = "redb")]
mod versions;
