//! Data that an earlier release saved opens whole, and data that a later one saved is refused.
//!
//! `fixtures/N` is what `workload` left in format N, and is never written again. `format_N` says
//! what it holds. `docs/compatibility.md` says how to add a format.

#![cfg(all(feature = "cli", feature = "fjall", feature = "memory"))]

#[allow(dead_code, reason = "the adapters' tests use the rest")]
#[path = "../redb/disk.rs"]
mod disk;
#[allow(dead_code, reason = "the adapters' tests use the rest")]
#[path = "../adapters/feeds.rs"]
mod feeds;
#[allow(dead_code, reason = "the adapters' tests use the rest")]
#[path = "../adapters/link.rs"]
mod link;
#[allow(unused_imports, reason = "the engine's tests use the rest")]
#[path = "../support/mod.rs"]
mod support;

mod archive;
mod files;
mod hosts;
mod workload;

mod format_1;
mod format_2;
mod newer;
mod today;
