//! Answers the read-only requests of a session, such as seqnos, collections and the status. They
//! read only the engine's memory and never its store, so they can run on the runtime's threads.

use std::collections::BTreeMap;

use serde_json::json;

use super::replies::{ErrorReply, Responder};
use super::state::ServerState;
use super::stats;
use crate::change::PartitionId;
use crate::cluster::{Report, Role};
use crate::dcp::wire::{Body, DcpRequest, Frame, Invalid, Opcode, Status, VbucketState};
use crate::dcp::{reply_all_seqnos, require};
use crate::engine_records::Manifest;
use crate::net::hello::VERSION;
use crate::net::protocol::{REPORTS, to_json};
use crate::net::status::{NodeJson, PartitionJson, PartitionStatus};
use crate::partition::{PartitionInfo, PartitionTable};
use crate::sync::Arc;

/// The name of the one scope, and of its first collection.
const DEFAULT: &str = "_default";
/// This is enough for a list of every partition.
const MAX_JSON_BYTES: usize = 64 << 10;

pub(super) fn answer(
    server: &ServerState,
    frame: &Frame<'_>,
    vbucket: u16,
    responder: Responder,
    out: &mut Vec<u8>,
) -> Result<(), ErrorReply> {
    let table = server.table();
    match frame.opcode {
        Opcode::PING => responder.reply(&[], out),
        Opcode::VERSION => responder.reply(VERSION.as_bytes(), out),
        Opcode::GET_ROLE => {
            let state = VbucketState::from(open_partition(table, vbucket)?.0);
            responder.reply(&(state as u32).to_be_bytes(), out);
        }
        Opcode::GET_ALL_SEQNOS => {
            require(
                !table.is_closed(),
                Invalid::new(Status::ETMPFAIL, "the engine is closed"),
            )?;
            if let Body::GetAllSeqnos { state, collection } = DcpRequest::parse(frame, false)?.body
            {
                reply_all_seqnos(table, responder.opaque, state, collection, out);
            }
        }
        Opcode::OBSERVE_SEQNO => responder.reply(&observe(table, vbucket, frame.value)?, out),
        Opcode::STAT => {
            for (key, value) in seqno_stats(table, frame.key)? {
                let value = value.to_string();
                let mut reply = responder.success();
                (reply.key, reply.value) = (key.as_bytes(), value.as_bytes());
                responder.send(reply, out);
            }
            responder.reply(&[], out);
        }
        Opcode::MANIFEST => responder.reply_json(
            Status::SUCCESS,
            &manifest_json(&newest_manifest(table)),
            out,
        ),
        Opcode::COLLECTION_ID => {
            let path = if frame.value.is_empty() {
                frame.key
            } else {
                frame.value
            };
            collection_id(&newest_manifest(table), path, responder, out)?;
        }
        opcode => return Err(Invalid::new(Status::UNKNOWN_COMMAND, why_unknown(opcode)).into()),
    }
    Ok(())
}

/// Names the features that users of Couchbase's SDKs are the likeliest to miss.
fn why_unknown(Opcode(code): Opcode) -> &'static str {
    match code {
        0x05 | 0x06 | 0x15 | 0x16 => "seqfeed has no counters; use get, and replace with the CAS",
        0x1c..=0x1e => "seqfeed has no time to live, so documents cannot expire",
        0xc5..=0xd3 => "seqfeed has no sub-document commands; read and write whole documents",
        _ => "seqfeed does not implement this command",
    }
}

/// Returns the role and the state of a partition that is open on this node.
fn open_partition(
    table: &PartitionTable,
    partition: PartitionId,
) -> Result<(Role, PartitionInfo), Invalid> {
    let exists = table.check(partition).is_ok();
    let info = exists.then(|| PartitionInfo::read(table, partition));
    info.and_then(|info| Some((info.role?, info)))
        .ok_or(Invalid::new(
            Status::NOT_MY_VBUCKET,
            "the vbucket is not here",
        ))
}

/// Returns the reply to observe seqno, which asks how far the branch `uuid` is written and durable.
fn observe(
    table: &PartitionTable,
    partition: PartitionId,
    uuid: &[u8],
) -> Result<Vec<u8>, Invalid> {
    let uuid = uuid.try_into().map(u64::from_be_bytes);
    let uuid = uuid.map_err(|_| Invalid::einval("the value must be a uuid"))?;
    let (role, info) = open_partition(table, partition)?;
    require(
        role != Role::Dead,
        Invalid::new(Status::NOT_MY_VBUCKET, "the vbucket is dead"),
    )?;
    let mut branches = info.failover_log.iter();
    let unknown = match role.follows() {
        // After a failover a client can learn of the new branch first. go-dcp exits at `KEY_ENOENT`.
        true => Invalid::new(
            Status::ETMPFAIL,
            "the replica has yet to learn of this uuid",
        ),
        false => Invalid::new(Status::KEY_ENOENT, "the vbucket has never had this uuid"),
    };
    let age = branches.position(|at| at.uuid == uuid).ok_or(unknown)?;
    let mut fields = vec![
        info.failover_log[0].uuid,
        info.durable_seqno.0,
        info.high_seqno.0,
    ];
    // An older branch is answered with how much of it has survived.
    if let Some(next) = age.checked_sub(1) {
        fields.extend([uuid, info.failover_log[next].start.0]);
    }
    let mut reply = vec![u8::from(age > 0)];
    reply.extend(partition.to_be_bytes());
    reply.extend(fields.into_iter().flat_map(u64::to_be_bytes));
    Ok(reply)
}

fn seqno_stats(table: &PartitionTable, group: &[u8]) -> Result<Vec<(String, u64)>, Invalid> {
    let unknown = Invalid::new(Status::KEY_ENOENT, "the only group is vbucket-seqno");
    let group = str::from_utf8(group).unwrap_or_default();
    let partitions = match group.strip_prefix("vbucket-seqno") {
        Some("") => Vec::from_iter(
            (0..table.count()).filter_map(|id| Some((id, open_partition(table, id).ok()?.1))),
        ),
        argument => {
            let id = argument
                .and_then(|id| id.strip_prefix(' ')?.parse().ok())
                .ok_or(unknown)?;
            vec![(id, open_partition(table, id)?.1)]
        }
    };
    let stats = partitions.into_iter().flat_map(|(id, info)| {
        let uuid = info.failover_log.first().map_or(0, |branch| branch.uuid);
        let named = [
            ("high_seqno", info.high_seqno.0),
            ("abs_high_seqno", info.high_seqno.0),
            ("last_persisted_seqno", info.durable_seqno.0),
            ("high_prepared_seqno", info.high_prepared_seqno.0),
            ("uuid", uuid),
        ];
        named.map(|(name, value)| (format!("vb_{id}:{name}"), value))
    });
    Ok(stats.collect())
}

/// Returns the newest list of collections. Each partition has its own, and a replica's can lag.
fn newest_manifest(table: &PartitionTable) -> Arc<Manifest> {
    let all = (0..table.count()).map(|partition| table.manifest(partition));
    all.max_by_key(|manifest| manifest.uid())
        .unwrap_or_default()
}

fn collections(manifest: &Manifest) -> impl Iterator<Item = (u32, &str)> {
    [(0, DEFAULT)].into_iter().chain(manifest.live())
}

fn manifest_json(manifest: &Manifest) -> Vec<u8> {
    let collections = Vec::from_iter(
        collections(manifest).map(|(id, name)| json!({"uid": format!("{id:x}"), "name": name})),
    );
    let scope = json!({"uid": "0", "name": DEFAULT, "collections": collections});
    to_json(&json!({"uid": format!("{:x}", manifest.uid()), "scopes": [scope]}))
}

fn collection_id(
    manifest: &Manifest,
    path: &[u8],
    responder: Responder,
    out: &mut Vec<u8>,
) -> Result<(), Invalid> {
    let parts = str::from_utf8(path)
        .ok()
        .and_then(|path| path.split_once('.'));
    let (scope, name) = parts.ok_or(Invalid::einval("the path must be scope.collection"))?;
    let (uid, name) = (manifest.uid(), if name.is_empty() { DEFAULT } else { name });
    let (status, context) = match collections(manifest).find(|&(_, known)| known == name) {
        _ if !["", DEFAULT].contains(&scope) => {
            (Status::UNKNOWN_SCOPE, "the only scope is _default")
        }
        None => (Status::UNKNOWN_COLLECTION, "there is no such collection"),
        Some((id, _)) => {
            let extras = [&uid.to_be_bytes()[..], &id.to_be_bytes()].concat();
            let mut reply = responder.success();
            reply.extras = &extras;
            responder.send(reply, out);
            return Ok(());
        }
    };
    let refusal = json!({"manifest_uid": format!("{uid:x}"), "error": {"context": context}});
    responder.reply_json(status, &to_json(&refusal), out);
    Ok(())
}

pub(super) fn parse_json<T: serde::de::DeserializeOwned>(
    value: &[u8],
    max_bytes: usize,
) -> Result<T, ErrorReply> {
    require(
        value.len() <= max_bytes,
        Invalid::new(Status::E2BIG, "the request is too long"),
    )?;
    serde_json::from_slice(value)
        .map_err(|cause| ErrorReply(Status::EINVAL, format!("the request is malformed: {cause}")))
}

/// Returns the value of each reply to a request for the status, or for the reports.
pub(super) fn status<'a>(
    server: &'a ServerState,
    frame: &Frame<'_>,
) -> Result<impl Iterator<Item = Vec<u8>> + use<'a>, ErrorReply> {
    let table = server.table();
    let partitions: Vec<PartitionId> = parse_json(frame.value, MAX_JSON_BYTES)?;
    for &partition in &partitions {
        table
            .check(partition)
            .map_err(|unknown| ErrorReply(Status::EINVAL, unknown.to_string()))?;
    }
    let is_for_reports = frame.opcode == REPORTS;
    let (sources, streams) = match partitions.is_empty() || is_for_reports {
        true => Default::default(),
        false => (server.config.followed(), stats::streams(server)),
    };
    let mut readers = BTreeMap::<_, Vec<_>>::new();
    for stream in streams {
        readers.entry(stream.partition).or_default().push(stream);
    }
    let node = NodeJson {
        name: server.config.name.clone(),
        partition_count: table.count(),
        partition_rule: Some(table.partitioner().rule.to_code()).filter(|&code| code != 0),
        cluster: (server.config.cluster.as_ref()).map(|it| it.name().to_owned()),
    };
    let partitions = partitions.into_iter().map(move |id| {
        let report = Report::read(table, id);
        if is_for_reports {
            return report.to_bytes();
        }
        let source = sources
            .iter()
            .find(|source| source.replicas.binary_search(&id).is_ok());
        to_json(&PartitionJson::from(PartitionStatus {
            id,
            info: PartitionInfo::read(table, id),
            source: source.map(|source| source.address.clone()),
            is_streaming: source.is_some_and(|source| source.streaming.binary_search(&id).is_ok()),
            readers: readers.get(&id).cloned().unwrap_or_default(),
            absent_replicas: report.absent_replicas(),
        }))
    });
    Ok([to_json(&node)].into_iter().chain(partitions))
}
