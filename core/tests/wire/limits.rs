//! The encoder refuses a message that does not fit in a frame, and leaves the buffer as it was.

use seqfeed::dcp::wire::EncodeError::*;
use seqfeed::dcp::wire::*;
use seqfeed::{Branch, Seqno};

use crate::samples::{document, request};

fn encode_error(
    encode: impl FnOnce(&mut Vec<u8>) -> Result<usize, EncodeError>,
) -> Option<EncodeError> {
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
        encode_error(|out| frame.encode(out))
    };
    let key_too_long = |limit| {
        Some(KeyTooLong {
            bytes: limit + 1,
            limit,
        })
    };
    let room = MAX_FRAME_BYTES - HEADER_BYTES;
    assert_eq!(encode([255, 255, 255, 0]), None);
    assert_eq!(encode([256, 0, 0, 0]), Some(FramingTooLong(256)));
    assert_eq!(encode([0, 256, 0, 0]), Some(ExtrasTooLong(256)));
    assert_eq!(encode([1, 0, 256, 0]), key_too_long(255));
    assert_eq!(encode([0, 0, 65_535, 0]), None);
    assert_eq!(encode([0, 0, 65_536, 0]), key_too_long(65_535));
    assert_eq!(encode([0, 0, 0, room]), None);
    assert_eq!(
        encode([0, 0, 1, room]),
        Some(FrameTooLarge(MAX_FRAME_BYTES + 1))
    );
}

#[test]
fn a_stream_id_leaves_255_bytes_for_the_key_and_its_prefix() {
    let encode = |key: &[u8]| {
        let body = Body::Mutation(DcpDocument { key, ..document() });
        encode_error(|out| {
            DcpRequest {
                stream_id: Some(1),
                ..request(body)
            }
            .encode(true, out)
        })
    };
    assert_eq!(encode(&[0; 253]), None);
    let (bytes, limit) = (256, 255);
    assert_eq!(encode(&[0; 254]), Some(KeyTooLong { bytes, limit }));
}

#[test]
fn a_collection_is_never_dropped_or_sent_reserved() {
    let encode = |collection, collections| {
        let body = Body::Mutation(DcpDocument {
            collection,
            ..document()
        });
        encode_error(|out| request(body).encode(collections, out))
    };
    assert_eq!(encode(8, false), Some(CollectionsOff(8)));
    assert_eq!(encode(1, true), Some(ReservedCollection(1)));
    assert_eq!(encode(7, true), Some(ReservedCollection(7)));
}

#[test]
fn a_list_must_fit_in_a_frame() {
    let (uuid, start) = (1, Seqno(0));
    let log = vec![Branch { uuid, start }; MAX_FRAME_BYTES / 16];
    let body = ResponseBody::FailoverLog(log[..].into());
    let response = DcpResponse {
        body,
        ..DcpResponse::empty(Opcode::FAILOVER_LOG, Status::SUCCESS, 0)
    };
    let error = FrameTooLarge(HEADER_BYTES + MAX_FRAME_BYTES);
    assert_eq!(encode_error(|out| response.encode(out)), Some(error));
}
