//! A store that keeps everything in memory: for tests, caches, and as an example.
//!
//! ```
//! use seqfeed::stores::memory::MemoryStore;
//! use seqfeed::{Config, Durability, Edit, Engine, Event, Request};
//!
//! let store = MemoryStore::new();
//! let engine = Engine::open(store.clone(), Config::new())?;
//! store.write(&engine.partition(0)?, [Edit::put(b"a", b"1")], Durability::Synced)?;
//!
//! let mut feed = engine.subscribe(Request::from_start())?;
//! let Some(Event::Batch(batch)) = feed.recv()? else { panic!("a change was written") };
//! assert_eq!(batch.changes().next().unwrap().value(), b"1");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each module uses only those before it.
mod data;

mod partition;

mod store;

pub use store::{MemoryStore, WriteError};
