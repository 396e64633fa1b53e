//! What a release has saved opens whole, and what a later one has saved is refused.
//!
//! `fixtures/N` is what `story` left in format N, and is never written again. `format_N` says what
//! it holds. `docs/compatibility.md` says how to add a format.

#![cfg(all(feature = "fjall", feature = "memory", feature = "redb"))]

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
mod story;

mod format_1;
mod newer;
mod today;
