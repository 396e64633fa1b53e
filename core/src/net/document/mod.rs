//! Reads and writes of documents, which a server passes on to its host.

pub(super) mod codec;

use std::fmt;
use std::pin::Pin;

use crate::change::{Edit, Metadata, Op, Seqno};
use crate::durability::{Ambiguous, Requirement};
use crate::partition::{PrepareError, StageError, Unavailable};

/// The host's answer to a request, when it has one.
pub type Answer<T> = Pin<Box<dyn Future<Output = Result<T, Refusal>> + Send>>;

/// A host's documents, for a [`Server`](super::Server) to serve. A key's partition is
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

/// The name of a document.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    /// Zero for the default collection.
    pub collection: u32,
    /// Its name there, which is not empty.
    pub bytes: Vec<u8>,
}

/// A key in the default collection.
impl<T: Into<Vec<u8>>> From<T> for Key {
    fn from(bytes: T) -> Self {
        Self {
            collection: 0,
            bytes: bytes.into(),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:\"{}\"", self.collection, self.bytes.escape_ascii())
    }
}

/// What a document holds.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Content {
    /// Its value, never compressed.
    pub value: Vec<u8>,
    /// Opaque to the server. Couchbase's SDKs keep the value's format here.
    pub flags: u32,
    /// Whether its writer said that the value is JSON.
    pub is_json: bool,
}

impl Content {
    /// Plain bytes, with no flags.
    pub fn new(value: impl Into<Vec<u8>>) -> Self {
        Self {
            value: value.into(),
            flags: 0,
            is_json: false,
        }
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Content")
            .field("value_bytes", &self.value.len())
            .field("flags", &self.flags)
            .field("is_json", &self.is_json)
            .finish()
    }
}

/// A document as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Document {
    /// What it holds.
    pub content: Content,
    /// Changes with every write.
    pub cas: u64,
}

impl Document {
    /// The document that was stored as `value`, with the metadata of [`Write::edit`].
    pub fn new(value: Vec<u8>, metadata: Metadata) -> Self {
        let is_json = metadata.datatype & JSON != 0;
        Self {
            content: Content {
                value,
                flags: metadata.flags,
                is_json,
            },
            cas: metadata.cas,
        }
    }
}

const JSON: u8 = crate::dcp::wire::Datatype::JSON.bits();

/// What must be so for a write to happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// Nothing.
    Always,
    /// The document does not exist.
    Absent,
    /// It exists.
    Present,
    /// It exists, with this CAS, which is not zero.
    Cas(u64),
}

impl Condition {
    /// Judges a document by its CAS, or `None` if it does not exist.
    ///
    /// # Errors
    ///
    /// With the refusal that clients expect.
    pub fn check(self, current_cas: Option<u64>) -> Result<(), Refusal> {
        match (self, current_cas) {
            (Self::Present | Self::Cas(_), None) => Err(Refusal::NotFound),
            (Self::Absent, Some(_)) => Err(Refusal::Exists),
            (Self::Cas(wanted), Some(cas)) if wanted != cas => Err(Refusal::Exists),
            _ => Ok(()),
        }
    }
}

/// A request to write or delete a document.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Write {
    /// Which.
    pub key: Key,
    /// `None` deletes it, which it must exist for.
    pub content: Option<Content>,
    /// When.
    pub condition: Condition,
    /// Makes it a synchronous write. The wire has room for a timeout of 1 ms to 65 s; none means 30 s.
    pub durability: Option<Requirement>,
}

impl Write {
    /// Sets a document, whether or not it exists.
    pub fn set(key: impl Into<Key>, content: Content) -> Self {
        Self {
            key: key.into(),
            content: Some(content),
            condition: Condition::Always,
            durability: None,
        }
    }

    /// Deletes a document.
    pub fn delete(key: impl Into<Key>) -> Self {
        Self {
            key: key.into(),
            content: None,
            condition: Condition::Present,
            durability: None,
        }
    }

    /// The edit for a host to make, which gives the document `cas`.
    pub fn edit(&self, cas: u64) -> Edit<'_> {
        let mut metadata = Metadata {
            collection: self.key.collection,
            cas,
            ..Metadata::default()
        };
        let (op, value) = match &self.content {
            None => (Op::Delete, &[][..]),
            Some(content) => {
                (metadata.flags, metadata.datatype) =
                    (content.flags, u8::from(content.is_json) * JSON);
                (Op::Put, &content.value[..])
            }
        };
        Edit::new(op, &self.key.bytes, value).with_metadata(metadata)
    }
}

/// A write that has happened. Its uuid and seqno are what Couchbase calls a mutation token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    /// The document's new CAS.
    pub cas: u64,
    /// The partition's [branch](crate::Branch).
    pub uuid: u64,
    /// The change's seqno.
    pub seqno: Seqno,
}

/// Why a document was not read or written. Nothing has changed, unless a variant says so.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// There is no such document.
    #[error("there is no such document")]
    NotFound,
    /// The document exists, or has another CAS.
    #[error("the document exists already, or has changed since it was read")]
    Exists,
    /// The key or the value is too long.
    #[error("the key or the value is too long")]
    TooLarge,
    /// The key's partition is not active on this node.
    #[error("its partition is not active on this node")]
    NotActive,
    /// There is no such collection.
    #[error("there is no such collection")]
    UnknownCollection,
    /// The node has too much to do. Try again later.
    #[error("the node is too busy")]
    Busy,
    /// The partition has no topology that allows a majority.
    #[error("its partition has no topology that allows a majority; set one")]
    Impossible,
    /// The key has a synchronous write open. Try again later.
    #[error("the document has a durable write under way")]
    InProgress,
    /// The key's synchronous write is being committed again. Try again later.
    #[error("a durable write of the document is being committed after a restart or a promotion")]
    Recommitting,
    /// The write may or may not take effect.
    #[error("the write was not confirmed as durable, and may or may not take effect")]
    Ambiguous,
    /// The request is not valid, or the store failed, as this says. A write may have happened.
    #[error("{0}")]
    Failed(String),
}

impl From<Unavailable> for Refusal {
    fn from(cause: Unavailable) -> Self {
        match cause {
            Unavailable::Busy { .. } | Unavailable::Recovering { .. } | Unavailable::Closed => {
                Self::Busy
            }
            Unavailable::Fenced { .. } => Self::Failed(cause.to_string()),
            Unavailable::Absent { .. }
            | Unavailable::NotActive { .. }
            | Unavailable::Unconfirmed { .. } => Self::NotActive,
        }
    }
}

impl From<StageError> for Refusal {
    fn from(cause: StageError) -> Self {
        match cause {
            StageError::TooLarge(_) => Self::TooLarge,
            StageError::SyncWriteInProgress => Self::InProgress,
            StageError::CollectionDropped(_) | StageError::ReservedCollection(_) => {
                Self::UnknownCollection
            }
            StageError::SeqnoOutOfOrder { .. } => Self::Failed(cause.to_string()),
        }
    }
}

impl From<PrepareError> for Refusal {
    fn from(cause: PrepareError) -> Self {
        match cause {
            PrepareError::Unknown(_) => Self::NotActive,
            PrepareError::Unavailable(cause) => cause.into(),
            PrepareError::Stage(cause) => cause.into(),
            PrepareError::Impossible => Self::Impossible,
            PrepareError::TooMany => Self::Busy,
            PrepareError::Store(cause) => Self::Failed(cause.to_string()),
        }
    }
}

impl From<Ambiguous> for Refusal {
    fn from(_: Ambiguous) -> Self {
        Self::Ambiguous
    }
}
