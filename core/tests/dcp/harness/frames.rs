//! Builds frames, and describes them in short strings that tests compare.

use seqfeed::dcp::wire::{
    Body, Control, DcpDocument, DcpRequest, DcpResponse, Decoder, Frame, FrameKind, ManifestChange,
    Marker, MarkerFlags, Opcode, Resolution, ResponseBody, Status, StreamFlags, StreamRequest,
};
use seqfeed::{DurabilityLevel, Seqno};

/// One encoded frame.
pub type Bytes = Vec<u8>;

pub fn split(mut bytes: &[u8]) -> Vec<Bytes> {
    let (mut decoder, mut frames) = (Decoder::new(), Vec::new());
    while let Some(frame) = decoder.next(&mut bytes).unwrap() {
        let mut encoded = Vec::new();
        frame.encode(&mut encoded).unwrap();
        frames.push(encoded);
    }
    assert!(!decoder.is_mid_frame(), "only whole frames are sent");
    frames
}

pub fn with_frame<T>(mut bytes: &[u8], read: impl FnOnce(&Frame<'_>) -> T) -> T {
    read(&Decoder::new().next(&mut bytes).unwrap().unwrap())
}

pub fn opcode_of(bytes: &[u8]) -> Opcode {
    with_frame(bytes, |frame| frame.opcode)
}

pub fn opaque_of(bytes: &[u8]) -> u32 {
    with_frame(bytes, |frame| frame.opaque)
}

pub fn request_in(vbucket: u16, opaque: u32, body: Body<'_>) -> Bytes {
    let mut bytes = Vec::new();
    DcpRequest {
        vbucket,
        opaque,
        stream_id: None,
        body,
    }
    .encode(true, &mut bytes)
    .unwrap();
    bytes
}

pub fn response(opcode: Opcode, status: Status, opaque: u32, body: ResponseBody<'_>) -> Bytes {
    let mut bytes = Vec::new();
    DcpResponse {
        opcode,
        status,
        opaque,
        body,
    }
    .encode(&mut bytes)
    .unwrap();
    bytes
}

pub fn control<'a>(name: &'a str, setting: &'a str) -> Body<'a> {
    Body::Control(Control {
        name: name.as_bytes(),
        setting: setting.as_bytes(),
    })
}

/// Returns a request with no end, from a consistent point.
pub fn from(uuid: u64, start: u64) -> StreamRequest<'static> {
    StreamRequest {
        flags: StreamFlags::empty(),
        start: Seqno(start),
        end: Seqno::MAX,
        uuid,
        snapshot_start: Seqno(start),
        snapshot_end: Seqno(start),
        json: b"",
    }
}

pub fn marker(start: u64, end: u64, flags: MarkerFlags) -> Body<'static> {
    Body::Marker(Marker {
        start: Seqno(start),
        end: Seqno(end),
        flags,
        ..Marker::default()
    })
}

pub fn memory(start: u64, end: u64) -> Body<'static> {
    marker(start, end, MarkerFlags::MEMORY)
}

pub fn disk(start: u64, end: u64) -> Body<'static> {
    marker(start, end, MarkerFlags::DISK)
}

pub fn document(seqno: u64, key: &str) -> DcpDocument<'_> {
    DcpDocument {
        seqno: Seqno(seqno),
        cas: 1,
        key: key.as_bytes(),
        value: b"v",
        ..DcpDocument::default()
    }
}

pub fn mutation(seqno: u64, key: &str) -> Body<'_> {
    Body::Mutation(document(seqno, key))
}

pub fn prepare(seqno: u64, key: &str) -> Body<'_> {
    Body::Prepare {
        document: document(seqno, key),
        deleted: false,
        level: DurabilityLevel::Majority,
    }
}

pub fn resolution(prepared: u64, seqno: u64, key: &str) -> Resolution<'_> {
    Resolution {
        prepared: Seqno(prepared),
        seqno: Seqno(seqno),
        collection: 0,
        key: key.as_bytes(),
    }
}

pub fn describe(bytes: &[u8]) -> String {
    with_frame(bytes, |frame| match frame.kind {
        FrameKind::Response { status } => match DcpResponse::parse(frame).unwrap().body {
            ResponseBody::Rollback(to) => format!("rollback {to}"),
            _ => format!("{:?} {status:?}", frame.opcode),
        },
        FrameKind::Request { .. } => {
            // Our keys are text, which as a collection prefix would be a collection of 32 or more.
            let collections = frame.key.first().is_none_or(|&byte| byte < b' ');
            let request = DcpRequest::parse(frame, collections).unwrap();
            let stream_id = request.stream_id.map(|id| format!("{id}:"));
            stream_id.unwrap_or_default() + &describe_body(&request.body)
        }
    })
}

fn describe_body(body: &Body<'_>) -> String {
    match *body {
        Body::Marker(marker) => {
            let source = if marker.flags.contains(MarkerFlags::DISK) {
                "disk"
            } else {
                "memory"
            };
            let history = MarkerFlags::HISTORY | MarkerFlags::MAY_DUPLICATE_KEYS;
            let history = match marker.flags & history {
                flags if flags == history => " history",
                flags if flags.is_empty() => "",
                flags => panic!("{flags:?} is only one of the history flags"),
            };
            format!("{source}{history} {}-{}", marker.start, marker.end)
        }
        Body::Mutation(document) => format!("put {}", document.seqno),
        Body::Deletion { document, .. } => format!("delete {}", document.seqno),
        Body::Expiration(document) => format!("expire {}", document.seqno),
        Body::Prepare { document, .. } => format!("prepare {}", document.seqno),
        Body::Commit(step) => format!("commit {} of {}", step.seqno, step.prepared),
        Body::Abort(step) => format!("abort {} of {}", step.seqno, step.prepared),
        Body::SeqnoAdvanced(seqno) => format!("advance {seqno}"),
        Body::SystemEvent(event) => match event.change {
            ManifestChange::BeginCollection { collection, .. } => {
                format!("create {} #{collection}", event.seqno)
            }
            ManifestChange::EndCollection { collection, .. } => {
                format!("drop {} #{collection}", event.seqno)
            }
            other => format!("{other:?}"),
        },
        Body::SetVbucketState(state) => format!("become {state:?}"),
        Body::StreamEnd(reason) => format!("end {reason:?}"),
        Body::StreamRequest(r) => format!(
            "request {} in {}-{}",
            r.start, r.snapshot_start, r.snapshot_end
        ),
        Body::SeqnoAck(seqno) => format!("ack {seqno}"),
        Body::BufferAck { bytes } => format!("credit {bytes}"),
        _ => format!("{:?}", body.opcode()),
    }
}

pub fn describe_all<'a>(frames: impl IntoIterator<Item = &'a Bytes>) -> String {
    Vec::from_iter(frames.into_iter().map(|frame| describe(frame))).join(", ")
}
