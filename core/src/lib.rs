//! A change feed for storage engines, with the semantics of Couchbase's DCP.
//!
//! **A subscriber never silently misses a change, and never holds up a writer.**
//!
//! A host implements [`Store`], or takes one from [`stores`], and opens an [`Engine`] on it. It
//! wraps each of its commits in a [`Transaction`]. A [`Subscription`] gets the changes from memory
//! while it keeps up, and from the store when it does not, and can resume from any [`Position`].
//! `dcp` keeps other engines in step, and moves partitions between them.
//!
//! ```
//! # #[cfg(feature = "memory")] {
//! use seqfeed::stores::memory::MemoryStore;
//! use seqfeed::{Config, Durability, Edit, Engine, Request};
//!
//! let store = MemoryStore::new();
//! let engine = Engine::open(store.clone(), Config::new())?;
//! let partition = engine.partition(0)?;
//! store.write(&partition, [Edit::put(b"key", b"value")], Durability::Synced)?;
//!
//! let mut feed = engine.subscribe(Request::from_start().until_now())?;
//! for batch in feed.batches() {
//!     batch?.changes().for_each(|change| println!("{change:?}"));
//! }
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Blocking
//!
//! A function blocks, or takes a lock, only if its documentation or its type's says so.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `dcp` (default) | `dcp`: replicas, and moves of partitions. A local feed does not need it. |
//! | `memory` (default) | `stores::memory`, a store that keeps everything in memory |
//! | `redb`, `fjall`, `sqlite` | `stores::redb`, `stores::fjall` and `stores::sqlite`, feeds over those databases |
//! | `testing` | `stores::conformance`, checks for your own map or [`Store`] |
//! | `bench` | `stores::bench`, criterion benchmarks of your own map or [`Store`] |
//! | `net` | `net`: serving, following and subscribing over TCP and TLS, on tokio |
//! | `etcd` | `net::EtcdConfig`: nodes that fail over and balance by themselves |
//! | `capi` | The C interface |
//! | `cli` | The `seqfeed` command |
//!
//! `RUSTFLAGS="--cfg seqfeed_loom"` builds the crate on loom, and adds `stores::loom` for your tests.
//!
//! The default brings no async runtime, no allocator and no socket. The oldest Rust that builds it
//! is 1.90.

#![warn(
    missing_docs,
    unnameable_types,
    unreachable_pub,
    clippy::missing_errors_doc
)]
// Only `dcp` drives the code that keeps a replica in step, which lives with the partitions.
#![cfg_attr(not(feature = "dcp"), allow(dead_code, unused_imports))]

// Each module uses only those before it. The blank lines keep rustfmt from sorting them.
mod debug;
mod sync;

mod change;

mod encoding;

mod history;

mod log;

mod ready;

mod store_api;

mod engine_records;

mod durability;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod cluster;
#[cfg(not(feature = "internals"))]
#[allow(
    dead_code,
    unused_imports,
    unnameable_types,
    unreachable_pub,
    reason = "parts of it are for tests and fuzzers"
)]
mod cluster;

mod partition;

mod backfill;

mod notice;

mod batch;
mod event;
mod stream;
mod subscription;

mod engine;

#[cfg(feature = "dcp")]
pub mod dcp;

#[cfg(feature = "net")]
pub mod net;

pub mod stores;

#[cfg(feature = "capi")]
mod capi;

pub use batch::{Batch, Changes, Versions};
pub use change::{
    Change, CollectionChange, DurabilityLevel, Edit, MAX_KEY_BYTES, MAX_PARTITIONS,
    MAX_VALUE_BYTES, Metadata, OldValue, Op, PartitionId, Seqno, TooLarge, Version, partition_of,
};
#[doc(inline)]
pub use cluster::{Role, RoleError};
pub use durability::{Ambiguous, Requirement, SyncWrite, Topology, TopologyError};
pub use encoding::DecodeError;
pub use engine::{Background, Config, ConfigError, Engine, OpenError, Stats, Stepper};
pub use event::{EndReason, Event, MissingVersions, RecvError, Rollback, StreamEnd};
pub use history::{Branch, Position, Positions};
pub use partition::{
    AdminError, CollectionError, Discarded, Durability, Partition, PartitionInfo, PrepareError,
    Prepares, StageError, SyncPoint, Transaction, Unavailable, UnknownPartition,
};
pub use partition::{
    MAX_SUBSCRIBER_NAME_BYTES, MAX_SUBSCRIBERS, Saving, SubscriberError, SubscriberInfo,
};
pub use store_api::{
    BoxError, Chunk, Limits, Maintenance, Scanned, Store, StoreCollection, StoreError, Update,
    View, Writer,
};
#[doc(hidden)]
pub use store_api::{KeptHistory, ScannedVersions, VersionChunk};
pub use subscription::{
    BatchStream, Batches, RecvTimeoutError, Request, ResumeError, SubscribeError, Subscription,
    TryRecvError,
};

/// Runs the README's example.
#[cfg(all(doctest, feature = "redb"))]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
