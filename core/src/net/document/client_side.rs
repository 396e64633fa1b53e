//! Encodes requests for documents and parses their replies, for `Client`. It does no I/O.

use super::refusal::Refusal;
use super::values::{
    Condition, Content, Document, Key, LONG_KEY, PLAIN_WITHOUT_TOPOLOGY, Write, Written,
};
use crate::change::Seqno;
use crate::dcp::Disconnect;
use crate::dcp::wire::{EncodeError, Frame, FrameInfo, Opcode};
use crate::durability::Requirement;
use crate::encoding::Fields;
use crate::partition::Partitioner;

const MALFORMED: Disconnect = Disconnect::Protocol("it sent a malformed message");

pub(crate) fn encode_get(
    key: &Key,
    partitioner: Partitioner,
    opaque: u32,
    out: &mut Vec<u8>,
) -> Result<(), Refusal> {
    let base = Frame::request(Opcode::GET, partitioner.of(&key.bytes), opaque);
    encode_for(key, base, out)
}

fn encode_for<'a>(key: &'a Key, mut frame: Frame<'a>, out: &mut Vec<u8>) -> Result<(), Refusal> {
    frame.key = &key.bytes;
    match frame.encode_in(key.collection, out) {
        Ok(_) => Ok(()),
        Err(EncodeError::ReservedCollection(_)) => Err(Refusal::UnknownCollection),
        Err(_) => Err(Refusal::TooLarge),
    }
}

/// Returns the framing infos (optional fields before the extras) that carry a write's durability.
fn framing_of(write: &Write) -> Vec<u8> {
    let Some(Requirement { level, timeout }) = write.durability else {
        return Vec::new();
    };
    let millis = timeout.map(|timeout| timeout.as_millis().clamp(1, 0xfffe) as u16);
    let nibbles = (FrameInfo::DURABILITY as u8) << 4 | millis.map_or(1, |_| 3);
    let mut framing = vec![nibbles, level as u8];
    framing.extend(millis.into_iter().flat_map(u16::to_be_bytes));
    if write.plain_without_topology {
        // An id of 15 or more is a full nibble, and then a byte with the rest.
        framing.extend([0xf0, (PLAIN_WITHOUT_TOPOLOGY - 15) as u8]);
    }
    framing
}

/// Appends the request for `write`. After a refusal, `out` is unchanged.
pub(crate) fn encode_write(
    write: &Write,
    partitioner: Partitioner,
    opaque: u32,
    out: &mut Vec<u8>,
) -> Result<(), Refusal> {
    let (opcode, cas) = match (&write.content, write.condition) {
        // On the wire, both of these conditions would become writes with no condition.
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
    let mut framing = framing_of(write);
    let extras = (write.content.as_ref()).map(|content| [content.flags.to_be_bytes(), [0; 4]]);
    let partition = partitioner.of(&write.key.bytes);
    let mut frame = Frame {
        cas,
        extras: extras.as_ref().map_or(&[], |extras| extras.as_flattened()),
        ..Frame::request(opcode, partition, opaque)
    };
    if let Some(content) = &write.content {
        (frame.datatype, frame.value) = (content.datatype(), &content.value);
    }
    let key = &write.key;
    let framed = Frame {
        framing: &framing,
        ..frame
    };
    match encode_for(key, framed, out) {
        Err(Refusal::TooLarge) if !framing.is_empty() => {}
        encoded => return encoded,
    }
    // A frame with framing infos has one byte for its key's length, so a longer key goes in the value.
    let key_bytes = u16::try_from(key.bytes.len()).map_err(|_| Refusal::TooLarge)?;
    framing.extend([0xf2, (LONG_KEY - 15) as u8]);
    framing.extend(key_bytes.to_be_bytes());
    let value = [&key.bytes, frame.value].concat();
    (frame.framing, frame.value) = (&framing, &value);
    encode_for(&Key::new(key.collection, []), frame, out)
}

pub(crate) fn parse_document(reply: &Frame<'_>) -> Result<Document, Disconnect> {
    let flags = Fields::new(reply.extras).u32().map_err(|_| MALFORMED)?;
    Ok(Document {
        content: Content::of(reply, flags)
            .map_err(|_| Disconnect::Protocol("it sent bad Snappy"))?,
        cas: reply.cas,
    })
}

pub(crate) fn parse_written(reply: &Frame<'_>) -> Result<Written, Disconnect> {
    let mut token = Fields::new(reply.extras);
    let mut field = || token.u64().map_err(|_| MALFORMED);
    Ok(Written {
        cas: reply.cas,
        uuid: field()?,
        seqno: Seqno(field()?),
    })
}
