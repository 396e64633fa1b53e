//! The parser refuses invalid frames with the right status, and accepts unusual but valid ones.

use seqfeed::dcp::wire::{Body, DcpRequest, DcpResponse, ResponseBody, Status};

use crate::samples::{self, MUTATION, SEQNO_REVISION};
use crate::util::{Raw, hex, raw, with_frame};

/// Returns the status that a producer or a consumer with collections on would answer with.
fn status_of(raw: &Raw) -> Status {
    let invalid = raw.request_error(true);
    invalid.map_or(Status::SUCCESS, |invalid| invalid.status)
}

#[track_caller]
fn assert_einval(raw: &Raw, reason: &str) {
    let invalid = raw.request_error(true).unwrap();
    assert_eq!(invalid.status, Status::EINVAL, "{raw:?}");
    assert!(invalid.reason.contains(reason), "{raw:?}: {invalid}");
}

#[track_caller]
fn assert_valid_only_if(valid: bool, raw: &Raw) {
    let expected = if valid {
        Status::SUCCESS
    } else {
        Status::EINVAL
    };
    assert_eq!(status_of(raw), expected, "{raw:?}");
}

#[test]
fn other_opcodes_are_unknown_and_flush_is_unsupported() {
    for opcode in (0..=255).filter(|opcode| !matches!(opcode, 0x48 | 0x50..=0x65 | 0xe7..=0xe9)) {
        assert_eq!(
            status_of(&raw(opcode, "00").key("k")),
            Status::UNKNOWN_COMMAND
        );
    }
    assert_eq!(status_of(&raw(0x5a, "")), Status::NOT_SUPPORTED);
}

#[test]
fn extras_have_exactly_their_size() {
    for (raw, _) in samples::requests() {
        for len in (0..=255).filter(|&len| len != raw.extras.len()) {
            if !matches!((raw.opcode, len), (0x48, 0 | 4 | 8) | (0x58, 18 | 21)) {
                let mut raw = raw.clone();
                raw.extras.resize(len, 0);
                assert_valid_only_if(false, &raw);
            }
        }
    }
}

#[test]
fn a_fixed_value_has_exactly_its_size() {
    let fixed = |(raw, _): &(Raw, _)| matches!(raw.opcode, 0x56 | 0x5f) && raw.value != b"v";
    for (raw, _) in samples::requests().into_iter().filter(fixed) {
        for len in 0..64 {
            let mut resized = raw.clone();
            resized.value.resize(len, 0);
            assert_valid_only_if(len == raw.value.len(), &resized);
        }
    }
}

#[test]
fn sections_that_a_message_lacks_must_be_empty() {
    for (raw, _) in samples::requests() {
        if raw.key.is_empty() {
            assert_valid_only_if(false, &raw.clone().key("\0k"));
        }
        if raw.value.is_empty() {
            assert_valid_only_if(false, &raw.value("v"));
        }
    }
}

#[test]
fn only_documents_events_and_open_have_a_datatype() {
    for (raw, _) in samples::requests() {
        let document = matches!(raw.opcode, 0x57..=0x59 | 0x5f | 0x60);
        assert_valid_only_if(document, &raw.clone().datatype(0x07));
        assert_einval(&raw.clone().datatype(0x08), "datatype");
        if !document {
            assert_valid_only_if(raw.opcode == 0x50, &raw.datatype(0x01));
        }
    }
    assert_einval(&raw(0x50, "00000000 00000000").key("n").value("{}"), "JSON");
}

#[test]
fn a_cas_is_required_refused_or_ignored() {
    for (raw, _) in samples::requests() {
        assert_valid_only_if(raw.opcode != 0x60, &raw.clone().cas(0));
        assert_valid_only_if(!matches!(raw.opcode, 0x48 | 0x61..=0x63), &raw.cas(1));
    }
}

#[test]
fn no_change_has_seqno_zero() {
    for (raw, _) in samples::requests() {
        let offsets: &[usize] = match raw.opcode {
            0x57..=0x59 | 0x5f..=0x61 | 0x64 => &[0],
            0x62 | 0x63 => &[0, 8],
            _ => &[],
        };
        for &offset in offsets {
            let mut raw = raw.clone();
            raw.extras[offset..][..8].fill(0);
            assert_einval(&raw, "seqno is zero");
        }
    }
}

#[test]
fn each_flag_bit_is_known_or_refused() {
    for bit in (0..32).map(|shift| 1u32 << shift) {
        let open = raw(0x50, &format!("ffffffff {:08x}", bit | 0x5)).key("n");
        assert_valid_only_if(bit & 0x36d != 0, &open);
        assert_valid_only_if(bit & 0x1f7 != 0, &raw(0x51, &format!("{bit:08x}")));
        assert_valid_only_if(bit & 0x1f7 != 0, &raw(0x53, &format!("{bit:08x}{:088}", 0)));
        assert_valid_only_if(bit & 0x3f != 0, &raw(0x56, &format!("{:032}{bit:08x}", 0)));
        assert_valid_only_if(bit & 0x3 != 0, &raw(0x65, &format!("{bit:08x}")));
    }
}

#[test]
fn fields_out_of_range_are_refused() {
    let open = |flags| raw(0x50, &format!("00000000 {flags}")).key("n");
    let document = |opcode, rest: &str| raw(opcode, &format!("{SEQNO_REVISION}{rest}")).key("\0");
    let live = |opcode, rest| document(opcode, &format!("{:024}{rest}", 0)).cas(1);
    let backwards = "0000000000000002 0000000000000001 00000001";
    let cases = [
        (open("00000049"), "both ways"),
        (open("00000101"), "without xattrs"),
        (open("00000200"), "skip deletions"),
        (open("00000001").value("{}").datatype(1), "producer"),
        (raw(0x48, "00000005"), "state"),
        (raw(0x48, "00000101"), "state"),
        (raw(0x5b, "00"), "state"),
        (raw(0x5b, "05"), "state"),
        (raw(0x56, backwards), "above its end"),
        (
            raw(0x56, "00").value(hex(&format!("{backwards}{:032}", 0))),
            "above its end",
        ),
        (raw(0x56, "01").value([0; 36]), "version"),
        (raw(0x56, "03").value([0; 52]), "version"),
        (live(0x57, "0001 00"), "metadata"),
        (document(0x58, "0100"), "metadata"),
        (live(0x60, "00 00 00"), "level"),
        (live(0x60, "00 00 04"), "level"),
        (raw(0x65, "00000000"), "start or end"),
        (raw(0x65, "00000003"), "start or end"),
        (raw(0x5c, "").status(0), "response"),
    ];
    for (raw, reason) in cases {
        assert_einval(&raw, reason);
    }
}

#[test]
fn a_stream_request_has_a_value_only_with_collections() {
    let request = raw(0x53, &"00".repeat(48)).value("{}");
    let invalid = request.request_error(false).unwrap();
    assert_eq!(invalid.status, Status::EINVAL);
}

#[test]
fn a_collection_id_is_minimal_and_not_reserved() {
    let cases = [
        ("", "no last byte"),
        ("80", "no last byte"),
        ("808080808001 6b", "no last byte"),
        ("8000 6b", "padded"),
        ("888000 6b", "padded"),
        ("ffffffff10 6b", "too large"),
        ("01 6b", "reserved"),
        ("07 6b", "reserved"),
    ];
    for (key, reason) in cases {
        assert_einval(&raw(0x57, MUTATION).key(hex(key)), reason);
        assert_einval(&raw(0x62, SEQNO_REVISION).key(hex(key)), reason);
    }
}

#[test]
fn framing_infos_are_checked() {
    let close = |framing| raw(0x52, "").framing(framing);
    for framing in ["30", "220001 41ff", "f000"] {
        assert_eq!(status_of(&close(framing)), Status::UNKNOWN_FRAME_INFO);
    }
    let cases = [
        ("22 00", "overruns"),
        ("f0", "overruns"),
        ("21 00", "too short"),
        ("23 000000", "too long"),
        ("220001 220001", "two stream ids"),
        ("01 00", "barrier"),
        ("11 01", "durability"),
    ];
    for (framing, reason) in cases {
        assert_einval(&close(framing), reason);
    }
    with_frame(&close("00 220009").bytes(), |frame| {
        let request = DcpRequest::parse(frame, true).unwrap();
        assert_eq!(
            (request.stream_id, request.body),
            (Some(9), Body::CloseStream)
        );
    });
}

#[test]
fn a_response_has_the_body_that_its_opcode_and_status_demand() {
    let success = |opcode, extras| raw(opcode, extras).status(0);
    let cases = [
        raw(0x5c, ""),
        success(0x51, ""),
        success(0x51, "00000001 00"),
        success(0x51, "00000001").key("k"),
        success(0x51, "00000001").value("v"),
        success(0x53, ""),
        success(0x53, "").value([1; 17]),
        success(0x54, "00").value([1; 16]),
        success(0x48, "").value([1; 11]),
        success(0x5c, "").key("k"),
        success(0x5c, "").value("v"),
        raw(0x53, "").status(0x23),
        raw(0x53, "").status(0x23).value([1; 24]),
    ];
    for raw in cases {
        let invalid = with_frame(&raw.bytes(), |frame| DcpResponse::parse(frame).unwrap_err());
        assert_eq!(invalid.status, Status::EINVAL, "{raw:?}");
    }
}

#[test]
fn an_error_response_may_explain_itself() {
    let raw = raw(0x51, "00000001")
        .status(0x07)
        .framing("02 0010")
        .datatype(1)
        .value("{}");
    with_frame(&raw.bytes(), |frame| {
        let response = DcpResponse::parse(frame).unwrap();
        assert_eq!(
            (response.status, response.body),
            (Status::NOT_MY_VBUCKET, ResponseBody::Empty)
        );
    });
}
