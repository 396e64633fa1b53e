//! Each message in `samples` encodes to the bytes beside it, and is parsed back from them.

use seqfeed::dcp::wire::*;

use crate::samples::{MUTATION, document, request, requests, responses};
use crate::util::{OPAQUE, Raw, encoded, hex, raw, with_frame};

fn assert_golden(raw: &Raw, request: DcpRequest<'_>, collections: bool) {
    let bytes = raw.bytes();
    assert_eq!(encoded(&request, collections), bytes, "{request:?}");
    with_frame(&bytes, |frame| {
        assert_eq!(DcpRequest::parse(frame, collections), Ok(request))
    });
}

#[test]
fn every_request_has_its_layout() {
    for (raw, body) in requests() {
        assert_golden(&raw, request(body), true);
    }
}

#[test]
fn every_response_has_its_layout() {
    for (raw, body) in responses() {
        let (opcode, status) = (Opcode(raw.opcode), Status(raw.status.unwrap()));
        let response = DcpResponse {
            opcode,
            status,
            opaque: OPAQUE,
            body,
        };
        let mut bytes = Vec::new();
        assert_eq!(response.encode(&mut bytes), Ok(bytes.len()));
        assert_eq!(bytes, raw.bytes(), "{response:?}");
        with_frame(&bytes, |frame| {
            assert_eq!(DcpResponse::parse(frame), Ok(response))
        });
    }
}

#[test]
fn a_stream_id_goes_only_on_the_messages_that_take_one() {
    for (raw, body) in requests() {
        let raw = raw.framing("22 0102");
        let request = DcpRequest {
            stream_id: Some(0x0102),
            ..request(body)
        };
        if matches!(raw.opcode, 0x52 | 0x55..=0x59 | 0x5f | 0x64 | 0x65) {
            assert_golden(&raw, request, true);
        } else {
            let refusal = EncodeError::StreamId(Opcode(raw.opcode));
            assert_eq!(request.encode(true, &mut Vec::new()), Err(refusal));
            let invalid = raw.request_error(true).unwrap();
            assert_eq!(invalid.status, Status::EINVAL);
        }
    }
}

#[test]
fn a_key_starts_with_its_collection_only_when_collections_are_on() {
    let mutation = |key: &[u8]| {
        raw(0x57, MUTATION)
            .cas(0x17)
            .datatype(1)
            .key(key)
            .value("[]")
    };
    let prefixes = [
        (0, "00"),
        (8, "08"),
        (0x7f, "7f"),
        (0x80, "8001"),
        (0x3fff, "ff7f"),
        (0x4000, "808001"),
        (0x1000_0000, "8080808001"),
        (u32::MAX, "ffffffff0f"),
    ];
    for key in [&b""[..], b"\x80k", &[b'k'; 16 << 10]] {
        let in_collection = |collection| {
            request(Body::Mutation(DcpDocument {
                collection,
                key,
                ..document()
            }))
        };
        assert_golden(&mutation(key), in_collection(0), false);
        for (collection, prefix) in prefixes {
            let raw = mutation(&[&hex(prefix), key].concat());
            assert_golden(&raw, in_collection(collection), true);
        }
    }
}

#[test]
fn credit_is_the_frame_for_stream_messages_and_two_more_for_a_prepare() {
    for (raw, body) in requests() {
        let bytes = raw.bytes();
        let credit = match raw.opcode {
            0x60 => 57 + raw.key.len() + raw.value.len(),
            0x55..=0x59 | 0x5b | 0x5f | 0x62..=0x65 => bytes.len(),
            _ => 0,
        } as u32;
        assert_eq!(body.opcode().credit(bytes.len()), credit, "{body:?}");
        let request_credit = with_frame(&bytes, |frame| frame.credit());
        assert_eq!(request_credit, credit, "{body:?}");
        let response = Frame::response(body.opcode(), Status::EINVAL, 0);
        assert_eq!(response.credit(), 0);
    }
    let with_stream_id = raw(0x55, "00000000").framing("22 0001").bytes();
    assert_eq!(
        with_frame(&with_stream_id, |frame| frame.credit()),
        24 + 3 + 4
    );
}
