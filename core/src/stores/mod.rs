//! The stores that come with the crate, each behind the feature of its name, and a conformance
//! suite for your own [`Store`](crate::Store), behind the feature `testing`.

pub mod map;

#[cfg(feature = "testing")]
pub mod conformance;
#[cfg(feature = "fjall")]
pub mod fjall;
#[cfg(feature = "memory")]
pub mod memory;
#[cfg(feature = "redb")]
pub mod redb;
