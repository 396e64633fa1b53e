//! A subscription on the wire.
//!
//! DCP drops superseded versions, sends what is not yet durable, and has no key filter. So to give
//! the very events of a local subscription, the server runs one, and sends those.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::batch::Batch;
use crate::change::{EntryKind, PartitionId, Seqno};
use crate::dcp::wire::{Frame, FrameKind};
use crate::encoding::{DecodeError, Fields};
use crate::event::{EndReason, Event, Rollback, StreamEnd};
use crate::history::{Filter, Position, Positions};
use crate::log::record;
use crate::net::control::{EVENT, HEARTBEAT_INTERVALS};
use crate::partition::Visibility;
use crate::stream::BatchMode;
use crate::subscription::Request;

/// A longer batch is sent in parts.
const PART_BYTES: usize = 256 << 10;
const MALFORMED: DecodeError = DecodeError::Damaged("the message is malformed");

// The flags of a request.
const FROM_NOW: u8 = 1;
const UNTIL_NOW: u8 = 2;
const LATEST_ONLY: u8 = 4;
const INCLUDE_BUFFERED: u8 = 8;
const HAS_PARTITIONS: u8 = 16;

// The one byte of an event's extras.
const PART: u8 = 1;
const BATCH: u8 = 2;
const ROLLBACK: u8 = 3;
const END: u8 = 4;
const FAILED: u8 = 5;
const STALLED: u8 = 6;
const DONE: u8 = 7;
const HEARTBEAT: u8 = 8;

// The flags that may follow a batch's position. The id of the collection follows the second.
const COMPACTED: u8 = 1;
const DROPS: u8 = 2;
/// Follows the reason `Closed`.
const CUT_SHORT: u8 = 1;

const REASONS: [EndReason; 5] = [
    EndReason::Reached,
    EndReason::Deleted,
    EndReason::FilterEmpty,
    EndReason::StateChanged,
    EndReason::Closed,
];

fn code_of(reason: EndReason) -> u8 {
    REASONS.iter().take_while(|&&it| it != reason).count() as u8
}

/// Both ends know the subscription's filter, so no position carries it.
fn encode_position<'a>(position: &Position, bytes: &'a mut Vec<u8>) -> &'a [u8] {
    position.clone().with_filter(None).encode(bytes);
    bytes
}

pub(crate) fn encode_positions<'a>(positions: impl IntoIterator<Item = &'a Position>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for position in positions {
        encode_position(position, &mut bytes);
    }
    bytes
}

pub(crate) fn decode_position(bytes: &[u8]) -> Result<Position, DecodeError> {
    Position::decode(&mut Fields::new(bytes))
}

pub(crate) fn decode_positions(mut fields: Fields<'_>) -> Result<Positions, DecodeError> {
    std::iter::from_fn(|| (!fields.is_empty()).then(|| Position::decode(&mut fields))).collect()
}

/// A request of version 2 is this, and then one of version 1.
pub(super) fn encode_interval(heartbeat_interval: Duration) -> [u8; 4] {
    (heartbeat_interval.as_millis() as u32).to_be_bytes()
}

/// Also returns the rest of the request. `None` if the interval is missing or out of range.
pub(crate) fn split_interval(request: &[u8]) -> Option<(Duration, &[u8])> {
    let (millis, rest) = request.split_first_chunk()?;
    let interval = Duration::from_millis(u32::from_be_bytes(*millis).into());
    HEARTBEAT_INTERVALS
        .contains(&interval)
        .then_some((interval, rest))
}

/// Its filter must have been checked.
pub(super) fn encode_request(request: &Request) -> Vec<u8> {
    let flags = [
        (request.from_now, FROM_NOW),
        (request.until_now, UNTIL_NOW),
        (request.shape == BatchMode::FilteredLatestOnly, LATEST_ONLY),
        (
            request.visibility == Visibility::Published,
            INCLUDE_BUFFERED,
        ),
        (request.partitions.is_some(), HAS_PARTITIONS),
    ];
    let mut bytes = vec![
        flags
            .iter()
            .map(|&(is_set, flag)| u8::from(is_set) * flag)
            .sum(),
    ];
    if let Some(partitions) = &request.partitions {
        bytes.extend((partitions.len() as u32).to_be_bytes());
        bytes.extend(partitions.iter().flat_map(|id| id.to_be_bytes()));
    }
    bytes.extend((request.ends.len() as u32).to_be_bytes());
    for (partition, end) in &request.ends {
        bytes.extend(partition.to_be_bytes());
        bytes.extend(end.0.to_be_bytes());
    }
    Filter::encode(request.filter.clone().shared().as_deref(), &mut bytes);
    bytes.extend(encode_positions(request.saved.iter()));
    bytes
}

pub(crate) fn decode_request(bytes: &[u8]) -> Result<Request, DecodeError> {
    let mut fields = Fields::new(bytes);
    let flags = fields.u8()?;
    if flags >= 2 * HAS_PARTITIONS {
        return Err(MALFORMED);
    }
    let mut request = Request::from_start();
    (request.from_now, request.until_now) = (flags & FROM_NOW != 0, flags & UNTIL_NOW != 0);
    if flags & LATEST_ONLY != 0 {
        request = request.latest_only();
    }
    if flags & INCLUDE_BUFFERED != 0 {
        request = request.include_buffered();
    }
    if flags & HAS_PARTITIONS != 0 {
        request.partitions = Some(
            (0..fields.u32()?)
                .map(|_| fields.u16())
                .collect::<Result<_, _>>()?,
        );
    }
    let ends = (0..fields.u32()?).map(|_| Ok((fields.u16()?, Seqno(fields.u64()?))));
    request.ends = ends.collect::<Result<BTreeMap<_, _>, _>>()?;
    request.filter = Filter::decode(&mut fields)?
        .as_deref()
        .cloned()
        .unwrap_or_default();
    request.saved = decode_positions(fields)?;
    Ok(request)
}

/// What a server says to its subscriber. Positions come without their filter.
pub(crate) enum Message<'a> {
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
    End(StreamEnd),
    /// The close has ended a stream early, at this position.
    CutShort(Position),
    Failed(PartitionId, &'a str),
    /// Nothing comes before the next resume, after this many.
    Stalled(u64),
    Done,
    /// Only from version 2 on.
    Heartbeat,
}

impl<'a> Message<'a> {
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
            Self::End(end) => {
                let at = encode_position(&end.position, scratch);
                send(END, end.partition(), at, &[code_of(end.reason())]);
            }
            Self::Failed(partition, cause) => send(
                FAILED,
                *partition,
                &[],
                String::from_iter(cause.chars().take(4096)).as_bytes(),
            ),
            Self::Stalled(resumes) => send(STALLED, 0, &[], &resumes.to_be_bytes()),
            Self::Done => send(DONE, 0, &[], &[]),
            Self::Heartbeat => send(HEARTBEAT, 0, &[], &[]),
        }
    }

    pub(super) fn decode(frame: &Frame<'a>) -> Result<Self, DecodeError> {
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
            END => Self::End(StreamEnd::new(
                *REASONS.get(usize::from(value.u8()?)).ok_or(MALFORMED)?,
                decode_position(frame.key)?,
            )),
            FAILED => Self::Failed(
                partition,
                str::from_utf8(frame.value).map_err(|_| MALFORMED)?,
            ),
            STALLED => Self::Stalled(value.u64()?),
            DONE => Self::Done,
            HEARTBEAT => Self::Heartbeat,
            _ => return Err(MALFORMED),
        })
    }
}

pub(crate) fn encode_event(event: Event, scratch: &mut Vec<u8>, out: &mut Vec<u8>) {
    match event {
        Event::Batch(batch) => encode_batch(&batch, scratch, out),
        Event::Rollback(rollback) => Message::Rollback(rollback).encode(scratch, out),
        Event::End(end) => Message::End(end).encode(scratch, out),
    }
}

/// Records are sent as they lie, so each byte is copied once.
fn encode_batch(batch: &Batch, scratch: &mut Vec<u8>, out: &mut Vec<u8>) {
    let mut parts = batch.pieces().flat_map(shown_parts);
    let mut last = parts.next().unwrap_or_default();
    for part in parts {
        Message::Part(std::mem::replace(&mut last, part)).encode(scratch, out);
    }
    // The subscriber's own end sees to it that a drop is read.
    batch.mark_drops_read();
    let last = Message::Batch {
        records: last,
        position: batch.position().clone(),
        is_compacted: batch.is_compacted,
        dropped: batch.dropped(),
    };
    last.encode(scratch, out);
}

/// The runs of `records` that a subscriber is shown, cut to fit in frames.
fn shown_parts(records: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut reader = record::RecordReader(records);
    let parts = std::iter::from_fn(move || {
        let (start, mut len) = (Some(reader.0).filter(|rest| !rest.is_empty())?, 0);
        while len < PART_BYTES {
            match reader.next().map(|entry| entry.kind) {
                Some(EntryKind::Prepare(_) | EntryKind::Abort(_) | EntryKind::Advance) => break,
                Some(_) => len = start.len() - reader.0.len(),
                None => return (len > 0).then(|| &start[..len]),
            }
        }
        Some(&start[..len])
    });
    parts.filter(|part| !part.is_empty())
}

/// Whether `records` are whole, and lead in order from above `after` to no further than `through`.
pub(super) fn are_between(records: &[u8], mut after: Seqno, through: Seqno) -> bool {
    let mut reader = record::RecordReader(records);
    let in_order = reader.all(|entry| std::mem::replace(&mut after, entry.seqno()) < entry.seqno());
    in_order && reader.0.is_empty() && after <= through
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Edit, Entry, Metadata};

    /// Other releases are at the other end, so these bytes cannot change without a new version.
    #[test]
    fn version_1_has_these_bytes() {
        let request = Request::from_now()
            .latest_only()
            .partitions([2])
            .until(2, Seqno(9))
            .key_prefix("k");
        let expected = [
            &[21, 0, 0, 0, 1, 0, 2, 0, 0, 0, 1, 0, 2][..],
            &9_u64.to_be_bytes(),
            &[1, 0, 0, 0, 1, b'k'],
        ];
        assert_eq!(encode_request(&request), expected.concat());
        for (request, flag) in [
            (Request::from_now(), 1),
            (Request::from_start().until_now(), 2),
            (Request::from_start().latest_only(), 4),
            (Request::from_start().include_buffered(), 8),
        ] {
            assert_eq!(encode_request(&request), [flag, 0, 0, 0, 0, 0]);
        }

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
        record::append(&Entry::new(change, EntryKind::Commit(Seqno(6))), &mut bytes);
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

    /// Those that the conversations in `tests/net/formats` do not reach.
    #[test]
    fn version_1_has_these_events() {
        let check = |message: Message<'_>, kind: u8, value: &[u8]| {
            let mut bytes = Vec::new();
            message.encode(&mut Vec::new(), &mut bytes);
            let mut decoder = crate::dcp::wire::Decoder::new();
            let frame = decoder.next(&mut &bytes[..]).unwrap().unwrap();
            assert_eq!((frame.extras, frame.value), (&[kind][..], value));
        };
        check(Message::Part(b"records"), 1, b"records");
        check(Message::Failed(0, "why"), 5, b"why");
        check(Message::CutShort(Position::start(0)), 4, &[4, 1]);
        for (reason, code) in [
            (EndReason::Deleted, 1),
            (EndReason::FilterEmpty, 2),
            (EndReason::StateChanged, 3),
            (EndReason::Closed, 4),
        ] {
            let position = Position::start(0);
            check(Message::End(StreamEnd::new(reason, position)), 4, &[code]);
        }
    }

    /// A record for each letter: `p` is a prepare, `c` a change, and `L` one of a whole part's length.
    /// Returns the parts' letters.
    fn parts_of(letters: &str) -> Vec<String> {
        let (mut records, long) = (Vec::new(), vec![0; PART_BYTES - 17]);
        for (letter, seqno) in letters.as_bytes().chunks(1).zip(1..) {
            let (kind, value) = match letter {
                b"p" => (
                    EntryKind::Prepare(crate::DurabilityLevel::Majority),
                    &b"unseen"[..],
                ),
                b"a" => (EntryKind::Abort(Seqno(1)), &[][..]),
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
        shown_parts(&records).map(letters).collect()
    }

    #[test]
    fn the_parts_have_every_change_and_no_prepare() {
        assert_eq!(parts_of("ccc"), ["ccc"]);
        assert_eq!(parts_of("pccpacp"), ["cc", "c"]);
        assert_eq!(parts_of("pap"), [""; 0]);
        assert_eq!(parts_of("LcLpLLc"), ["L", "cL", "L", "L", "c"]);
    }
}
