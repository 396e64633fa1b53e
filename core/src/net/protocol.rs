//! The requests that seqfeed adds to Couchbase's protocol, and the JSON of error replies. Both ends
//! of a connection use these. `docs/protocol.md` describes the bytes.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::coordinated::ClusterRequest;
use super::error::Error;
use crate::change::PartitionId;
use crate::cluster::Role;
use crate::cluster::commands::{FollowMode, RoleSteps};
use crate::dcp::wire::{Datatype, Frame, FrameKind, Invalid, Opcode, Status};
use crate::durability::Topology;

/// The server replies with its named subscribers, as JSON.
pub(super) const LIST_SUBSCRIBERS: Opcode = Opcode(0xe3);
/// Takes a subscriber's name as its key.
pub(super) const DROP_SUBSCRIBER: Opcode = Opcode(0xe4);
/// Takes a named subscription's positions. Only a refusal is answered.
pub(super) const ACKNOWLEDGE: Opcode = Opcode(0xe5);
/// Ends a subscription. The server replies once it has saved what was acknowledged.
pub(super) const UNSUBSCRIBE: Opcode = Opcode(0xe6);
/// A key is the subscriber's name.
pub(super) const SUBSCRIBE: Opcode = Opcode(0xea);
pub(super) const EVENT: Opcode = Opcode(0xeb);
/// Resumes a stream after a rollback. With no position, it is a subscriber's heartbeat.
pub(super) const RESUME: Opcode = Opcode(0xec);
/// Takes a list of partitions. The server replies for the node, and then for each partition.
pub(super) const STATUS: Opcode = Opcode(0xed);
/// Takes an [`AdminRequest`]. The server sends empty replies as heartbeats, and then the outcome.
pub(super) const ADMIN: Opcode = Opcode(0xee);
/// As [`STATUS`], but each partition is answered with its report.
pub(super) const REPORTS: Opcode = Opcode(0xef);

/// How often a server shows that it is still running an admin request.
pub(super) const ADMIN_HEARTBEAT: Duration = Duration::from_secs(2);
/// How long another node may be silent before it is taken to be down.
pub(super) const PEER_TIMEOUT: Duration = Duration::from_secs(12);
/// The one version of our own requests. It also governs their replies, events and resumes.
const VERSION: u8 = 2;
/// The intervals between heartbeats that a subscriber may ask for.
pub(super) const HEARTBEAT_INTERVALS: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(30);
/// Either end of a subscription gives up after this many intervals of silence.
pub(super) const MISSED_HEARTBEATS: u32 = 6;

/// Returns the extras of a request: the version for our own requests, and otherwise none.
pub(super) fn extras_of(opcode: Opcode) -> &'static [u8] {
    match opcode {
        SUBSCRIBE | STATUS | ADMIN | REPORTS | LIST_SUBSCRIBERS | DROP_SUBSCRIBER => &[VERSION],
        _ => &[],
    }
}

/// Refuses one of our own requests in any other version, and names the end to upgrade.
pub(super) fn check_version(request: &Frame<'_>) -> Result<(), Invalid> {
    let reason = match request.extras {
        _ if extras_of(request.opcode).is_empty() => return Ok(()),
        [VERSION] => return Ok(()),
        [version, ..] if *version > VERSION => {
            "the request is from a newer release of seqfeed; upgrade the server"
        }
        [1..VERSION] => {
            "the request is from an older release of seqfeed; upgrade the program that sent it"
        }
        _ => return Err(Invalid::einval("the extras must be a version")),
    };
    Err(Invalid::new(Status::NOT_SUPPORTED, reason))
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum AdminRequest {
    /// Steps that another node has decided on. The outcome is one result for each.
    Steps(RoleSteps),
    /// A command for the server to run. The outcome is the partitions that it changed, or else
    /// those that it was refused for.
    Run {
        partitions: Vec<PartitionId>,
        command: AdminCommand,
    },
    /// As `Steps`, from a coordinator. A node that has one takes no others.
    CoordinatedSteps(RoleSteps),
    /// Has the server take these partitions over from their source, which has permitted that.
    Receive(Vec<PartitionId>),
    Cluster(ClusterRequest),
    /// Has the host add a collection with this name.
    CreateCollection(String),
    /// Has the host drop the collection with this id. A name would not do: a repeated request could
    /// then drop a later collection of that name.
    DropCollection(u32),
}

/// Each command stands for the method of `Client` with the same name.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum AdminCommand {
    SetRole(Role),
    Promote {
        others: Vec<String>,
        accepts_loss: bool,
    },
    Confirm,
    CommitInherited,
    SetTopology(Option<Topology>),
    Follow {
        source: String,
        mode: FollowMode,
    },
    TakeOver {
        source: String,
        own_address: Option<String>,
    },
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("our messages have only text as keys")
}

/// Returns the value of an error reply, in the form that Couchbase's clients show to their users.
pub(super) fn explanation(message: &str) -> Vec<u8> {
    to_json(&serde_json::json!({"error": {"context": message}}))
}

/// Returns the value of the error reply to a connection past the limit.
pub(super) fn connection_limit_json(limit: usize) -> Vec<u8> {
    let message = Error::TooManyConnections { limit }.to_string();
    to_json(&serde_json::json!({"error": {"context": message}, "max_connections": limit}))
}

/// Returns the server's limit on connections, if `reply` reports that it has been reached.
pub(super) fn connection_limit_in(reply: &Frame<'_>) -> Option<usize> {
    let status = Status::EBUSY;
    if reply.kind != (FrameKind::Response { status }) {
        return None;
    }
    let json: serde_json::Value = serde_json::from_slice(reply.value).ok()?;
    json["max_connections"].as_u64()?.try_into().ok()
}

/// Returns the status and the explanation of a reply that is not a success.
pub(super) fn refusal_in(reply: &Frame<'_>) -> Option<(Status, String)> {
    const MAX_EXPLANATION_BYTES: usize = 64 << 10;
    let FrameKind::Response { status } = reply.kind else {
        return None;
    };
    if status == Status::SUCCESS {
        return None;
    }
    if reply.value.len() <= MAX_EXPLANATION_BYTES
        && reply.datatype == Datatype::JSON
        && let Ok(json) = serde_json::from_slice::<serde_json::Value>(reply.value)
        && let Some(context) = json["error"]["context"].as_str()
    {
        return Some((status, context.to_owned()));
    }
    Some((status, format!("the server answered {status:?}")))
}
