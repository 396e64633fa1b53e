//! Generates the requests that the `producer` target sends. Most are what a real consumer would
//! send, so that an input gets past the first checks.

use seqfeed::dcp::Features;
use seqfeed::dcp::wire::{Body, Control, OpenFlags, OpenRequest, StreamFlags, StreamRequest};
use seqfeed::{PartitionInfo, Seqno};

use crate::Choices;
use crate::node::{COLLECTIONS, KEYS};
use crate::state::{REPLICA, StateFields};

/// The controls that a replica would send before its first stream.
pub const REPLICA_CONTROLS: [(&str, &str); 3] = [
    ("enable_noop", "true"),
    ("consumer_name", "b"),
    ("enable_sync_writes", "true"),
];

/// The controls of a client that takes every option.
pub const CLIENT_CONTROLS: [(&str, &str); 3] = [
    ("enable_noop", "true"),
    ("enable_stream_id", "true"),
    ("change_streams", "true"),
];

const CONTROLS: [(&str, &str); 20] = [
    ("enable_sync_writes", "true"),
    ("enable_stream_id", "true"),
    ("change_streams", "true"),
    ("enable_out_of_order_snapshots", "true_with_seqno_advanced"),
    ("backfill_order", "sequential"),
    ("connection_buffer_size", "200"),
    ("connection_buffer_size", "1"),
    ("connection_buffer_size", "0"),
    ("max_marker_version", "2.2"),
    ("force_value_compression", "true"),
    ("send_stream_end_on_client_close_stream", "true"),
    ("enable_expiry_opcode", "true"),
    ("v7_dcp_status_codes", "true"),
    ("set_noop_interval", "0.1"),
    ("set_noop_interval", "1e19"),
    ("set_priority", "low"),
    ("consumer_name", "c"),
    ("seqfeed_reports", "true"),
    ("seqfeed_heartbeat", "30"),
    ("seqfeed_default_collection", "users"),
];

pub fn open(choices: &mut Choices<'_>, features: Features) -> Body<'static> {
    let mut flags = OpenFlags::PRODUCER;
    flags.set(OpenFlags::INCLUDE_XATTRS, features.xattrs);
    if choices.one_in(8) {
        flags ^= OpenFlags::from_bits_truncate(choices.any::<u16>().into());
    }
    Body::Open(OpenRequest {
        flags,
        name: b"peer",
        json: b"",
    })
}

pub fn control<'a>((name, setting): (&'a str, &'a str)) -> Body<'a> {
    Body::Control(Control {
        name: name.as_bytes(),
        setting: setting.as_bytes(),
    })
}

/// Returns the value of a stream request.
pub fn json(choices: &mut Choices<'_>, stream_id: Option<u16>) -> Vec<u8> {
    let field = match choices.below(16) {
        ..10 => None,
        10 => Some(choices.pick(&[r#""scope":"0""#, r#""scope":"0""#, r#""scope":"8""#])),
        11..14 => Some(r#""collections":["8"]"#),
        14 => Some(r#""purge_seqno":"9","uid":"1""#),
        _ => return choices.bytes(40).into(),
    };
    let stream_id = stream_id.map(|id| format!(r#""sid":{id}"#));
    match Vec::from_iter(field.into_iter().chain(stream_id.as_deref())).join(",") {
        fields if fields.is_empty() => Vec::new(),
        fields => format!("{{{fields}}}").into(),
    }
}

pub fn stream<'a>(choices: &mut Choices<'_>, info: &PartitionInfo, json: &'a [u8]) -> Body<'a> {
    let high = info.high_seqno.0;
    let start = choices.pick(&[0, 0, high / 2, high]);
    let (before, after) = choices.pick(&[(0, 0), (0, 0), (2, 2), (0, 1)]);
    let end = choices.pick(&[u64::MAX, u64::MAX, high, high + 2]);
    let uuid = choices.pick(&info.failover_log).uuid;
    Body::StreamRequest(StreamRequest {
        flags: match choices.below(8) {
            ..5 => StreamFlags::empty(),
            5..7 => StreamFlags::TAKEOVER,
            _ => StreamFlags::from_bits_truncate(choices.any::<u16>().into()),
        },
        start: choices.near(start),
        end: Seqno(choices.mostly(end)),
        uuid: choices.mostly(uuid),
        snapshot_start: choices.near(start.saturating_sub(before)),
        snapshot_end: choices.near(start + after),
        json,
    })
}

/// Returns the report of a replica of the copy that `info` describes, at times with a later term.
pub fn report(choices: &mut Choices<'_>, info: &PartitionInfo) -> Vec<u8> {
    let state = StateFields {
        role: REPLICA,
        whole_at: 0,
        moving_to: "",
        term: info.term.saturating_add(choices.one_in(8).into()),
        history_term: info.term,
        log: &info.failover_log,
    };
    let high = choices.pick(&[0, info.high_seqno.0]);
    state.report(choices, high)
}

/// Returns the value of a request for some keys of the copy that `info` describes.
pub fn repair(choices: &mut Choices<'_>, info: &PartitionInfo) -> Vec<u8> {
    let mut value = vec![choices.mostly(1)];
    value.extend(choices.mostly(info.failover_log[0].uuid).to_be_bytes());
    value.extend(choices.near(info.high_seqno.0).0.to_be_bytes());
    for _ in 0..choices.below(4) {
        let key = choices.pick(&KEYS);
        value.extend(choices.pick(&COLLECTIONS).to_be_bytes());
        value.extend(choices.mostly(key.len() as u32).to_be_bytes());
        value.extend(key);
    }
    value
}

pub fn other<'a>(choices: &mut Choices<'a>) -> Body<'a> {
    match choices.below(8) {
        ..4 => {
            let (name, setting) = choices.pick(&CONTROLS);
            control((choices.mostly(name), choices.mostly(setting)))
        }
        4..6 => Body::CloseStream,
        6 => Body::FailoverLog,
        _ => Body::GetAllSeqnos {
            state: None,
            collection: choices.mostly(None),
        },
    }
}
