//! Reads and writes of documents, which a server passes on to its host (the program that links the
//! engine). `client_side` and `server_side` hold the two ends' encodings of the same requests.

// Each module uses only those before it.
mod refusal;

mod values;

pub(super) mod client_side;
pub(super) mod server_side;

pub use refusal::Refusal;
pub use values::{Condition, Content, Document, Key, Write, Written};

use std::pin::Pin;

/// The future of a host's answer to a read or a write.
pub type Answer<T> = Pin<Box<dyn Future<Output = Result<T, Refusal>> + Send>>;

/// A host's documents, for a [`Server`](crate::net::Server) to serve. A key's partition is
/// what [`Engine::partition_of`](crate::Engine::partition_of) gives.
///
/// Both methods are called on the runtime, and must not block. Many requests can be under way, and
/// must take effect in the order of the calls, even if their answers are dropped.
pub trait Documents: Send + Sync + 'static {
    /// Reads a document.
    fn get(&self, key: Key) -> Answer<Document>;

    /// Writes or deletes a document.
    fn write(&self, write: Write) -> Answer<Written>;
}
