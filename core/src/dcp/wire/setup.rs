//! The requests that set up a connection and its streams: open, control and stream request. Their
//! JSON and text are passed on unparsed, for the producer or the consumer to interpret.

use super::error::{EncodeError, Invalid, require};
use super::fields::Packed;
use super::flags::{Datatype, OpenFlags, StreamFlags};
use super::frame::Frame;
use crate::change::Seqno;
use crate::debug::debug_fields;
use crate::encoding::Fields;

/// Makes the receiver a producer or a consumer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct OpenRequest<'a> {
    /// The role and its options.
    pub flags: OpenFlags,
    /// The connection's name.
    pub name: &'a [u8],
    /// Unparsed settings, or nothing. Only a consumer takes them.
    pub json: &'a [u8],
}

impl<'a> OpenRequest<'a> {
    pub(super) fn parse(frame: &Frame<'a>) -> Result<Self, Invalid> {
        let flags: OpenFlags = Fields::read_all(frame.extras, |extras| {
            let _reserved = extras.u32()?;
            extras.flags()
        })?;
        let has = |wanted| flags.contains(wanted);
        require(
            !has(OpenFlags::NO_VALUE | OpenFlags::NO_VALUE_KEEP_DATATYPE),
            "both ways of omitting values are asked for",
        )?;
        require(
            !has(OpenFlags::INCLUDE_DELETED_USER_XATTRS) || has(OpenFlags::INCLUDE_XATTRS),
            "xattrs on deletions are asked for without xattrs",
        )?;
        require(
            !has(OpenFlags::SKIP_BACKFILL_DELETIONS) || has(OpenFlags::PRODUCER),
            "a consumer is asked to skip deletions",
        )?;
        if !frame.value.is_empty() {
            require(
                !has(OpenFlags::PRODUCER),
                "a producer is opened with a value",
            )?;
            require(
                frame.datatype == Datatype::JSON,
                "the value is not marked as JSON",
            )?;
        }
        Ok(Self {
            flags,
            name: frame.key,
            json: frame.value,
        })
    }

    pub(super) fn encode(&self, base: Frame<'_>, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        let datatype = match self.json {
            [] => Datatype::empty(),
            _ => Datatype::JSON,
        };
        let extras = &Packed::new().u32(0).u32(self.flags.bits());
        Frame {
            datatype,
            extras,
            key: self.name,
            value: self.json,
            ..base
        }
        .encode(out)
    }
}

debug_fields!(OpenRequest<'_> { flags, name: Escaped, json: Hidden });

/// Changes one setting of the connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Control<'a> {
    /// The setting's name, as text.
    pub name: &'a [u8],
    /// The setting's new value, as text.
    pub setting: &'a [u8],
}

debug_fields!(Control<'_> { name: Escaped, setting: Hidden });

/// Asks for a vbucket's changes. The producer checks the seqnos against each other, because the
/// flags can replace them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct StreamRequest<'a> {
    pub flags: StreamFlags,
    /// The last seqno that the consumer has.
    pub start: Seqno,
    /// Where the stream ends.
    pub end: Seqno,
    /// The branch that the consumer was following.
    pub uuid: u64,
    /// The start of the consumer's last snapshot.
    pub snapshot_start: Seqno,
    /// The end of the consumer's last snapshot.
    pub snapshot_end: Seqno,
    /// The unparsed filter and stream id, or nothing. Only with collections on.
    pub json: &'a [u8],
}

impl<'a> StreamRequest<'a> {
    pub(super) fn parse(frame: &Frame<'a>, collections: bool) -> Result<Self, Invalid> {
        require(
            collections || frame.value.is_empty(),
            "a stream request has a value, but collections are off",
        )?;
        Fields::read_all(frame.extras, |extras| {
            let flags = extras.flags()?;
            let _reserved = extras.u32()?;
            Ok(Self {
                flags,
                start: extras.seqno()?,
                end: extras.seqno()?,
                uuid: extras.u64()?,
                snapshot_start: extras.seqno()?,
                snapshot_end: extras.seqno()?,
                json: frame.value,
            })
        })
    }

    pub(super) fn encode(&self, base: Frame<'_>, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        let extras = &Packed::new()
            .u32(self.flags.bits())
            .u32(0)
            .seqno(self.start)
            .seqno(self.end)
            .u64(self.uuid)
            .seqno(self.snapshot_start)
            .seqno(self.snapshot_end);
        Frame {
            extras,
            value: self.json,
            ..base
        }
        .encode(out)
    }
}

debug_fields!(StreamRequest<'_> {
    flags, start, end, uuid, snapshot_start, snapshot_end, json: Hidden
});
