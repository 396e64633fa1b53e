//! Replicas on redb and fjall that roll back, or fetch rows again, without a new copy.

#![cfg(feature = "redb")]

mod link;
mod node;

mod fallbacks;
mod rollbacks;
mod stale_rows;
