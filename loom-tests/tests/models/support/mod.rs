//! What the models share: a way to race roles, a host with a tiny store, and a checking reader.

mod host;
mod race;
mod reader;
mod store;

pub use host::{CHUNK_BYTES, Host, SEGMENT_BYTES, SMALL_BYTES, config};
pub use race::{Bound, Race, model};
pub use reader::Reader;
pub use store::TinyStore;
