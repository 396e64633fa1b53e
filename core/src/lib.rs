//! A change feed for storage engines.
//!
//! A search index, a cache or a replica must follow every write to a database, and must carry on
//! from the right place after either side restarts. seqfeed gives a store an ordered stream of its
//! changes for such readers. **A subscriber never silently misses a change, and never holds up a
//! writer.** One that keeps up reads from memory. One that falls behind is caught up from the
//! store, where it gets the newest version of each key that has changed.
//!
//! The design and the wire format are those of DCP, the Database Change Protocol of the Couchbase
//! database. You need to know neither to use this crate.
//!
//! # The ideas
//!
//! - The *host* is your program. It owns a [`Store`], which holds the data, and opens an [`Engine`]
//!   on it, which runs the feed.
//! - The keys are divided among one or more [partitions](Partition). Changes are ordered, and
//!   transactions are atomic, within a partition.
//! - Each [`Change`] puts or deletes one key, and has a sequence number in its partition: its
//!   [`Seqno`].
//! - A [`Subscription`] delivers the changes in [batches](Batch). A [`Request`] says where it
//!   starts.
//! - Each batch has a [`Position`]. A subscriber saves that, and resumes from it later.
//! - If a crash or a failover has lost changes that a subscriber got, it is sent a [`Rollback`].
//!
//! # A first feed
//!
//! These examples use the store in memory. Subscribing is the same on every other.
//!
//! ```
//! # #[cfg(feature = "memory")] {
//! use seqfeed::stores::memory::MemoryStore;
//! use seqfeed::{Config, Durability, Edit, Engine, Request};
//!
//! let store = MemoryStore::new();
//! let engine = Engine::open(store.clone(), Config::new())?;
//! let partition = engine.partition(0)?;
//! let edits = [Edit::put(b"tea", b"2"), Edit::put(b"milk", b"1")];
//! store.write(&partition, edits, Durability::Synced)?;
//!
//! // Without `until_now`, the loop would go on to wait for later changes.
//! let mut feed = engine.subscribe(Request::from_start().until_now())?;
//! let mut keys = Vec::new();
//! for batch in feed.batches() {
//!     for change in batch?.changes() {
//!         keys.push(String::from_utf8(change.key().to_vec())?);
//!     }
//! }
//! assert_eq!(keys, ["tea", "milk"]);
//! # }
//! # Ok::<(), seqfeed::BoxError>(())
//! ```
//!
//! # Resuming
//!
//! A subscriber has one position for each partition, and keeps them in [`Positions`]. Save those in
//! the same transaction as whatever you did with the batch, so that a crash can neither skip a
//! batch nor apply one twice. Or [give the subscriber a name](Engine::subscribe_as), and the engine
//! keeps its positions.
//!
//! ```
//! # #[cfg(feature = "memory")] {
//! use seqfeed::{Config, Durability, Edit, Engine, Positions, Request};
//!
//! # let store = seqfeed::stores::memory::MemoryStore::new();
//! # let engine = Engine::open(store.clone(), Config::new())?;
//! # let partition = engine.partition(0)?;
//! store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
//!
//! let mut positions = Positions::new();
//! let mut saved = positions.to_bytes();
//! for batch in engine.subscribe(Request::from_start().until_now())?.batches() {
//!     let batch = batch?;
//!     // Apply the batch's changes here, and store `saved` with their effects.
//!     positions.set(batch.position().clone());
//!     saved = positions.to_bytes();
//! }
//!
//! // The host restarts, and writes again.
//! drop(engine);
//! let engine = Engine::open(store.clone(), Config::new())?;
//! store.write(&engine.partition(0)?, [Edit::put(b"milk", b"1")], Durability::Synced)?;
//!
//! let request = Request::from_positions(Positions::from_bytes(&saved)?).until_now();
//! let mut keys = Vec::new();
//! for batch in engine.subscribe(request)?.batches() {
//!     keys.extend(batch?.changes().map(|change| change.key().to_vec()));
//! }
//! assert_eq!(keys, [b"milk"]);
//! # }
//! # Ok::<(), seqfeed::BoxError>(())
//! ```
//!
//! # Handling a rollback
//!
//! A saved position can be ahead of the store: the store was restored from a backup, or a replica
//! that lacked the last writes has taken over. It can also be so old that the store no longer
//! remembers the deletions that followed it. Either way the subscriber gets an [`Event::Rollback`],
//! and no more changes until it has answered. The answer that is always right is to forget all that
//! came from that partition, and start it over. [`Rollback`] shows how to keep more.
//!
//! [`batches`](Subscription::batches) ends with an error at a rollback, so a subscriber that
//! resumes reads [events](Event) instead.
//!
//! ```
//! # #[cfg(feature = "memory")] {
//! use std::collections::BTreeMap;
//!
//! use seqfeed::{BoxError, Config, Durability, Edit, Engine, Event, Op, Positions, Request};
//!
//! # let store = seqfeed::stores::memory::MemoryStore::new();
//! # let engine = Engine::open(store.clone(), Config::new())?;
//! # let partition = engine.partition(0)?;
//! /// Brings `cache`, a copy of the only partition, up to date. Returns its new positions.
//! fn refresh(
//!     engine: &Engine,
//!     cache: &mut BTreeMap<Vec<u8>, Vec<u8>>,
//!     saved: Positions,
//! ) -> Result<Positions, BoxError> {
//!     let mut feed = engine.subscribe(Request::from_positions(saved).until_now())?;
//!     while let Some(event) = feed.recv()? {
//!         match event {
//!             Event::Batch(batch) => {
//!                 for change in batch.changes() {
//!                     match change.op() {
//!                         Op::Put => cache.insert(change.key().into(), change.value().into()),
//!                         _ => cache.remove(change.key()),
//!                     };
//!                 }
//!             }
//!             Event::Rollback(rollback) => {
//!                 cache.clear();
//!                 feed.resume(rollback.start_over())?;
//!             }
//!             // If an event that matters is ignored, the next `recv` fails.
//!             _ => {}
//!         }
//!     }
//!     Ok(feed.positions())
//! }
//!
//! store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
//! let backup = store.after_crash(); // This is a copy of all that has been synced.
//! store.write(&partition, [Edit::put(b"milk", b"1")], Durability::Synced)?;
//!
//! let mut cache = BTreeMap::new();
//! let saved = refresh(&engine, &mut cache, Positions::new())?;
//! assert_eq!(cache.len(), 2);
//!
//! // The backup has no milk, so the cache must lose it too.
//! let restored = Engine::open(backup, Config::new())?;
//! refresh(&restored, &mut cache, saved)?;
//! assert_eq!(Vec::from_iter(cache.keys()), [b"tea"]);
//! # }
//! # Ok::<(), seqfeed::BoxError>(())
//! ```
//!
//! # Where to go next
//!
//! | To | See | Feature |
//! |---|---|---|
//! | Feed a redb, fjall or SQLite database | `stores::redb`, `stores::fjall` and `stores::sqlite`, in [`stores`] | `redb`, `fjall`, `sqlite` |
//! | Feed any other key-value store | [`stores::map`] | |
//! | Feed a store that keeps its own index by seqno | [`Store`] and [`Transaction`] | |
//! | Try things out on a store in memory | `stores::memory` | `memory` (default) |
//! | Check your own map or store | `stores::conformance` | `testing` |
//! | Benchmark it | `stores::bench` | `bench` |
//! | Filter a feed, or get every version and old value | [`Request`] | |
//! | Subscribe or replicate over TCP and TLS, on tokio | `net` | `net` |
//! | Replicate over a transport of your own | `dcp` | `dcp` (default) |
//! | Confirm a write only once a majority has it | [`SyncWrite`] and [`Topology`] | |
//! | Have nodes fail over and balance by themselves | `net::EtcdConfig` | `etcd` |
//! | Use the feed from C or C++ | `include/seqfeed.h` | `capi` |
//! | Run nodes and tools with no code | The `seqfeed` command | `cli` |
//!
//! `RUSTFLAGS="--cfg seqfeed_loom"` builds the crate on loom, and adds `stores::loom`, which checks
//! your commit path for races. The repository's `docs` folder has the manual.
//!
//! The default features bring no async runtime, no allocator and no socket. The oldest Rust that
//! builds the crate is 1.90.
//!
//! # Blocking
//!
//! A function blocks, or takes a lock, only if its documentation or its type's says so.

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
pub use partition::{MAX_SUBSCRIBERS, Saving, SubscriberError, SubscriberInfo};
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
