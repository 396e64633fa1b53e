//! Reads and writes of documents, which a server passes on to its host.

// Each module uses only those before it.
mod refusal;

mod values;

pub(super) mod client_side;
pub(super) mod server_side;

pub use refusal::Refusal;
pub use values::{Condition, Content, Document, Key, Write, Written};

use std::pin::Pin;

/// The host's answer to a request, when it has one.
pub type Answer<T> = Pin<Box<dyn Future<Output = Result<T, Refusal>> + Send>>;

/// A host's documents, for a [`Server`](crate::net::Server) to serve. A key's partition is
/// [`partition_of`](crate::partition_of) it.
///
/// Both methods are called on the runtime, and must not block. Many requests can be under way, and
/// must take effect in the order of the calls, even if their answers are dropped.
pub trait Documents: Send + Sync + 'static {
    /// Reads a document.
    fn get(&self, key: Key) -> Answer<Document>;

    /// Writes or deletes one.
    fn write(&self, write: Write) -> Answer<Written>;
}
