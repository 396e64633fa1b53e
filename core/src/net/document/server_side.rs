//! Parses requests for documents and encodes their replies, for the server. It does no I/O. A
//! request that asks for anything unsupported is refused, never carried out in a weaker form.

use std::time::Duration;

use super::values::{
    Condition, Content, Document, Key, LONG_KEY, PLAIN_WITHOUT_TOPOLOGY, Write, Written,
};
use crate::change::{DurabilityLevel, MAX_KEY_BYTES, MAX_VALUE_BYTES, partition_of};
use crate::dcp::require;
use crate::dcp::wire::{
    Datatype, EncodeError, Frame, FrameInfo, FrameKind, Invalid, Opcode, Status,
};
use crate::durability::Requirement;
use crate::net::hello::{self, HelloFeatures};
use crate::partition::Partitioner;

/// The id of the framing info that asks a write to keep the document's expiry.
const PRESERVE_EXPIRY: u16 = 5;

pub(crate) fn is_for_a_document(opcode: Opcode) -> bool {
    matches!(
        opcode,
        Opcode::GET | Opcode::SET | Opcode::ADD | Opcode::REPLACE | Opcode::DELETE
    )
}

/// `long_key` is the key that was sent in the value, if any was.
fn parse_key(
    frame: &Frame<'_>,
    long_key: &[u8],
    features: HelloFeatures,
    partitioner: Partitioner,
) -> Result<Key, Invalid> {
    let (collection, bytes) = frame.split_key(features.has(hello::COLLECTIONS))?;
    require(
        bytes.is_empty() || long_key.is_empty(),
        Invalid::einval("there are two keys"),
    )?;
    let bytes = if bytes.is_empty() { long_key } else { bytes };
    require(!bytes.is_empty(), Invalid::einval("the key is empty"))?;
    require(
        bytes.len() <= MAX_KEY_BYTES,
        Invalid::new(Status::E2BIG, "the key is too long"),
    )?;
    let is_for = |vbucket| frame.kind == FrameKind::Request { vbucket };
    if !is_for(partitioner.of(bytes)) {
        // A client that hashes the whole key would answer `NOT_MY_VBUCKET` by trying again.
        return Err(match is_for(partition_of(bytes, partitioner.count)) {
            true => {
                Invalid::einval("this feed has a partition rule, which the client does not know")
            }
            false => Invalid::new(Status::NOT_MY_VBUCKET, "the key belongs to another vbucket"),
        });
    }
    Ok(Key {
        collection,
        bytes: bytes.to_vec(),
    })
}

/// What a request's framing infos (optional fields before the extras) ask for, as in a [`Write`].
pub(crate) struct Framing {
    pub(crate) durability: Option<Requirement>,
    plain_without_topology: bool,
    /// How much of the value is the key.
    long_key_bytes: usize,
}

/// Parses the framing infos. Two ask for what holds anyway: a barrier, since requests are answered in
/// order, and to keep a document's expiry, since none has one.
pub(crate) fn parse_framing(frame: &Frame<'_>) -> Result<Framing, Invalid> {
    let (mut durability, mut plain_without_topology) = (None, false);
    let mut long_key_bytes = 0;
    for info in frame.infos() {
        let FrameInfo { id, data } = info?;
        let (level, timeout) = match (id, data) {
            (FrameInfo::BARRIER | PRESERVE_EXPIRY, []) => continue,
            (PLAIN_WITHOUT_TOPOLOGY, []) => {
                plain_without_topology = true;
                continue;
            }
            (LONG_KEY, &[high, low]) => {
                long_key_bytes = u16::from_be_bytes([high, low]).into();
                continue;
            }
            (FrameInfo::DURABILITY, &[level]) => (level, None),
            (FrameInfo::DURABILITY, &[level, high, low]) => {
                (level, Some(u16::from_be_bytes([high, low])))
            }
            (FrameInfo::BARRIER | FrameInfo::DURABILITY | PLAIN_WITHOUT_TOPOLOGY | LONG_KEY, _) => {
                return Err(Invalid::einval("a framing info has the wrong length"));
            }
            _ => {
                return Err(Invalid::new(
                    Status::UNKNOWN_FRAME_INFO,
                    "a framing info is not supported",
                ));
            }
        };
        require(
            !matches!(timeout, Some(0 | u16::MAX)),
            Invalid::einval("the timeout is reserved"),
        )?;
        let level = DurabilityLevel::from_code(level.into()).ok_or(Invalid::new(
            Status::DURABILITY_INVALID_LEVEL,
            "there is no such durability level",
        ))?;
        let timeout = timeout.map(|millis| Duration::from_millis(millis.into()));
        durability = Some(timeout.map_or(level.into(), |_| Requirement::new(level, timeout)));
    }
    require(
        durability.is_some() || !plain_without_topology,
        Invalid::einval("only a durable write can depend on the topology"),
    )?;
    Ok(Framing {
        durability,
        plain_without_topology,
        long_key_bytes,
    })
}

fn require_only_a_key(frame: &Frame<'_>) -> Result<(), Invalid> {
    let is_bare = frame.extras.is_empty() && frame.value.is_empty();
    require(is_bare, Invalid::einval("the request takes only a key"))
}

pub(crate) fn parse_get(
    frame: &Frame<'_>,
    features: HelloFeatures,
    partitioner: Partitioner,
) -> Result<Key, Invalid> {
    require_only_a_key(frame)?;
    require(
        parse_framing(frame)?.durability.is_none(),
        Invalid::einval("a read has no durability"),
    )?;
    parse_key(frame, &[], features, partitioner)
}

pub(crate) fn parse_write(
    frame: &Frame<'_>,
    features: HelloFeatures,
    partitioner: Partitioner,
) -> Result<Write, Invalid> {
    let condition = match (frame.opcode, frame.cas) {
        (Opcode::SET, 0) => Condition::Always,
        (Opcode::ADD, 0) => Condition::Absent,
        (Opcode::ADD, _) => return Err(Invalid::einval("an add takes no CAS")),
        (_, 0) => Condition::Present,
        (_, cas) => Condition::Cas(cas),
    };
    let framing = parse_framing(frame)?;
    let split = frame.value.split_at_checked(framing.long_key_bytes);
    let (long_key, value) = split.ok_or(Invalid::einval("the key is longer than the frame"))?;
    let frame = &Frame { value, ..*frame };
    Ok(Write {
        durability: framing.durability,
        plain_without_topology: framing.plain_without_topology,
        content: match frame.opcode {
            Opcode::DELETE => require_only_a_key(frame).map(|()| None)?,
            _ => Some(parse_content(frame, features)?),
        },
        key: parse_key(frame, long_key, features, partitioner)?,
        condition,
    })
}

fn parse_content(frame: &Frame<'_>, features: HelloFeatures) -> Result<Content, Invalid> {
    let (&[flags, expiry], []) = frame.extras.as_chunks() else {
        return Err(Invalid::einval("the extras must be flags and an expiry"));
    };
    require(
        expiry == [0; 4],
        Invalid::new(
            Status::NOT_SUPPORTED,
            "seqfeed has no time to live, so documents cannot expire",
        ),
    )?;
    let has = |bit| frame.datatype.contains(bit);
    require(
        !has(Datatype::XATTR),
        Invalid::new(
            Status::NOT_SUPPORTED,
            "extended attributes cannot be written",
        ),
    )?;
    let is_agreed = Datatype::all().contains(frame.datatype)
        && (!has(Datatype::JSON) || features.has(hello::JSON))
        && (!has(Datatype::SNAPPY) || features.has(hello::SNAPPY));
    require(is_agreed, Invalid::einval("the datatype was not agreed"))?;
    require(
        has(Datatype::SNAPPY) || frame.value.len() <= MAX_VALUE_BYTES,
        Invalid::new(Status::E2BIG, "the value is too long"),
    )?;
    Content::of(frame, u32::from_be_bytes(flags)).map_err(|cause| {
        Invalid::new(
            cause.status(),
            "the value is not valid Snappy, or is too long",
        )
    })
}

/// `base` is an empty reply to the request.
pub(crate) fn reply_document(
    base: Frame<'_>,
    Document { content, cas }: &Document,
    features: HelloFeatures,
    out: &mut Vec<u8>,
) -> Result<usize, EncodeError> {
    let datatype = match features.has(hello::JSON) {
        true => content.datatype(),
        false => Datatype::empty(),
    };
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
    features: HelloFeatures,
    out: &mut Vec<u8>,
) -> Result<usize, EncodeError> {
    let token = [written.uuid, written.seqno.0].map(u64::to_be_bytes);
    let extras = if features.has(hello::MUTATION_TOKENS) {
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
