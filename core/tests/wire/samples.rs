//! Every message beside bytes written out from its layout, with a distinct value in each field.

use seqfeed::DurabilityLevel;
use seqfeed::dcp::wire::*;
use seqfeed::{Branch, Seqno};

use crate::util::{OPAQUE, Raw, VBUCKET, hex, raw};

pub const SEQNO_REVISION: &str = "0000000000000011 0000000000000012";
pub const MUTATION: &str = "0000000000000011 0000000000000012 00000013 00000014 00000015 0000 16";

pub fn request(body: Body<'_>) -> DcpRequest<'_> {
    DcpRequest {
        vbucket: VBUCKET,
        opaque: OPAQUE,
        stream_id: None,
        body,
    }
}

pub fn document() -> DcpDocument<'static> {
    DcpDocument {
        seqno: Seqno(0x11),
        revision: 0x12,
        cas: 0x17,
        flags: 0x13,
        expiry: 0x14,
        lock_time: 0x15,
        nru: 0x16,
        datatype: Datatype::JSON,
        collection: 0x90,
        key: b"k",
        value: b"[]",
    }
}

/// Every form of every request, with collections on.
pub fn requests() -> Vec<(Raw, Body<'static>)> {
    [setup(), small(), documents(), markers(), system_events()].concat()
}

fn setup() -> Vec<(Raw, Body<'static>)> {
    let flags = OpenFlags::PRODUCER | OpenFlags::INCLUDE_XATTRS | OpenFlags::INCLUDE_DELETE_TIMES;
    let stream = "00000084 00000000 0000000000000021 0000000000000022 0000000000000023 \
                  0000000000000024 0000000000000025";
    let open = |flags, json| {
        Body::Open(OpenRequest {
            flags,
            name: b"n",
            json,
        })
    };
    let open_frame = |extras| raw(0x50, extras).key("n");
    vec![
        (open_frame("00000000 00000025"), open(flags, &b""[..])),
        (
            open_frame("00000000 00000000").value("{}").datatype(1),
            open(OpenFlags::empty(), b"{}"),
        ),
        (
            raw(0x53, stream).value("{}"),
            Body::StreamRequest(StreamRequest {
                flags: StreamFlags::TO_LATEST | StreamFlags::IGNORE_PURGED_TOMBSTONES,
                start: Seqno(0x21),
                end: Seqno(0x22),
                uuid: 0x23,
                snapshot_start: Seqno(0x24),
                snapshot_end: Seqno(0x25),
                json: b"{}",
            }),
        ),
        (
            raw(0x5e, "").key("a").value("b"),
            Body::Control(Control {
                name: b"a",
                setting: b"b",
            }),
        ),
        (raw(0xe8, "").value("a"), Body::Repair(b"a")),
        (raw(0xe7, "").value("a"), Body::Subscribers(b"a")),
        (
            raw(0xe9, "").key("a").value("b"),
            Body::Report {
                address: b"a",
                report: b"b",
            },
        ),
    ]
}

fn small() -> Vec<(Raw, Body<'static>)> {
    let all_seqnos = |state, collection| Body::GetAllSeqnos { state, collection };
    vec![
        (raw(0x48, ""), all_seqnos(None, None)),
        (
            raw(0x48, "00000001"),
            all_seqnos(Some(VbucketState::Active), None),
        ),
        (raw(0x48, "00000000 00000009"), all_seqnos(None, Some(9))),
        (
            raw(0x48, "00000002 00000000"),
            all_seqnos(Some(VbucketState::Replica), Some(0)),
        ),
        (
            raw(0x51, "00000011"),
            Body::AddStream(StreamFlags::TAKEOVER | StreamFlags::ACTIVE_ONLY),
        ),
        (raw(0x52, ""), Body::CloseStream),
        (raw(0x54, ""), Body::FailoverLog),
        (
            raw(0x55, "00000002"),
            Body::StreamEnd(StreamEndReason::STATE_CHANGED),
        ),
        (raw(0x55, "00000063"), Body::StreamEnd(StreamEndReason(99))),
        (
            raw(0x5b, "03"),
            Body::SetVbucketState(VbucketState::Pending),
        ),
        (raw(0x5b, "04"), Body::SetVbucketState(VbucketState::Dead)),
        (raw(0x5c, ""), Body::Noop),
        (
            raw(0x5d, "01020304"),
            Body::BufferAck { bytes: 0x0102_0304 },
        ),
        (raw(0x61, "0000000000000031"), Body::SeqnoAck(Seqno(0x31))),
        (
            raw(0x64, "0000000000000032"),
            Body::SeqnoAdvanced(Seqno(0x32)),
        ),
        (raw(0x65, "00000001"), Body::OsoStart),
        (raw(0x65, "00000002"), Body::OsoEnd),
    ]
}

fn documents() -> Vec<(Raw, Body<'static>)> {
    let key = b"\x90\x01k";
    let frame = |opcode, rest: &str| {
        raw(opcode, &format!("{SEQNO_REVISION}{rest}"))
            .cas(0x17)
            .datatype(1)
            .key(key)
            .value("[]")
    };
    let tombstone = DcpDocument {
        flags: 0,
        lock_time: 0,
        nru: 0,
        ..document()
    };
    let timeless = DcpDocument {
        expiry: 0,
        ..tombstone
    };
    let deletion = |document, version| Body::Deletion { document, version };
    let prepare = |rest, deleted, level| {
        let body = Body::Prepare {
            document: document(),
            deleted,
            level,
        };
        (
            frame(0x60, &format!("00000013 00000014 00000015 16 {rest}")),
            body,
        )
    };
    let resolution = Resolution {
        prepared: Seqno(0x11),
        seqno: Seqno(0x12),
        collection: 0x90,
        key: b"k",
    };
    vec![
        (
            frame(0x57, "00000013 00000014 00000015 0000 16"),
            Body::Mutation(document()),
        ),
        (frame(0x58, "0000"), deletion(timeless, DeletionVersion::V1)),
        (
            frame(0x58, "00000014 00"),
            deletion(tombstone, DeletionVersion::V2),
        ),
        (frame(0x59, "00000014"), Body::Expiration(tombstone)),
        prepare("00 01", false, DurabilityLevel::Majority),
        prepare("01 02", true, DurabilityLevel::MajorityAndPersistOnActive),
        prepare("00 03", false, DurabilityLevel::PersistOnMajority),
        (raw(0x62, SEQNO_REVISION).key(key), Body::Commit(resolution)),
        (raw(0x63, SEQNO_REVISION).key(key), Body::Abort(resolution)),
    ]
}

fn markers() -> Vec<(Raw, Body<'static>)> {
    let v1_fields = "0000000000000041 0000000000000049 0000000a";
    let v2_0_fields = format!("{v1_fields} 0000000000000042 0000000000000043");
    let v2_2_fields = format!("{v2_0_fields} 0000000000000044 0000000000000045");
    let flags = MarkerFlags::DISK | MarkerFlags::ACK;
    let v1 = Marker {
        start: Seqno(0x41),
        end: Seqno(0x49),
        flags,
        ..Marker::default()
    };
    let v2_0 = Marker {
        version: MarkerVersion::V2_0,
        max_visible: Seqno(0x42),
        high_completed: Seqno(0x43),
        ..v1
    };
    let v2_2 = Marker {
        version: MarkerVersion::V2_2,
        purge: Seqno(0x44),
        high_prepared: Seqno(0x45),
        ..v2_0
    };
    vec![
        (raw(0x56, v1_fields), Body::Marker(v1)),
        (raw(0x56, "00").value(hex(&v2_0_fields)), Body::Marker(v2_0)),
        (raw(0x56, "02").value(hex(&v2_2_fields)), Body::Marker(v2_2)),
    ]
}

fn system_events() -> Vec<(Raw, Body<'static>)> {
    use ManifestChange::{BeginCollection, CreateScope, DropScope, EndCollection};

    let (manifest_uid, scope, collection, name) = (0x52, 0x53, 0x54, b"n");
    let frame = |id_and_version, rest| {
        let value = hex(&format!("0000000000000052 00000053 {rest}"));
        raw(0x5f, &format!("0000000000000051 {id_and_version}")).value(value)
    };
    let event = |change| {
        Body::SystemEvent(SystemEvent {
            seqno: Seqno(0x51),
            change,
        })
    };
    let begin = |max_ttl| {
        event(BeginCollection {
            manifest_uid,
            scope,
            collection,
            name,
            max_ttl,
        })
    };
    let untyped = |id, version, datatype| {
        event(ManifestChange::Raw(RawEvent {
            id,
            version,
            datatype,
            key: name,
            value: b"v",
        }))
    };
    vec![
        (frame("00000000 00", "00000054").key(name), begin(None)),
        (
            frame("00000000 01", "00000054 00000055").key(name),
            begin(Some(0x55)),
        ),
        (
            frame("00000001 00", "00000054"),
            event(EndCollection {
                manifest_uid,
                scope,
                collection,
            }),
        ),
        (
            frame("00000003 00", "").key(name),
            event(CreateScope {
                manifest_uid,
                scope,
                name,
            }),
        ),
        (
            frame("00000004 00", ""),
            event(DropScope {
                manifest_uid,
                scope,
            }),
        ),
        (
            frame("00000005 02", "").key(name).value("v"),
            untyped(5, 2, Datatype::empty()),
        ),
        (
            frame("00000000 00", "").key(name).value("v").datatype(2),
            untyped(0, 0, Datatype::SNAPPY),
        ),
    ]
}

const fn branch(uuid: u64, start: u64) -> Branch {
    let start = Seqno(start);
    Branch { uuid, start }
}

const fn high(vbucket: u16, seqno: u64) -> VbucketSeqno {
    let seqno = Seqno(seqno);
    VbucketSeqno { vbucket, seqno }
}

pub fn responses() -> Vec<(Raw, ResponseBody<'static>)> {
    // This log is out of order, which the codec does not check.
    const LOG: &[Branch] = &[branch(1, 2), branch(3, 4)];
    const SEQNOS: &[VbucketSeqno] = &[high(1, 2), high(3, 4)];
    let log = hex("0000000000000001 0000000000000002 0000000000000003 0000000000000004");
    let seqnos = hex("0001 0000000000000002 0003 0000000000000004");
    vec![
        (raw(0x50, "").status(0), ResponseBody::Empty),
        (
            raw(0x51, "00000061").status(0),
            ResponseBody::StreamOpaque(0x61),
        ),
        (raw(0x51, "").status(0x23), ResponseBody::Empty),
        (
            raw(0x53, "").status(0).value(&log),
            ResponseBody::FailoverLog(LOG.into()),
        ),
        (
            raw(0x53, "").status(0x23).value(&log[..8]),
            ResponseBody::Rollback(Seqno(1)),
        ),
        (raw(0x53, "").status(0x07), ResponseBody::Empty),
        (
            raw(0x54, "").status(0).value(&log),
            ResponseBody::FailoverLog(LOG.into()),
        ),
        (
            raw(0x48, "").status(0).value(seqnos),
            ResponseBody::AllSeqnos(SEQNOS.into()),
        ),
        (
            raw(0x48, "").status(0),
            ResponseBody::AllSeqnos(SEQNOS[..0].into()),
        ),
        (
            raw(0xe8, "").status(0).value("a"),
            ResponseBody::Repair(b"a"),
        ),
        (raw(0xee, "").status(0xffff), ResponseBody::Empty),
    ]
}

/// Every message above, encoded.
pub fn all_bytes() -> Vec<Vec<u8>> {
    let requests = requests().into_iter().map(|(raw, _)| raw);
    let responses = responses().into_iter().map(|(raw, _)| raw);
    let flexible = raw(0x57, MUTATION).framing("22 0102").key("\0k").value("v");
    requests
        .chain(responses)
        .chain([flexible])
        .map(|raw| raw.bytes())
        .collect()
}
