//! Documents on the wire, in both directions.

use std::time::Duration;

use super::{Condition, Content, Document, Key, Refusal, Write, Written};
use crate::change::{DurabilityLevel, MAX_KEY_BYTES, MAX_VALUE_BYTES, Seqno, partition_of};
use crate::dcp::wire::{
    Datatype, EncodeError, Frame, FrameInfo, Invalid, Kind, Opcode, Status, decompress,
};
use crate::durability::Requirement;
use crate::history::envelope::Fields;
use crate::net::error::{Error, malformed, require};
use crate::net::hello::{self, Agreed};

const REFUSALS: [(Status, Refusal); 10] = [
    (Status::KEY_ENOENT, Refusal::NotFound),
    (Status::KEY_EEXISTS, Refusal::Exists),
    (Status::E2BIG, Refusal::TooLarge),
    (Status::NOT_MY_VBUCKET, Refusal::NotActive),
    (Status::UNKNOWN_COLLECTION, Refusal::UnknownCollection),
    (Status::ETMPFAIL, Refusal::Busy),
    (Status::DURABILITY_IMPOSSIBLE, Refusal::Impossible),
    (Status::SYNC_WRITE_IN_PROGRESS, Refusal::InProgress),
    (
        Status::SYNC_WRITE_RECOMMIT_IN_PROGRESS,
        Refusal::Recommitting,
    ),
    (Status::SYNC_WRITE_AMBIGUOUS, Refusal::Ambiguous),
];

impl Refusal {
    pub(crate) fn status(&self, agreed: Agreed) -> Status {
        match self {
            Self::InProgress | Self::Recommitting if !agreed.has(hello::EXTENDED_ERRORS) => {
                Status::ETMPFAIL
            }
            _ => REFUSALS
                .iter()
                .find(|(_, known)| known == self)
                .map_or(Status::EINTERNAL, |(status, _)| *status),
        }
    }

    pub(crate) fn of(status: Status, message: String) -> Self {
        let known = REFUSALS.into_iter().find(|(known, _)| *known == status);
        known.map_or(Self::Failed(message), |(_, refusal)| refusal)
    }
}

pub(crate) fn is_for_a_document(opcode: Opcode) -> bool {
    [
        Opcode::GET,
        Opcode::SET,
        Opcode::ADD,
        Opcode::REPLACE,
        Opcode::DELETE,
    ]
    .contains(&opcode)
}

fn invalid(status: Status, reason: &'static str) -> Invalid {
    Invalid { status, reason }
}

fn parse_key(frame: &Frame<'_>, agreed: Agreed, partitions: u16) -> Result<Key, Invalid> {
    let (collection, bytes) = frame.split_key(agreed.has(hello::COLLECTIONS))?;
    require(!bytes.is_empty(), Status::EINVAL, "the key is empty")?;
    require(
        bytes.len() <= MAX_KEY_BYTES,
        Status::E2BIG,
        "the key is too long",
    )?;
    let expected = Kind::Request {
        vbucket: partition_of(bytes, partitions),
    };
    require(
        frame.kind == expected,
        Status::NOT_MY_VBUCKET,
        "the key belongs to another vbucket",
    )?;
    Ok(Key {
        collection,
        bytes: bytes.to_vec(),
    })
}

/// Requests are answered in order anyway, so a barrier asks for nothing.
pub(crate) fn parse_durability(frame: &Frame<'_>) -> Result<Option<Requirement>, Invalid> {
    let mut requirement = None;
    for info in frame.infos() {
        let FrameInfo { id, data } = info?;
        let (level, timeout) = match (id, data) {
            (FrameInfo::BARRIER, []) => continue,
            (FrameInfo::DURABILITY, &[level]) => (level, None),
            (FrameInfo::DURABILITY, &[level, high, low]) => {
                (level, Some(u16::from_be_bytes([high, low])))
            }
            (FrameInfo::BARRIER | FrameInfo::DURABILITY, _) => {
                return Err(invalid(
                    Status::EINVAL,
                    "a framing info has the wrong length",
                ));
            }
            _ => {
                return Err(invalid(
                    Status::UNKNOWN_FRAME_INFO,
                    "a framing info is not supported",
                ));
            }
        };
        require(
            !matches!(timeout, Some(0 | u16::MAX)),
            Status::EINVAL,
            "the timeout is reserved",
        )?;
        let level = DurabilityLevel::from_code(level.into()).ok_or(invalid(
            Status::DURABILITY_INVALID_LEVEL,
            "there is no such durability level",
        ))?;
        let timeout = timeout.map(|millis| Duration::from_millis(millis.into()));
        requirement = Some(timeout.map_or(level.into(), |_| Requirement::new(level, timeout)));
    }
    Ok(requirement)
}

fn require_only_a_key(frame: &Frame<'_>) -> Result<(), Invalid> {
    let is_bare = frame.extras.is_empty() && frame.value.is_empty();
    require(is_bare, Status::EINVAL, "the request takes only a key")
}

pub(crate) fn parse_get(
    frame: &Frame<'_>,
    agreed: Agreed,
    partitions: u16,
) -> Result<Key, Invalid> {
    require_only_a_key(frame)?;
    require(
        parse_durability(frame)?.is_none(),
        Status::EINVAL,
        "a read has no durability",
    )?;
    parse_key(frame, agreed, partitions)
}

pub(crate) fn parse_write(
    frame: &Frame<'_>,
    agreed: Agreed,
    partitions: u16,
) -> Result<Write, Invalid> {
    let condition = match (frame.opcode, frame.cas) {
        (Opcode::SET, 0) => Condition::Always,
        (Opcode::ADD, 0) => Condition::Absent,
        (Opcode::ADD, _) => return Err(invalid(Status::EINVAL, "an add takes no CAS")),
        (_, 0) => Condition::Present,
        (_, cas) => Condition::Cas(cas),
    };
    Ok(Write {
        durability: parse_durability(frame)?,
        content: match frame.opcode {
            Opcode::DELETE => require_only_a_key(frame).map(|()| None)?,
            _ => Some(parse_content(frame, agreed)?),
        },
        key: parse_key(frame, agreed, partitions)?,
        condition,
    })
}

fn parse_content(frame: &Frame<'_>, agreed: Agreed) -> Result<Content, Invalid> {
    let (&[flags, expiry], []) = frame.extras.as_chunks() else {
        return Err(invalid(
            Status::EINVAL,
            "the extras must be flags and an expiry",
        ));
    };
    require(
        expiry == [0; 4],
        Status::NOT_SUPPORTED,
        "documents cannot expire",
    )?;
    let has = |bit| frame.datatype.contains(bit);
    require(
        !has(Datatype::XATTR),
        Status::NOT_SUPPORTED,
        "extended attributes cannot be written",
    )?;
    let is_agreed = Datatype::all().contains(frame.datatype)
        && (!has(Datatype::JSON) || agreed.has(hello::JSON))
        && (!has(Datatype::SNAPPY) || agreed.has(hello::SNAPPY));
    require(is_agreed, Status::EINVAL, "the datatype was not agreed")?;
    let mut value = Vec::new();
    if has(Datatype::SNAPPY) {
        decompress(frame.value, MAX_VALUE_BYTES, &mut value).map_err(|cause| {
            invalid(
                cause.status(),
                "the value is not valid Snappy, or is too long",
            )
        })?;
    } else {
        require(
            frame.value.len() <= MAX_VALUE_BYTES,
            Status::E2BIG,
            "the value is too long",
        )?;
        value.extend_from_slice(frame.value);
    }
    Ok(Content {
        value,
        flags: u32::from_be_bytes(flags),
        is_json: has(Datatype::JSON),
    })
}

fn datatype(is_json: bool) -> Datatype {
    if is_json {
        Datatype::JSON
    } else {
        Datatype::empty()
    }
}

/// `base` is an empty reply to the request.
pub(crate) fn reply_document(
    base: Frame<'_>,
    Document { content, cas }: &Document,
    agreed: Agreed,
    out: &mut Vec<u8>,
) -> Result<usize, EncodeError> {
    let datatype = datatype(content.is_json && agreed.has(hello::JSON));
    Frame {
        cas: *cas,
        datatype,
        extras: &content.flags.to_be_bytes(),
        value: &content.value,
        ..base
    }
    .encode(out)
}

pub(crate) fn reply_written(
    base: Frame<'_>,
    written: &Written,
    agreed: Agreed,
    out: &mut Vec<u8>,
) -> Result<usize, EncodeError> {
    let token = [written.uuid, written.seqno.0].map(u64::to_be_bytes);
    let extras = if agreed.has(hello::MUTATION_TOKENS) {
        token.as_flattened()
    } else {
        &[]
    };
    Frame {
        cas: written.cas,
        extras,
        ..base
    }
    .encode(out)
}

pub(crate) fn encode_get(
    key: &Key,
    partitions: u16,
    opaque: u32,
    out: &mut Vec<u8>,
) -> Result<(), Refusal> {
    let base = Frame::request(Opcode::GET, partition_of(&key.bytes, partitions), opaque);
    encode_for(key, base, out)
}

fn encode_for(key: &Key, frame: Frame<'_>, out: &mut Vec<u8>) -> Result<(), Refusal> {
    match (Frame {
        key: &key.bytes,
        ..frame
    })
    .encode_in(key.collection, out)
    {
        Ok(_) => Ok(()),
        Err(EncodeError::ReservedCollection(_)) => Err(Refusal::UnknownCollection),
        Err(_) => Err(Refusal::TooLarge),
    }
}

/// After a refusal, `out` is unchanged.
pub(crate) fn encode_write(
    write: &Write,
    partitions: u16,
    opaque: u32,
    out: &mut Vec<u8>,
) -> Result<(), Refusal> {
    let (opcode, cas) = match (&write.content, write.condition) {
        // On the wire, both of these would be writes with no condition.
        (_, Condition::Cas(0)) | (None, Condition::Absent) => {
            return Err(Refusal::Failed(
                "the write's condition can never hold".to_owned(),
            ));
        }
        (None, Condition::Cas(cas)) => (Opcode::DELETE, cas),
        (None, _) => (Opcode::DELETE, 0),
        (Some(_), Condition::Always) => (Opcode::SET, 0),
        (Some(_), Condition::Absent) => (Opcode::ADD, 0),
        (Some(_), Condition::Present) => (Opcode::REPLACE, 0),
        (Some(_), Condition::Cas(cas)) => (Opcode::REPLACE, cas),
    };
    let framing = write
        .durability
        .map_or(Vec::new(), |Requirement { level, timeout }| {
            let millis = timeout.map(|timeout| timeout.as_millis().clamp(1, 0xfffe) as u16);
            let nibbles = (FrameInfo::DURABILITY as u8) << 4 | millis.map_or(1, |_| 3);
            Vec::from_iter(
                [nibbles, level as u8]
                    .into_iter()
                    .chain(millis.into_iter().flat_map(u16::to_be_bytes)),
            )
        });
    let partition = partition_of(&write.key.bytes, partitions);
    let base = Frame {
        cas,
        framing: &framing,
        ..Frame::request(opcode, partition, opaque)
    };
    let Some(Content {
        value,
        flags,
        is_json,
    }) = &write.content
    else {
        return encode_for(&write.key, base, out);
    };
    let extras = [flags.to_be_bytes(), [0; 4]];
    encode_for(
        &write.key,
        Frame {
            datatype: datatype(*is_json),
            extras: extras.as_flattened(),
            value,
            ..base
        },
        out,
    )
}

pub(crate) fn parse_document(reply: &Frame<'_>) -> Result<Document, Error> {
    let mut value = Vec::new();
    if reply.datatype.contains(Datatype::SNAPPY) {
        decompress(reply.value, MAX_VALUE_BYTES, &mut value)
            .map_err(|_| Error::protocol("it sent bad Snappy"))?;
    } else {
        value.extend_from_slice(reply.value);
    }
    let flags = Fields(reply.extras).u32().map_err(malformed)?;
    let is_json = reply.datatype.contains(Datatype::JSON);
    Ok(Document {
        content: Content {
            value,
            flags,
            is_json,
        },
        cas: reply.cas,
    })
}

pub(crate) fn parse_written(reply: &Frame<'_>) -> Result<Written, Error> {
    let mut token = Fields(reply.extras);
    let mut field = || token.u64().map_err(malformed);
    Ok(Written {
        cas: reply.cas,
        uuid: field()?,
        seqno: Seqno(field()?),
    })
}
