//! System events: changes to the manifest of scopes and collections. A scope is Couchbase's group
//! of collections. An event of an unknown id or version is kept as a [`RawEvent`].

use super::error::{EncodeError, Invalid, require};
use super::fields::Packed;
use super::flags::Datatype;
use super::frame::Frame;
use crate::change::Seqno;
use crate::debug::debug_fields;
use crate::encoding::Fields;

const BEGIN_COLLECTION: u32 = 0;
const END_COLLECTION: u32 = 1;
const CREATE_SCOPE: u32 = 3;
const DROP_SCOPE: u32 = 4;

/// A change to the manifest, at its place in a vbucket's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemEvent<'a> {
    /// The event's seqno, which is never zero.
    pub seqno: Seqno,
    pub change: ManifestChange<'a>,
}

/// What a system event changes. `manifest_uid` is the manifest's version, and `scope` and
/// `collection` are ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManifestChange<'a> {
    /// A collection was created, or emptied.
    BeginCollection {
        manifest_uid: u64,
        scope: u32,
        collection: u32,
        name: &'a [u8],
        /// The longest life of the collection's documents, in seconds. Only version 1 has it.
        max_ttl: Option<u32>,
    },
    /// A collection was dropped.
    EndCollection {
        manifest_uid: u64,
        scope: u32,
        collection: u32,
    },
    /// A scope was created.
    CreateScope {
        manifest_uid: u64,
        scope: u32,
        name: &'a [u8],
    },
    /// A scope was dropped.
    DropScope { manifest_uid: u64, scope: u32 },
    /// Any other event or version, such as the FlatBuffers of version 2, or an event whose value
    /// is compressed or has extended attributes.
    Raw(RawEvent<'a>),
}

/// A system event as it is on the wire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RawEvent<'a> {
    /// The type of the event.
    pub id: u32,
    /// The layout of the value.
    pub version: u8,
    /// How the value is encoded.
    pub datatype: Datatype,
    /// A name, or nothing. It never has a collection prefix.
    pub key: &'a [u8],
    /// The event's fields.
    pub value: &'a [u8],
}

impl<'a> SystemEvent<'a> {
    pub(super) fn parse(frame: &Frame<'a>) -> Result<Self, Invalid> {
        let (seqno, id, version) = Fields::read_all(frame.extras, |extras| {
            Ok((extras.change_seqno()?, extras.u32()?, extras.u8()?))
        })?;
        let raw = RawEvent {
            id,
            version,
            datatype: frame.datatype,
            key: frame.key,
            value: frame.value,
        };
        let change = raw.interpret()?;
        Ok(Self { seqno, change })
    }

    pub(super) fn encode(&self, base: Frame<'_>, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        let start = |manifest_uid, scope| Packed::new().u64(manifest_uid).u32(scope);
        let (id, version, key, value): (_, _, &[u8], _) = match self.change {
            ManifestChange::BeginCollection {
                manifest_uid,
                scope,
                collection,
                name,
                max_ttl,
            } => {
                let value = start(manifest_uid, scope).u32(collection);
                match max_ttl {
                    None => (BEGIN_COLLECTION, 0, name, value),
                    Some(max_ttl) => (BEGIN_COLLECTION, 1, name, value.u32(max_ttl)),
                }
            }
            ManifestChange::EndCollection {
                manifest_uid,
                scope,
                collection,
            } => {
                let value = start(manifest_uid, scope).u32(collection);
                (END_COLLECTION, 0, &[], value)
            }
            ManifestChange::CreateScope {
                manifest_uid,
                scope,
                name,
            } => (CREATE_SCOPE, 0, name, start(manifest_uid, scope)),
            ManifestChange::DropScope {
                manifest_uid,
                scope,
            } => (DROP_SCOPE, 0, &[], start(manifest_uid, scope)),
            ManifestChange::Raw(raw) => return raw.encode(self.seqno, base, out),
        };
        let raw = RawEvent {
            id,
            version,
            datatype: Datatype::empty(),
            key,
            value: &value,
        };
        raw.encode(self.seqno, base, out)
    }
}

impl<'a> RawEvent<'a> {
    fn interpret(self) -> Result<ManifestChange<'a>, Invalid> {
        if self.datatype.intersects(Datatype::SNAPPY | Datatype::XATTR) {
            return Ok(ManifestChange::Raw(self));
        }
        let require_no_name = || require(self.key.is_empty(), "an event that drops has a name");
        match (self.id, self.version) {
            (BEGIN_COLLECTION, 0 | 1) => Fields::read_all(self.value, |value| {
                Ok(ManifestChange::BeginCollection {
                    manifest_uid: value.u64()?,
                    scope: value.u32()?,
                    collection: value.u32()?,
                    name: self.key,
                    max_ttl: (self.version == 1).then(|| value.u32()).transpose()?,
                })
            }),
            (END_COLLECTION, 0) => Fields::read_all(self.value, |value| {
                require_no_name()?;
                Ok(ManifestChange::EndCollection {
                    manifest_uid: value.u64()?,
                    scope: value.u32()?,
                    collection: value.u32()?,
                })
            }),
            (CREATE_SCOPE, 0) => Fields::read_all(self.value, |value| {
                Ok(ManifestChange::CreateScope {
                    manifest_uid: value.u64()?,
                    scope: value.u32()?,
                    name: self.key,
                })
            }),
            (DROP_SCOPE, 0) => Fields::read_all(self.value, |value| {
                require_no_name()?;
                Ok(ManifestChange::DropScope {
                    manifest_uid: value.u64()?,
                    scope: value.u32()?,
                })
            }),
            _ => Ok(ManifestChange::Raw(self)),
        }
    }

    fn encode(
        self,
        seqno: Seqno,
        base: Frame<'_>,
        out: &mut Vec<u8>,
    ) -> Result<usize, EncodeError> {
        let frame = Frame {
            datatype: self.datatype,
            extras: &Packed::new().seqno(seqno).u32(self.id).u8(self.version),
            key: self.key,
            value: self.value,
            ..base
        };
        frame.encode(out)
    }
}

debug_fields!(RawEvent<'_> { id, version, datatype, key: Escaped, value: Hidden });
