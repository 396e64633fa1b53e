//! The stores that come with the crate, each behind the feature of its name. For your own
//! [`Map`](map::Map) or [`Store`](crate::Store) there are a conformance suite, behind the feature
//! `testing`, and benchmarks, behind `bench`.

pub mod map;

#[cfg(feature = "bench")]
pub mod bench;
#[cfg(feature = "testing")]
pub mod conformance;
#[cfg(feature = "fjall")]
pub mod fjall;
#[cfg(seqfeed_loom)]
pub mod loom;
#[cfg(feature = "memory")]
pub mod memory;
#[cfg(feature = "redb")]
pub mod redb;
#[cfg(feature = "sqlite")]
pub mod sqlite;
