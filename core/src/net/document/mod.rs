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
///
/// # Examples
///
/// This host has one partition in memory, and so can answer at once. One on a disk would pass each
/// request to a thread of its own. It keeps no CAS and no flags.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
/// # #[cfg(feature = "memory")] {
/// use std::future::ready;
///
/// use seqfeed::net::{Answer, Document, Documents, Key, Refusal, Write, Written};
/// use seqfeed::net::{ClusterClient, Condition, Content, RoutingConfig, Server, ServerConfig};
/// use seqfeed::stores::memory::MemoryStore;
/// use seqfeed::{Config, Durability, Engine, Metadata, Partition, Seqno};
///
/// struct Host(MemoryStore, Partition);
///
/// impl Documents for Host {
///     fn get(&self, key: Key) -> Answer<Document> {
///         let value = match key.collection {
///             0 => self.0.get(0, &key.bytes).ok_or(Refusal::NotFound),
///             _ => Err(Refusal::UnknownCollection),
///         };
///         Box::pin(ready(value.map(|value| Document::new(value, Metadata::default()))))
///     }
///
///     fn write(&self, write: Write) -> Answer<Written> {
///         if write.condition != Condition::Always || write.durability.is_some() {
///             return Box::pin(ready(Err(Refusal::Failed("only plain writes are taken".into()))));
///         }
///         let outcome = match self.0.write(&self.1, [write.edit(0)], Durability::Synced) {
///             Ok(seqno) => Ok(Written::new(0, seqno, self.1.info().failover_log[0].uuid)),
///             Err(error) => Err(Refusal::Failed(error.to_string())),
///         };
///         Box::pin(ready(outcome))
///     }
/// }
///
/// let store = MemoryStore::new();
/// let engine = Engine::open(store.clone(), Config::new())?;
/// let config = ServerConfig::new("a").documents(Host(store, engine.partition(0)?));
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// let address = listener.local_addr()?.to_string();
/// tokio::spawn(Server::new(&engine, config)?.serve(listener));
///
/// let mut client = ClusterClient::connect(&RoutingConfig::new([address])).await?;
/// assert_eq!(client.write(&Write::set("tea", Content::new("2"))).await?.seqno, Seqno(1));
/// assert_eq!(client.get(&"tea".into()).await?.unwrap().content.value, b"2");
/// assert_eq!(client.get(&"milk".into()).await?, None);
/// # }
/// # Ok(()) }
/// ```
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
