//! Stores that come with the crate, each behind the feature of its name.

#[cfg(feature = "memory")]
pub mod memory;
#[cfg(feature = "redb")]
pub mod redb;
