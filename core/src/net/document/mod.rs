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
/// The methods are called on the runtime, and must not block. Many reads and writes can be under way,
/// and must take effect in the order of the calls, even if their answers are dropped.
pub trait Documents: Send + Sync + 'static {
    /// Reads a document.
    fn get(&self, key: Key) -> Answer<Document>;

    /// Writes or deletes a document.
    fn write(&self, write: Write) -> Answer<Written>;

    /// Adds a collection to each active partition that lacks one of this name. The name is a
    /// client's, and has not been checked. Only a server that
    /// [allows control](crate::net::ServerConfig::allow_control) calls this. By default it is refused.
    fn create_collection(&self, _name: String) -> Answer<()> {
        fixed_collections()
    }

    /// Drops a collection from each active partition that has yet to drop it. Only a server that
    /// allows control calls this. By default it is refused.
    fn drop_collection(&self, _id: u32) -> Answer<()> {
        fixed_collections()
    }
}

fn fixed_collections() -> Answer<()> {
    let reason = "the server's host does not let clients create or drop collections";
    Box::pin(std::future::ready(Err(Refusal::Failed(reason.to_owned()))))
}
