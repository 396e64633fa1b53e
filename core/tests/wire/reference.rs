//! Reference frames that are kept outside the repository. `SEQFEED_FRAMES` names their file: a
//! JSON list, in which each frame has a `name`, its bytes as `hex`, and the `fields` that they mean.

use std::{env, fs};

use seqfeed::dcp::wire::*;
use serde_json::{Value, json};

use crate::util::{encoded, hex, with_frame};

#[test]
#[ignore = "it needs a file of frames"]
fn reference_frames_decode_to_their_fields_and_encode_back() {
    let path = env::var_os("SEQFEED_FRAMES").expect("SEQFEED_FRAMES names no file");
    let entries: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert!(!entries.is_empty());
    for entry in entries {
        let bytes = hex(entry["hex"].as_str().unwrap());
        with_frame(&bytes, |frame| check(&entry, &bytes, frame));
    }
}

fn check(entry: &Value, bytes: &[u8], frame: &Frame<'_>) {
    let (name, expected) = (&entry["name"], entry["fields"].as_object().unwrap());
    let mut from_frame = Vec::new();
    frame.encode(&mut from_frame).unwrap();
    assert_eq!(from_frame, bytes, "{name}");

    let mut from_message = Vec::new();
    let message_fields = match frame.kind {
        FrameKind::Request { .. } => {
            let collections = expected.contains_key("collection_id");
            let request = DcpRequest::parse(frame, collections).unwrap();
            from_message = encoded(&request, collections);
            let common = json!({ "vbucket": request.vbucket, "stream_id": request.stream_id });
            [common, request_fields(request.body)]
        }
        FrameKind::Response { .. } => {
            let response = DcpResponse::parse(frame).unwrap();
            response.encode(&mut from_message).unwrap();
            [
                json!({ "status": response.status.0 }),
                response_fields(response.body),
            ]
        }
    };
    assert_eq!(from_message, bytes, "{name}");

    let frame_fields = frame_fields(frame, from_frame[0]);
    for (field, value) in expected {
        let found = message_fields
            .iter()
            .chain([&frame_fields])
            .find_map(|all| all.get(field));
        assert_eq!(found, Some(value), "{field} of {name}");
    }
}

fn frame_fields(frame: &Frame<'_>, magic: u8) -> Value {
    let digits = |byte: &u8| format!("{byte:02x}");
    let to_hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(digits));
    json!({
        "magic": magic, "opcode": frame.opcode.0, "datatype": frame.datatype.bits(),
        "opaque": frame.opaque, "cas": frame.cas, "body_len": frame.wire_len() - HEADER_BYTES,
        "framing_len": frame.framing.len(), "extras_len": frame.extras.len(),
        "key_len": frame.key.len(), "key_hex": to_hex(frame.key), "value_hex": to_hex(frame.value),
        // The codec has no field for these, and writes zeros.
        "reserved": 0, "nmeta": 0, "unused": 0,
    })
}

fn request_fields(body: Body<'_>) -> Value {
    match body {
        Body::CloseStream | Body::FailoverLog | Body::Noop | Body::Control(_) => json!({}),
        Body::GetAllSeqnos { state, collection } => {
            json!({ "state": state.map_or(0, |state| state as u8), "collection_id": collection })
        }
        Body::Open(open) => json!({ "flags": open.flags.bits() }),
        Body::AddStream(flags) => json!({ "flags": flags.bits() }),
        Body::StreamRequest(stream) => json!({
            "flags": stream.flags.bits(), "vb_uuid": stream.uuid,
            "start_seqno": stream.start.0, "end_seqno": stream.end.0,
            "snap_start": stream.snapshot_start.0, "snap_end": stream.snapshot_end.0,
        }),
        Body::StreamEnd(reason) => json!({ "reason": reason.0 }),
        Body::Marker(marker) => json!({
                   "version": match marker.version {
                       MarkerVersion::V1 => None,
                       MarkerVersion::V2_0 => Some(0),
                       MarkerVersion::V2_2 => Some(2),
                MarkerVersion::Seqfeed => Some(0xe0),
                   },
                   "start_seqno": marker.start.0, "end_seqno": marker.end.0, "flags": marker.flags.bits(),
                   "max_visible_seqno": marker.max_visible.0, "purge_seqno": marker.purge.0,
                   "high_completed_seqno": marker.high_completed.0,
                   "high_prepared_seqno": marker.high_prepared.0,
               }),
        Body::Mutation(document) | Body::Deletion { document, .. } | Body::Expiration(document) => {
            document_fields(document)
        }
        Body::Prepare {
            document,
            deleted,
            level,
        } => {
            let mut fields = document_fields(document);
            fields["deleted"] = json!(u8::from(deleted));
            fields["level"] = json!(level as u8);
            fields
        }
        Body::SetVbucketState(state) => json!({ "state": state as u8 }),
        Body::BufferAck { bytes } => json!({ "bytes": bytes }),
        Body::SystemEvent(event) => {
            let mut fields = change_fields(event.change);
            fields["by_seqno"] = json!(event.seqno.0);
            fields
        }
        Body::SeqnoAck(seqno) => json!({ "prepared_seqno": seqno.0 }),
        Body::Commit(commit) => {
            json!({ "prepared_seqno": commit.prepared.0, "commit_seqno": commit.seqno.0 })
        }
        Body::Abort(abort) => {
            json!({ "prepared_seqno": abort.prepared.0, "abort_seqno": abort.seqno.0 })
        }
        Body::SeqnoAdvanced(seqno) => json!({ "by_seqno": seqno.0 }),
        Body::OsoStart => json!({ "flags": 1 }),
        Body::OsoEnd => json!({ "flags": 2 }),
        Body::Report { .. } | Body::Repair(_) | Body::Subscribers(_) => {
            panic!("stock DCP has no such request")
        }
    }
}

fn document_fields(document: DcpDocument<'_>) -> Value {
    json!({
        "by_seqno": document.seqno.0, "rev_seqno": document.revision, "cas": document.cas,
        "flags": document.flags, "expiry": document.expiry, "delete_time": document.expiry,
        "lock_time": document.lock_time, "nru": document.nru,
        "datatype": document.datatype.bits(), "collection_id": document.collection,
    })
}

fn change_fields(change: ManifestChange<'_>) -> Value {
    match change {
        ManifestChange::BeginCollection {
            manifest_uid,
            scope,
            collection,
            max_ttl,
            ..
        } => json!({
            "event": 0, "version": u8::from(max_ttl.is_some()), "manifest_uid": manifest_uid,
            "scope_id": scope, "collection_id": collection, "max_ttl": max_ttl,
        }),
        ManifestChange::EndCollection {
            manifest_uid,
            scope,
            collection,
        } => json!({
            "event": 1, "version": 0, "manifest_uid": manifest_uid,
            "scope_id": scope, "collection_id": collection,
        }),
        ManifestChange::CreateScope {
            manifest_uid,
            scope,
            ..
        } => {
            json!({ "event": 3, "version": 0, "manifest_uid": manifest_uid, "scope_id": scope })
        }
        ManifestChange::DropScope {
            manifest_uid,
            scope,
        } => {
            json!({ "event": 4, "version": 0, "manifest_uid": manifest_uid, "scope_id": scope })
        }
        ManifestChange::Raw(raw) => json!({ "event": raw.id, "version": raw.version }),
    }
}

fn response_fields(body: ResponseBody<'_>) -> Value {
    match body {
        ResponseBody::Repair(_) => panic!("stock DCP has no repair"),
        ResponseBody::Empty => json!({}),
        ResponseBody::StreamOpaque(opaque) => json!({ "stream_opaque": opaque }),
        ResponseBody::Rollback(seqno) => json!({ "rollback_seqno": seqno.0 }),
        ResponseBody::FailoverLog(log) => {
            let log = log
                .iter()
                .map(|branch| json!({ "vb_uuid": branch.uuid, "seqno": branch.start.0 }));
            json!({ "failover_log": log.collect::<Value>() })
        }
        ResponseBody::AllSeqnos(all) => {
            let all = all
                .iter()
                .map(|high| json!({ "vbucket": high.vbucket, "seqno": high.seqno.0 }));
            json!({ "seqnos": all.collect::<Value>() })
        }
    }
}
