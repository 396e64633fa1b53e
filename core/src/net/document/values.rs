//! The keys, documents and writes that a `Client` sends, and that a host's `Documents` receives. A
//! CAS (compare-and-swap value) is a number that changes with every write of a document.

use super::refusal::Refusal;
use crate::change::{Edit, MAX_VALUE_BYTES, Metadata, Op, Seqno};
use crate::dcp::wire::{Datatype, Frame, ValueError, decompress};
use crate::debug::debug_fields;
use crate::durability::Requirement;

/// The id of our own framing info for [`Write::plain_without_topology`], which has no data. It is
/// far above Couchbase's ids, and a server refuses an id that it does not know.
pub(super) const PLAIN_WITHOUT_TOPOLOGY: u16 = 0xf0;
/// Our framing info for a key that is too long for a frame with framing infos. Its data is the
/// length of the key, as two bytes, and the key stands at the start of the value.
pub(super) const LONG_KEY: u16 = PLAIN_WITHOUT_TOPOLOGY + 1;

/// The name of a document. No method blocks.
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Key {
    /// Zero for the default collection.
    pub collection: u32,
    /// The document's name in the collection, which is not empty.
    pub bytes: Vec<u8>,
}

impl Key {
    /// A key in `collection`. For the default one, [`from`](From) will do.
    pub fn new(collection: u32, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            collection,
            bytes: bytes.into(),
        }
    }
}

/// A key in the default collection.
impl<T: Into<Vec<u8>>> From<T> for Key {
    fn from(bytes: T) -> Self {
        Self::new(0, bytes)
    }
}

debug_fields!(Key {
    collection,
    bytes: Escaped
});

/// What a document holds. No method blocks.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Content {
    /// The value, which is never compressed.
    pub value: Vec<u8>,
    /// Opaque to the server. Couchbase's SDKs keep the value's format here.
    pub flags: u32,
    /// Whether the writer marked the value as JSON.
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

    pub(super) fn datatype(&self) -> Datatype {
        match self.is_json {
            true => Datatype::JSON,
            false => Datatype::empty(),
        }
    }

    /// Returns the content of a frame, decompressed.
    pub(super) fn of(frame: &Frame<'_>, flags: u32) -> Result<Self, ValueError> {
        let mut value = Vec::new();
        if frame.datatype.contains(Datatype::SNAPPY) {
            decompress(frame.value, MAX_VALUE_BYTES, &mut value)?;
        } else {
            value.extend_from_slice(frame.value);
        }
        let is_json = frame.datatype.contains(Datatype::JSON);
        Ok(Self {
            value,
            flags,
            is_json,
        })
    }
}

debug_fields!(Content {
    value: Hidden,
    flags,
    is_json
});

/// A document as it was read. No method blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Document {
    /// The value and its flags.
    pub content: Content,
    /// The CAS, which changes with every write.
    pub cas: u64,
}

impl Document {
    /// The document that was stored as `value`, with the metadata of [`Write::edit`].
    pub fn new(value: Vec<u8>, metadata: Metadata) -> Self {
        let is_json = Datatype::from_bits_retain(metadata.datatype).contains(Datatype::JSON);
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

/// What must hold for a write to happen. No method blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// The write has no condition.
    Always,
    /// The document does not exist.
    Absent,
    /// The document exists.
    Present,
    /// The document exists with this CAS, which is not zero.
    Cas(u64),
}

impl Condition {
    /// Checks the condition against a document's CAS, which is `None` if it does not exist.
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

/// A request to write or delete a document. No method blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Write {
    /// The document to write.
    pub key: Key,
    /// The new content. `None` deletes the document, which must exist.
    pub content: Option<Content>,
    /// What must hold for the write to happen.
    pub condition: Condition,
    /// Makes it a synchronous write. The wire has room for a timeout of 1 ms to 65 s; none means 30 s.
    pub durability: Option<Requirement>,
    /// Makes it a plain write after all, if its partition has no topology when the server gets it.
    /// The server decides this, so a host's [`Documents`](super::Documents) never sees it set.
    pub plain_without_topology: bool,
}

impl Write {
    /// Sets a document, whether or not it exists.
    pub fn set(key: impl Into<Key>, content: Content) -> Self {
        Self {
            key: key.into(),
            content: Some(content),
            condition: Condition::Always,
            durability: None,
            plain_without_topology: false,
        }
    }

    /// Deletes a document.
    pub fn delete(key: impl Into<Key>) -> Self {
        Self {
            key: key.into(),
            content: None,
            condition: Condition::Present,
            durability: None,
            plain_without_topology: false,
        }
    }

    /// Returns the edit for a host to make, which sets the document's CAS to `cas`.
    pub fn edit(&self, cas: u64) -> Edit<'_> {
        let mut metadata = Metadata {
            collection: self.key.collection,
            cas,
            ..Metadata::default()
        };
        let (op, value) = match &self.content {
            None => (Op::Delete, &[][..]),
            Some(content) => {
                (metadata.flags, metadata.datatype) = (content.flags, content.datatype().bits());
                (Op::Put, &content.value[..])
            }
        };
        Edit::new(op, &self.key.bytes, value).with_metadata(metadata)
    }
}

/// A write that has happened. Its uuid and seqno are what Couchbase calls a mutation token.
/// No method blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Written {
    /// The document's new CAS.
    pub cas: u64,
    /// The partition's [branch](crate::Branch).
    pub uuid: u64,
    /// The change's seqno.
    pub seqno: Seqno,
}

impl Written {
    /// The write that gave a document `cas`, at `seqno` on the branch `uuid`.
    pub fn new(cas: u64, seqno: Seqno, uuid: u64) -> Self {
        Self { cas, uuid, seqno }
    }
}
