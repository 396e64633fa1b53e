//! What the models share: a way to race roles, a host with a tiny store, a map, a checking reader, and
//! the far ends of DCP connections.

mod downstream;
mod host;
mod map;
mod race;
mod reader;
mod store;
mod task;
mod upstream;
mod wire;

pub use downstream::{Downstream, WITH_A_REPLICA};
pub use host::{CHUNK_BYTES, Host, SEGMENT_BYTES, SMALL_BYTES, config, work_until_idle};
pub use map::TinyMap;
pub use race::{Bound, Roles, model};
pub use reader::Reader;
pub use seqfeed_loom::stores::loom::Race;
pub use store::{Row, TinyStore};
pub use task::block_on;
pub use upstream::Upstream;
pub use wire::Message;
