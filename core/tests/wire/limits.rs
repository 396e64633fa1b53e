//! What does not fit is refused, and leaves the buffer as it was.

use seqfeed::dcp::wire::*;
use seqfeed::{Branch, Seqno};

use crate::samples::{document, request};

fn attempt(encode: impl FnOnce(&mut Vec<u8>) -> Result<usize, EncodeError>) -> Option<EncodeError> {
    let mut out = vec![0xaa];
    let result = encode(&mut out);
    assert_eq!(out.len(), 1 + result.unwrap_or(0));
    result.err()
}

#[test]
fn each_section_of_a_frame_has_a_limit() {
    let zeros = vec![0; MAX_FRAME_BYTES];
    let encode = |[framing, extras, key, value]: [usize; 4]| {
        let [framing, extras, key, value] = [framing, extras, key, value].map(|len| &zeros[..len]);
        let frame = Frame {
            framing,
            extras,
            key,
            value,
            ..Frame::request(Opcode(1), 0, 0)
        };
        attempt(|out| frame.encode(out))
    };
    let key_too_long = |limit| {
        Some(EncodeError::KeyTooLong {
            bytes: limit + 1,
            limit,
        })
    };
    let room = MAX_FRAME_BYTES - HEADER_BYTES;
    assert_eq!(encode([255, 255, 255, 0]), None);
    assert_eq!(
        encode([256, 0, 0, 0]),
        Some(EncodeError::FramingTooLong(256))
    );
    assert_eq!(
        encode([0, 256, 0, 0]),
        Some(EncodeError::ExtrasTooLong(256))
    );
    assert_eq!(encode([1, 0, 256, 0]), key_too_long(255));
    assert_eq!(encode([0, 0, 65_535, 0]), None);
    assert_eq!(encode([0, 0, 65_536, 0]), key_too_long(65_535));
    assert_eq!(encode([0, 0, 0, room]), None);
    assert_eq!(
        encode([0, 0, 1, room]),
        Some(EncodeError::FrameTooLarge(MAX_FRAME_BYTES + 1))
    );
}

#[test]
fn a_stream_id_leaves_255_bytes_for_the_key_and_its_prefix() {
    let encode = |key: &[u8]| {
        let body = Body::Mutation(Document { key, ..document() });
        attempt(|out| {
            Request {
                stream_id: Some(1),
                ..request(body)
            }
            .encode(true, out)
        })
    };
    assert_eq!(encode(&[0; 253]), None);
    assert_eq!(
        encode(&[0; 254]),
        Some(EncodeError::KeyTooLong {
            bytes: 256,
            limit: 255
        })
    );
}

#[test]
fn a_collection_is_never_dropped_or_sent_reserved() {
    let encode = |collection, collections| {
        let body = Body::Mutation(Document {
            collection,
            ..document()
        });
        attempt(|out| request(body).encode(collections, out))
    };
    assert_eq!(encode(8, false), Some(EncodeError::CollectionsOff(8)));
    assert_eq!(encode(1, true), Some(EncodeError::ReservedCollection(1)));
    assert_eq!(encode(7, true), Some(EncodeError::ReservedCollection(7)));
}

#[test]
fn a_list_must_fit_in_a_frame() {
    let log = vec![
        Branch {
            uuid: 1,
            start: Seqno(0)
        };
        MAX_FRAME_BYTES / 16
    ];
    let body = ResponseBody::FailoverLog(log[..].into());
    let response = Response {
        body,
        ..Response::empty(Opcode::FAILOVER_LOG, Status::SUCCESS, 0)
    };
    let error = EncodeError::FrameTooLarge(HEADER_BYTES + MAX_FRAME_BYTES);
    assert_eq!(attempt(|out| response.encode(out)), Some(error));
}
