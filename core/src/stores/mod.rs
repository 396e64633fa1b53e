//! Stores that come with the crate, each behind the feature of its name, and checks for your own.

#[cfg(feature = "testing")]
pub mod conformance;
#[cfg(feature = "memory")]
pub mod memory;
#[cfg(feature = "redb")]
pub mod redb;
