//! The requests that seqfeed adds to the protocol, their version, and the JSON of its orders.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::Error;
use crate::change::PartitionId;
use crate::cluster::Role;
use crate::cluster::commands::{FollowMode, RoleSteps};
use crate::dcp::wire::{Datatype, Frame, FrameKind, Invalid, Opcode, Status};
use crate::durability::Topology;

pub(super) const SUBSCRIBE: Opcode = Opcode(0xea);
pub(super) const EVENT: Opcode = Opcode(0xeb);
/// With no position, it is a subscriber's heartbeat.
pub(super) const RESUME: Opcode = Opcode(0xec);
/// Takes a list of partitions. Answered with the node, and then with each of them.
pub(super) const STATUS: Opcode = Opcode(0xed);
/// Takes an [`Order`]. Answered with an empty frame now and then, and at last with its outcome.
pub(super) const ORDER: Opcode = Opcode(0xee);
/// As [`STATUS`], but each partition is answered with its report.
pub(super) const REPORTS: Opcode = Opcode(0xef);

/// How often a server shows that it is still carrying out an order.
pub(super) const ORDER_HEARTBEAT: Duration = Duration::from_secs(2);
/// How long another node may be silent before it is given up.
pub(super) const SILENCE: Duration = Duration::from_secs(12);
pub(super) const ORDER_VERSION: u8 = 2;
/// The intervals between heartbeats that a subscriber may ask for.
pub(super) const HEARTBEAT_INTERVALS: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(30);
/// Either end of a subscription gives up after this many intervals of silence.
pub(super) const MISSED_HEARTBEATS: u32 = 6;

/// The extras of a request: its version, if it has one. That also governs all that follows from
/// it, which is its replies, events and resumes.
pub(super) fn extras_of(opcode: Opcode) -> &'static [u8] {
    match opcode {
        STATUS => &[1],
        SUBSCRIBE => &[2],
        ORDER | REPORTS => &[ORDER_VERSION],
        _ => &[],
    }
}

pub(super) fn check_version(request: &Frame<'_>) -> Result<(), Invalid> {
    let refuse = |reason| Err(Invalid::new(Status::NOT_SUPPORTED, reason));
    match (request.extras, extras_of(request.opcode)) {
        (theirs, ours) if ours.is_empty() || theirs == ours => Ok(()),
        ([1], _) if request.opcode == SUBSCRIBE => Ok(()),
        ([theirs, ..], [ours]) if theirs > ours => {
            refuse("the request is from a newer release of seqfeed; upgrade the server")
        }
        ([1..=u8::MAX], _) => refuse(
            "the request is from an older release of seqfeed, whose changes of role are not safe; upgrade the tool or node that sent it",
        ),
        _ => Err(Invalid::einval("the extras must be a version")),
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Order {
    /// Steps that another node has decided on. The outcome is one result for each.
    Steps(RoleSteps),
    /// A command for the server to run. The outcome is the partitions that it changed, or else
    /// those that it was refused for.
    Run {
        partitions: Vec<PartitionId>,
        command: Command,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Command {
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

/// The value of a refusal, in the form that Couchbase's clients show to their users.
pub(super) fn explanation(message: &str) -> Vec<u8> {
    to_json(&serde_json::json!({"error": {"context": message}}))
}

/// The value of the refusal of a connection past the limit.
pub(super) fn no_place(limit: usize) -> Vec<u8> {
    let message = Error::TooManyConnections { limit }.to_string();
    to_json(&serde_json::json!({"error": {"context": message}, "max_connections": limit}))
}

/// The server's limit on connections, if `reply` says that it has been reached.
pub(super) fn connection_limit_in(reply: &Frame<'_>) -> Option<usize> {
    #[derive(Deserialize)]
    struct NoPlace {
        max_connections: usize,
    }
    let value = (reply.kind
        == FrameKind::Response {
            status: Status::EBUSY,
        })
    .then_some(reply.value)?;
    let NoPlace { max_connections } = serde_json::from_slice(value).ok()?;
    Some(max_connections)
}

/// The status and the explanation of a reply that is not a success.
pub(super) fn refusal_in(reply: &Frame<'_>) -> Option<(Status, String)> {
    const MAX_EXPLANATION_BYTES: usize = 64 << 10;
    let FrameKind::Response { status } = reply.kind else {
        return None;
    };
    (status != Status::SUCCESS).then(|| {
        let json = Some(reply.value).filter(|value| {
            value.len() <= MAX_EXPLANATION_BYTES && reply.datatype == Datatype::JSON
        });
        let json = json.and_then(|json| serde_json::from_slice::<serde_json::Value>(json).ok());
        let context = json
            .as_ref()
            .and_then(|json| json["error"]["context"].as_str());
        (
            status,
            context.map_or_else(|| format!("the server answered {status:?}"), String::from),
        )
    })
}
