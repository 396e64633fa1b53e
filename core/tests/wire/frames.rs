//! Frames and their framing extras have the protocol's layout, and `Debug` hides their values.

use seqfeed::dcp::wire::*;

use crate::samples;
use crate::util::{OPAQUE, hex, raw, with_frame};

#[test]
fn all_four_magics_have_their_layout() {
    let status = Status(0x0102);
    let request = FrameKind::Request { vbucket: 0x0102 };
    let response = FrameKind::Response { status };
    let cases = [
        (request, "", "80 ee 0002 01 f1 0102 00000006"),
        (response, "", "81 ee 0002 01 f1 0102 00000006"),
        (request, "1103", "08 ee 02 02 01 f1 0102 00000008"),
        (response, "1103", "18 ee 02 02 01 f1 0102 00000008"),
    ];
    for (kind, framing, start) in cases {
        let bytes = hex(&format!(
            "{start} a1b2c3d4 0807060504030201 {framing} 65 6b6b 767676"
        ));
        let expected = Frame {
            kind,
            opcode: Opcode(0xee),
            datatype: Datatype::from_bits_retain(0xf1),
            opaque: OPAQUE,
            cas: 0x0807_0605_0403_0201,
            framing: &hex(framing),
            extras: b"e",
            key: b"kk",
            value: b"vvv",
        };
        with_frame(&bytes, |frame| assert_eq!(*frame, expected));
        let mut out = vec![0xaa];
        assert_eq!(expected.encode(&mut out), Ok(bytes.len()));
        assert_eq!(out, [&[0xaa], &bytes[..]].concat());
        assert_eq!(expected.wire_len(), bytes.len());
    }
}

#[test]
fn a_flexible_frame_without_framing_extras_is_a_classic_one() {
    let classic = raw(0x01, "00").key("k").bytes();
    let flexible = [&[0x08], &classic[1..]].concat();
    let mut out = Vec::new();
    with_frame(&flexible, |frame| frame.encode(&mut out).unwrap());
    assert_eq!(out, classic);
}

#[test]
fn a_nibble_of_fifteen_takes_another_byte() {
    let long = [7; 17];
    let framing = [
        &hex("00 f1 ff aa 3f 00"),
        &long[..15],
        &hex("ff 01 02"),
        &long,
    ]
    .concat();
    let frame = Frame {
        framing: &framing,
        ..Frame::request(Opcode(1), 0, 0)
    };
    let expected = [(0, &[][..]), (270, &[0xaa]), (3, &long[..15]), (16, &long)];
    let expected = expected.map(|(id, data)| Ok(FrameInfo { id, data }));
    assert_eq!(frame.infos().collect::<Vec<_>>(), expected);
}

#[test]
fn an_overrun_is_the_last_info() {
    for framing in ["00 13 0000", "00 f0", "00 0f", "00 ff 00", "00 0f 00 00"] {
        let frame = Frame {
            framing: &hex(framing),
            ..Frame::request(Opcode(1), 0, 0)
        };
        let ids = frame
            .infos()
            .map(|info| info.map(|info| info.id).map_err(|error| error.status));
        assert_eq!(
            ids.collect::<Vec<_>>(),
            [Ok(0), Err(Status::EINVAL)],
            "{framing}"
        );
    }
}

#[test]
fn codes_print_their_names() {
    let text = format!(
        "{:?}",
        (Opcode(0x57), Opcode(0x4f), Status(0x23), Status(0x1234))
    );
    assert_eq!(text, "(MUTATION, Opcode(0x4f), ROLLBACK, Status(0x1234))");
}

#[test]
fn debug_escapes_keys_and_hides_values() {
    let (key, value) = (b"a\n", b"secret");
    let frame = Frame {
        key,
        value,
        ..Frame::request(Opcode(1), 0, 0)
    };
    let event = RawEvent {
        id: 5,
        version: 2,
        datatype: Datatype::empty(),
        key,
        value,
    };
    let document = DcpDocument {
        key,
        value,
        ..samples::document()
    };
    let open = OpenRequest {
        name: key,
        json: value,
        ..OpenRequest::default()
    };
    let control = Control {
        name: key,
        setting: value,
    };
    let messages: [&dyn std::fmt::Debug; 5] = [&frame, &event, &document, &open, &control];
    for message in messages {
        let text = format!("{message:?}");
        assert!(text.contains(r#""a\n""#), "{text}");
        assert!(text.contains("<6 bytes>"), "{text}");
        assert!(!text.contains("secret"), "{text}");
        assert!(!text.contains("115, 101"), "{text}");
    }
}
