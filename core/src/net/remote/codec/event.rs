//! The events that a server sends to its subscriber, one frame for each `ServerMessage`. A batch is
//! sent as the log's own records. A change to these bytes needs a new version.

use super::{MALFORMED, decode_position, encode_position};
use crate::batch::Batch;
use crate::change::{EntryKind, PartitionId, Seqno};
use crate::dcp::wire::{Frame, FrameKind};
use crate::encoding::{DecodeError, Fields};
use crate::event::{EndReason, Event, MissingVersions, Rollback, StreamEnd};
use crate::history::Position;
use crate::log::record;
use crate::net::protocol::EVENT;

/// A longer batch is sent in parts.
const PART_BYTES: usize = 256 << 10;

// The one byte of an event's extras is its kind.
const PART: u8 = 1;
const BATCH: u8 = 2;
const ROLLBACK: u8 = 3;
const END: u8 = 4;
const FAILED: u8 = 5;
const DONE: u8 = 7;
const HEARTBEAT: u8 = 8;
const MISSING_VERSIONS: u8 = 9;

// These flags may follow a batch's position. The id of the dropped collection follows `DROPS`.
const COMPACTED: u8 = 1;
const DROPS: u8 = 2;
/// This byte follows the reason `Closed` if the stream had more to send.
const CUT_SHORT: u8 = 1;

const REASONS: [EndReason; 5] = [
    EndReason::Reached,
    EndReason::Deleted,
    EndReason::FilterEmpty,
    EndReason::StateChanged,
    EndReason::Closed,
];

fn code_of(reason: EndReason) -> u8 {
    REASONS.iter().take_while(|&&known| known != reason).count() as u8
}

/// What a server sends to its subscriber. Positions come without their filter.
pub(crate) enum ServerMessage<'a> {
    /// Records of the batch that follows.
    Part(&'a [u8]),
    /// The last records of a batch.
    Batch {
        records: &'a [u8],
        position: Position,
        is_compacted: bool,
        dropped: Option<u32>,
    },
    Rollback(Rollback),
    MissingVersions(MissingVersions),
    End(StreamEnd),
    /// The engine's close has ended a stream early, at this position.
    CutShort(Position),
    /// The store has failed for this partition, with this message.
    Failed(PartitionId, &'a str),

    /// Every stream has ended.
    Done,
    Heartbeat,
}

impl<'a> ServerMessage<'a> {
    pub(crate) fn encode(&self, scratch: &mut Vec<u8>, out: &mut Vec<u8>) {
        scratch.clear();
        let mut send = |kind, partition, key: &[u8], value: &[u8]| {
            let frame = Frame {
                extras: &[kind],
                key,
                value,
                ..Frame::request(EVENT, partition, 0)
            };
            let encoded = frame.encode(out);
            debug_assert!(encoded.is_ok(), "a part and one change fit in a frame");
        };
        match self {
            Self::Part(records) => send(PART, 0, &[], records),
            &Self::Batch {
                records,
                ref position,
                is_compacted,
                dropped,
            } => {
                encode_position(position, scratch);
                let flags = u8::from(is_compacted) * COMPACTED + dropped.map_or(0, |_| DROPS);
                scratch.extend((flags != 0).then_some(flags));
                scratch.extend(dropped.into_iter().flat_map(u32::to_be_bytes));
                send(BATCH, position.partition(), scratch, records)
            }
            Self::CutShort(at) => {
                let value = [code_of(EndReason::Closed), CUT_SHORT];
                send(END, at.partition(), encode_position(at, scratch), &value)
            }
            Self::Rollback(to) => send(ROLLBACK, to.partition, &[], &to.bound.0.to_be_bytes()),
            Self::MissingVersions(missing) => {
                let range = [missing.after, missing.through].map(|seqno| seqno.0.to_be_bytes());
                send(
                    MISSING_VERSIONS,
                    missing.partition,
                    &[],
                    range.as_flattened(),
                )
            }
            Self::End(end) => {
                let at = encode_position(&end.position, scratch);
                send(END, end.partition(), at, &[code_of(end.reason())]);
            }
            Self::Failed(partition, cause) => {
                let cause = String::from_iter(cause.chars().take(4096));
                send(FAILED, *partition, &[], cause.as_bytes())
            }

            Self::Done => send(DONE, 0, &[], &[]),
            Self::Heartbeat => send(HEARTBEAT, 0, &[], &[]),
        }
    }

    pub(crate) fn decode(frame: &Frame<'a>) -> Result<Self, DecodeError> {
        let (EVENT, FrameKind::Request { vbucket: partition }, &[kind]) =
            (frame.opcode, frame.kind, frame.extras)
        else {
            return Err(MALFORMED);
        };
        let mut value = Fields::new(frame.value);
        Ok(match kind {
            PART => Self::Part(frame.value),
            BATCH => {
                let mut key = Fields::new(frame.key);
                let position = Position::decode(&mut key)?;
                let flags = key.u8().unwrap_or(0);
                Self::Batch {
                    records: frame.value,
                    position,
                    is_compacted: flags & COMPACTED != 0,
                    dropped: (flags & DROPS != 0).then(|| key.u32()).transpose()?,
                }
            }
            END if frame.value.get(1) == Some(&CUT_SHORT) => {
                Self::CutShort(decode_position(frame.key)?)
            }
            ROLLBACK => Self::Rollback(Rollback {
                partition,
                bound: Seqno(value.u64()?),
            }),
            MISSING_VERSIONS => Self::MissingVersions(MissingVersions {
                partition,
                after: value.seqno()?,
                through: value.seqno()?,
            }),
            END => Self::End(StreamEnd::new(
                *REASONS.get(usize::from(value.u8()?)).ok_or(MALFORMED)?,
                decode_position(frame.key)?,
            )),
            FAILED => Self::Failed(
                partition,
                str::from_utf8(frame.value).map_err(|_| MALFORMED)?,
            ),

            DONE => Self::Done,
            HEARTBEAT => Self::Heartbeat,
            _ => return Err(MALFORMED),
        })
    }
}

pub(crate) fn encode_event(event: Event, scratch: &mut Vec<u8>, out: &mut Vec<u8>) {
    match event {
        Event::Batch(batch) => encode_batch(&shown(batch), scratch, out),
        Event::MissingVersions(missing) => {
            ServerMessage::MissingVersions(missing).encode(scratch, out)
        }
        Event::Rollback(rollback) => ServerMessage::Rollback(rollback).encode(scratch, out),
        Event::End(end) => ServerMessage::End(end).encode(scratch, out),
    }
}

/// Records are sent in their stored form, so each byte is copied once.
fn encode_batch(batch: &Batch, scratch: &mut Vec<u8>, out: &mut Vec<u8>) {
    let mut rest = batch.pieces().flat_map(parts);
    let mut last = rest.next().unwrap_or_default();
    for part in rest {
        ServerMessage::Part(std::mem::replace(&mut last, part)).encode(scratch, out);
    }
    // The subscriber's end checks that its reader has seen a collection's drop.
    batch.mark_drops_read();
    let last = ServerMessage::Batch {
        records: last,
        position: batch.position().clone(),
        is_compacted: batch.is_compacted,
        dropped: batch.dropped(),
    };
    last.encode(scratch, out);
}

/// Removes the entries that a subscriber may not see.
fn shown(batch: Batch) -> Batch {
    use EntryKind::{Abort, Advance, Prepare};
    batch.retain(|entry| !matches!(entry.kind, Prepare(..) | Abort(..) | Advance))
}

/// Cuts `records` to fit in frames.
fn parts(mut records: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let mut len = records.len();
        if len > PART_BYTES {
            let mut reader = record::RecordReader(records);
            while len - reader.0.len() < PART_BYTES && reader.next().is_some() {}
            len -= reader.0.len();
        }
        records.split_off(..len).filter(|part| !part.is_empty())
    })
}

/// Returns whether `records` are complete, with rising seqnos above `after` and up to `through`.
/// An old value must be followed by its change.
pub(crate) fn are_between(records: &[u8], mut after: Seqno, through: Seqno) -> bool {
    let (mut reader, mut follows_old_value) = (record::RecordReader(records), false);
    let in_order = reader.all(|entry| {
        let previous = std::mem::replace(&mut after, entry.seqno());
        match std::mem::replace(&mut follows_old_value, entry.kind == EntryKind::OldValue) {
            true => previous == entry.seqno() && entry.kind.is_change(),
            false => previous < entry.seqno(),
        }
    });
    in_order && !follows_old_value && reader.0.is_empty() && after <= through
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Part;
    use crate::change::{Edit, Entry, Metadata};
    use crate::log::Records;

    /// These bytes go on the wire, so they cannot change without a new version.
    #[test]
    fn records_have_these_bytes() {
        let mut bytes = Vec::new();
        let expiry = Entry::new(Edit::expire(b"k").at(Seqno(1)), EntryKind::Plain);
        record::append(&expiry, &mut bytes);
        assert_eq!(bytes[8..], [0, 0, 0, 0, 1, 0, 2, 0, b'k']);

        let metadata = Metadata {
            cas: 1,
            revision: 2,
            collection: 8,
            flags: 3,
            expiry: 4,
            datatype: 5,
        };
        let change = Edit::put(b"k", b"vv").with_metadata(metadata).at(Seqno(7));
        let mut bytes = Vec::new();
        record::append(
            &Entry::new(change, EntryKind::Commit(Seqno(6), Part::Only)),
            &mut bytes,
        );
        let long = |number: u64| number.to_le_bytes();
        let expected = [
            &long(7)[..],
            &[2, 0, 0, 0, 1, 0, 0, 3],
            &long(1),
            &long(2),
            &[8, 0, 0, 0, 3, 0, 0, 0, 4, 0, 0, 0, 5, 1],
            &long(6),
            b"kvv",
        ];
        assert_eq!(bytes, expected.concat());
        assert!(are_between(&bytes, Seqno(6), Seqno(7)));
        assert!(
            !are_between(&bytes, Seqno(7), Seqno(9)) && !are_between(&bytes, Seqno(0), Seqno(6))
        );
        assert!(!are_between(&bytes[..bytes.len() - 1], Seqno(6), Seqno(7)));
    }

    #[test]
    fn an_old_value_has_these_bytes_and_needs_its_change() {
        let change = Edit::put(b"k", b"new").at(Seqno(7));
        let old_value = crate::OldValue::Value(b"old").entry_before(&change);
        let (mut old, mut new) = (Vec::new(), Vec::new());
        record::append(&old_value.unwrap(), &mut old);
        record::append(&Entry::new(change, EntryKind::Plain), &mut new);
        let expected = [&[3, 0, 0, 0, 1, 0, 0, 2, 7][..], &[0; 8], b"kold"];
        assert_eq!(old[8..], expected.concat());
        let is_valid = |records: &[&[u8]]| are_between(&records.concat(), Seqno(6), Seqno(7));
        assert!(is_valid(&[&old, &new]));
        assert!(!is_valid(&[&old]) && !is_valid(&[&new, &old]) && !is_valid(&[&old, &old, &new]));
    }

    /// This covers the events that the conversations in `tests/net/formats` do not reach.
    #[test]
    fn events_have_these_bytes() {
        let check = |message: ServerMessage<'_>, kind: u8, value: &[u8]| {
            let mut bytes = Vec::new();
            message.encode(&mut Vec::new(), &mut bytes);
            let mut decoder = crate::dcp::wire::Decoder::new();
            let frame = decoder.next(&mut &bytes[..]).unwrap().unwrap();
            assert_eq!((frame.extras, frame.value), (&[kind][..], value));
        };
        check(ServerMessage::Part(b"records"), 1, b"records");
        let missing = MissingVersions {
            partition: 0,
            after: Seqno(1),
            through: Seqno(2),
        };
        let range = [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 2];
        check(ServerMessage::MissingVersions(missing), 9, &range);
        check(ServerMessage::Failed(0, "why"), 5, b"why");
        check(ServerMessage::CutShort(Position::start(0)), 4, &[4, 1]);
        for (reason, code) in [
            (EndReason::Deleted, 1),
            (EndReason::FilterEmpty, 2),
            (EndReason::StateChanged, 3),
            (EndReason::Closed, 4),
        ] {
            let position = Position::start(0);
            check(
                ServerMessage::End(StreamEnd::new(reason, position)),
                4,
                &[code],
            );
        }
    }

    /// A record for each letter: `p` is a prepare, `c` a change, and `L` one of a whole part's length.
    /// Returns the parts' letters.
    fn parts_of(letters: &str) -> Vec<String> {
        let (mut records, long) = (Vec::new(), vec![0; PART_BYTES - 17]);
        for (letter, seqno) in letters.as_bytes().chunks(1).zip(1..) {
            let (kind, value) = match letter {
                b"p" => (
                    EntryKind::Prepare(crate::DurabilityLevel::Majority, Part::Only),
                    &b"unseen"[..],
                ),
                b"a" => (EntryKind::Abort(Seqno(1), Part::Only), &[][..]),
                b"L" => (EntryKind::Plain, &long[..]),
                _ => (EntryKind::Plain, &[][..]),
            };
            record::append(
                &Entry::new(Edit::put(letter, value).at(Seqno(seqno)), kind),
                &mut records,
            );
        }
        let letters = |part| {
            record::RecordReader(part)
                .map(|entry| char::from(entry.key()[0]))
                .collect()
        };
        let batch = Batch::new(Records::owned(records), Position::start(0), None);
        shown(batch).pieces().flat_map(parts).map(letters).collect()
    }

    #[test]
    fn the_parts_have_every_change_and_no_prepare() {
        assert_eq!(parts_of("ccc"), ["ccc"]);
        assert_eq!(parts_of("pccpacp"), ["ccc"]);
        assert_eq!(parts_of("pap"), [""; 0]);
        assert_eq!(parts_of("LcLpLLc"), ["L", "cL", "L", "L", "c"]);
    }
}
