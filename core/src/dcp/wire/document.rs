//! The messages that name a key: mutation, deletion, expiration, prepare, commit and abort.
//!
//! `request` calls these parsers and encoders. `collections` says whether collections were
//! negotiated, in which case each key starts with its collection id.

use super::error::{EncodeError, Invalid, require};
use super::fields::Packed;
use super::flags::Datatype;
use super::frame::Frame;
use super::key;
use crate::change::{DurabilityLevel, Seqno};
use crate::debug::debug_fields;
use crate::encoding::Fields;

const DELETION_V1_EXTRAS_BYTES: usize = 18;

/// One version of a key. A field that a message has no place for is not sent, and is read as zero.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct DcpDocument<'a> {
    /// The version's place in the vbucket's history. It is never zero.
    pub seqno: Seqno,
    /// How many times the key has changed.
    pub revision: u64,
    /// The compare-and-swap token. Never zero in a prepare.
    pub cas: u64,
    /// Opaque application flags. Only in mutations and prepares.
    pub flags: u32,
    /// Unix seconds: when a value expires, or when a tombstone was made. Zero for neither.
    /// Not in version 1 deletions.
    pub expiry: u32,
    /// Unused: producers send zero. Only in mutations and prepares.
    pub lock_time: u32,
    /// A hint for cache eviction. Only in mutations and prepares.
    pub nru: u8,
    /// How the value is encoded. The value is not checked against it.
    pub datatype: Datatype,
    /// The key's collection. Zero with collections off.
    pub collection: u32,
    /// The key, without a collection prefix.
    pub key: &'a [u8],
    /// The value as sent. A tombstone's is usually empty, or only extended attributes.
    pub value: &'a [u8],
}

/// The layout of a deletion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeletionVersion {
    /// Without the time of deletion.
    V1,
    /// With the time of deletion, in [`DcpDocument::expiry`].
    V2,
}

impl<'a> DcpDocument<'a> {
    #[inline]
    pub(super) fn parse_mutation(frame: &Frame<'a>, collections: bool) -> Result<Self, Invalid> {
        Fields::read_all(frame.extras, |extras| {
            let mut document = Self::parse_live(frame, collections, extras)?;
            require_no_metadata(extras)?;
            document.nru = extras.u8()?;
            Ok(document)
        })
    }

    /// Also returns whether the write is a deletion, and its level.
    pub(super) fn parse_prepare(
        frame: &Frame<'a>,
        collections: bool,
    ) -> Result<(Self, bool, DurabilityLevel), Invalid> {
        require(frame.cas != 0, "a prepare has no CAS")?;
        Fields::read_all(frame.extras, |extras| {
            let mut document = Self::parse_live(frame, collections, extras)?;
            document.nru = extras.u8()?;
            Ok((document, extras.u8()? != 0, parse_level(extras.u8()?)?))
        })
    }

    pub(super) fn parse_deletion(
        frame: &Frame<'a>,
        collections: bool,
    ) -> Result<(Self, DeletionVersion), Invalid> {
        Fields::read_all(frame.extras, |extras| {
            let mut document = Self::parse_common(frame, collections, extras)?;
            if frame.extras.len() == DELETION_V1_EXTRAS_BYTES {
                require_no_metadata(extras)?;
                return Ok((document, DeletionVersion::V1));
            }
            document.expiry = extras.u32()?;
            let _unused = extras.u8()?;
            Ok((document, DeletionVersion::V2))
        })
    }

    pub(super) fn parse_expiration(frame: &Frame<'a>, collections: bool) -> Result<Self, Invalid> {
        Fields::read_all(frame.extras, |extras| {
            let mut document = Self::parse_common(frame, collections, extras)?;
            document.expiry = extras.u32()?;
            Ok(document)
        })
    }

    /// Reads the fields that mutations, prepares, deletions and expirations start with.
    #[inline]
    fn parse_common(
        frame: &Frame<'a>,
        collections: bool,
        extras: &mut Fields<'_, Invalid>,
    ) -> Result<Self, Invalid> {
        let (collection, key) = key::split(frame.key, collections)?;
        Ok(Self {
            seqno: extras.change_seqno()?,
            revision: extras.u64()?,
            cas: frame.cas,
            datatype: frame.datatype,
            collection,
            key,
            value: frame.value,
            ..Self::default()
        })
    }

    /// Reads the fields that mutations and prepares start with.
    #[inline]
    fn parse_live(
        frame: &Frame<'a>,
        collections: bool,
        extras: &mut Fields<'_, Invalid>,
    ) -> Result<Self, Invalid> {
        let common = Self::parse_common(frame, collections, extras)?;
        Ok(Self {
            flags: extras.u32()?,
            expiry: extras.u32()?,
            lock_time: extras.u32()?,
            ..common
        })
    }

    #[inline]
    pub(super) fn mutation_extras(&self) -> Packed {
        self.live_extras().u16(0).u8(self.nru)
    }

    #[inline]
    pub(super) fn prepare_extras(&self, deleted: bool, level: DurabilityLevel) -> Packed {
        self.live_extras()
            .u8(self.nru)
            .u8(deleted.into())
            .u8(level as u8)
    }

    #[inline]
    pub(super) fn deletion_extras(&self, version: DeletionVersion) -> Packed {
        match version {
            DeletionVersion::V1 => self.common_extras().u16(0),
            DeletionVersion::V2 => self.common_extras().u32(self.expiry).u8(0),
        }
    }

    #[inline]
    pub(super) fn expiration_extras(&self) -> Packed {
        self.common_extras().u32(self.expiry)
    }

    #[inline]
    fn common_extras(&self) -> Packed {
        Packed::new().seqno(self.seqno).u64(self.revision)
    }

    #[inline]
    fn live_extras(&self) -> Packed {
        self.common_extras()
            .u32(self.flags)
            .u32(self.expiry)
            .u32(self.lock_time)
    }

    /// Appends the document's frame. This is not inlined, because in one arm of a wide `match` the
    /// compiler takes it for cold code and optimises it for size.
    #[inline(never)]
    pub(super) fn encode(
        &self,
        base: &Frame<'_>,
        extras: &[u8],
        collections: bool,
        out: &mut Vec<u8>,
    ) -> Result<usize, EncodeError> {
        let frame = Frame {
            datatype: self.datatype,
            cas: self.cas,
            extras,
            key: self.key,
            value: self.value,
            ..*base
        };
        frame.encode_in_collection(self.collection, collections, out)
    }
}

fn parse_level(code: u8) -> Result<DurabilityLevel, Invalid> {
    DurabilityLevel::from_code(code.into()).ok_or(Invalid::einval("unknown durability level"))
}

/// Reads `nmeta`, the length of trailing metadata that the protocol has since dropped.
#[inline]
fn require_no_metadata(extras: &mut Fields<'_, Invalid>) -> Result<(), Invalid> {
    require(extras.u16()? == 0, "the document has extended metadata")
}

debug_fields!(DcpDocument<'_> {
    seqno, revision, cas, flags, expiry, lock_time, nru, datatype, collection, key: Escaped,
    value: Hidden
});

/// The commit or the abort of a prepare.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Resolution<'a> {
    /// The seqno of the prepare. Never zero.
    pub prepared: Seqno,
    /// The seqno of the commit or abort itself. Never zero.
    pub seqno: Seqno,
    /// The key's collection. Zero with collections off.
    pub collection: u32,
    /// The key, without a collection prefix.
    pub key: &'a [u8],
}

impl<'a> Resolution<'a> {
    pub(super) fn parse(frame: &Frame<'a>, collections: bool) -> Result<Self, Invalid> {
        let (collection, key) = key::split(frame.key, collections)?;
        Fields::read_all(frame.extras, |extras| {
            Ok(Self {
                prepared: extras.change_seqno()?,
                seqno: extras.change_seqno()?,
                collection,
                key,
            })
        })
    }

    pub(super) fn encode(
        &self,
        base: Frame<'_>,
        collections: bool,
        out: &mut Vec<u8>,
    ) -> Result<usize, EncodeError> {
        let extras = &Packed::new().seqno(self.prepared).seqno(self.seqno);
        let frame = Frame {
            extras,
            key: self.key,
            ..base
        };
        frame.encode_in_collection(self.collection, collections, out)
    }
}

debug_fields!(Resolution<'_> { prepared, seqno, collection, key: Escaped });
