//! Tests that the conformance suite passes a correct map or store, and names the duty that a flaw
//! breaks. The benchmarks for hosts run on the same map and store.
//!
//! The redb and fjall maps are private, so their adapters' unit tests run it on them.

#![cfg(all(feature = "testing", feature = "memory"))]

mod flawed;
mod flawed_map;

#[cfg(feature = "bench")]
mod bench;
mod memory;
mod wrong_maps;
mod wrong_stores;
