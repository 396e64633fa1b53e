//! Replication over Couchbase's DCP wire format.
//!
//! A [`Producer`] serves an engine's partitions to one peer, and a [`Consumer`] keeps replicas in
//! step with one producer. Neither has a socket, a thread or a clock. Pass each the bytes that
//! arrive and the time, and send the bytes that it returns:
//!
//! 1. Call `receive` with whatever has arrived, split anywhere.
//! 2. Call `poll_transmit` until it is pending, and send what it appends.
//! 3. Take its events.
//! 4. Wait for more bytes, for its waker, or for its `deadline`.
//!
//! Nothing here blocks but [`finish_move`] and [`undo_move`]: neither end calls the store, or waits
//! for it, and the engine's mutexes that they take are only ever held for a moment.
//! A [`Disconnect`] is final: close the connection.
//!
//! ```
//! # #[cfg(feature = "memory")] {
//! use std::task::{Context, Waker};
//! use std::time::Instant;
//!
//! use seqfeed::dcp::{Consumer, ConsumerConfig, Producer, ProducerConfig};
//! use seqfeed::stores::memory::MemoryStore;
//! use seqfeed::{Config, Durability, Edit, Engine, Role};
//!
//! let (here, there) = (MemoryStore::new(), MemoryStore::new());
//! let (active, _idle) = Engine::open_unthreaded(here.clone(), Config::new())?;
//! let (replica, mut work) = Engine::open_unthreaded(there.clone(), Config::new().role(Role::Replica))?;
//! here.write(&active.partition(0)?, [Edit::put(b"key", b"value")], Durability::Synced)?;
//!
//! let mut producer = Producer::new(&active, ProducerConfig::new())?;
//! let mut consumer = Consumer::connect(&replica, ConsumerConfig::new("replica"))?;
//! consumer.add_stream(0)?;
//!
//! let (mut context, mut work, mut bytes) = (Context::from_waker(Waker::noop()), work.stepper(), Vec::new());
//! while there.get(0, b"key").is_none() {
//!     let now = Instant::now();
//!     let _ = consumer.poll_transmit(&mut context, now, &mut bytes)?;
//!     producer.receive(&std::mem::take(&mut bytes), now)?;
//!     let _ = producer.poll_transmit(&mut context, now, &mut bytes)?;
//!     consumer.receive(&std::mem::take(&mut bytes), now)?;
//!     work.step(now);
//! }
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each module uses only those before it.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod wire;
#[cfg(not(feature = "internals"))]
#[allow(
    dead_code,
    unused_imports,
    unreachable_pub,
    reason = "parts of it are for tests and fuzzers"
)]
pub(crate) mod wire;

mod error;
mod features;

mod all_seqnos;
mod node_name;
mod repair_codec;
mod schema;

mod connection;

mod moves;

mod consumer;
mod producer;

pub use consumer::{Consumer, ConsumerConfig, ConsumerEvent, StreamFailure};
pub use error::{Disconnect, SetupError};
pub use features::Features;
pub use moves::{MoveError, MoveStep, finish_move, undo_move};
pub use producer::{Producer, ProducerConfig, ProducerEvent, TakeoverStep};
#[doc(inline)]
pub use schema::SchemaMismatch;
pub use wire::{FrameError, Opcode, Status, StreamEndReason};

#[cfg(feature = "net")]
pub(crate) use {
    all_seqnos::reply_all_seqnos, connection::DcpEndpoint, consumer::BetweenNodes, error::require,
    node_name::check_node_name,
};
