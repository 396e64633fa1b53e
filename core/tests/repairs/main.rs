//! Replicas on redb and fjall that roll back, or fetch rows again, without a new copy.

#![cfg(all(feature = "redb", feature = "memory"))]

mod link;
mod node;
mod watched_store;

mod fallbacks;
mod lifecycle;
mod rollbacks;
mod stale_rows;
