//! The requests that seqfeed adds to the protocol, their version, and the JSON of its orders.

use serde::{Deserialize, Serialize};

use crate::change::PartitionId;
use crate::dcp::wire::{Datatype, Frame, Invalid, Kind, Opcode, Status};
use crate::durability::Topology;
use crate::partition::Role;
use crate::store::BoxError;

pub(super) const SUBSCRIBE: Opcode = Opcode(0xea);
pub(super) const EVENT: Opcode = Opcode(0xeb);
pub(super) const RESUME: Opcode = Opcode(0xec);
/// Takes a list of partitions. Answered with the node, and then with each of them.
pub(super) const STATUS: Opcode = Opcode(0xed);
/// Takes an [`Order`].
pub(super) const ORDER: Opcode = Opcode(0xee);

/// Of these requests, and of all that follows from one: its replies, events and resumes.
const VERSION: u8 = 1;

fn has_a_version(opcode: Opcode) -> bool {
    [SUBSCRIBE, STATUS, ORDER].contains(&opcode)
}

/// The extras of a request that has none but its version.
pub(super) fn extras_of(opcode: Opcode) -> &'static [u8] {
    if has_a_version(opcode) {
        &[VERSION]
    } else {
        &[]
    }
}

pub(super) fn check_version(request: &Frame<'_>) -> Result<(), Invalid> {
    match request.extras {
        _ if !has_a_version(request.opcode) => Ok(()),
        [VERSION] => Ok(()),
        [version, ..] if *version > VERSION => Err(Invalid::new(
            Status::NOT_SUPPORTED,
            "the request is from a newer release of seqfeed; upgrade the server",
        )),
        _ => Err(Invalid::einval("the extras must be a version")),
    }
}

pub(super) type Chains = Vec<Vec<Option<String>>>;

pub(super) fn chains_of(topology: Option<&Topology>) -> Chains {
    topology
        .into_iter()
        .flat_map(Topology::chains)
        .map(<[_]>::to_vec)
        .collect()
}

pub(super) fn topology_of(chains: &Chains) -> Result<Option<Topology>, BoxError> {
    let names = |index: usize| chains[index].iter().map(Option::as_deref);
    Ok(match chains.len() {
        0 => None,
        1 => Some(Topology::new(names(0))?),
        2 => Some(Topology::new(names(0))?.with_second_chain(names(1))?),
        _ => return Err("a topology has at most two chains".into()),
    })
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Role", rename_all = "snake_case")]
enum RoleJson {
    Active,
    Replica,
    Pending,
    Dead,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Named(#[serde(with = "RoleJson")] pub(super) Role);

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Order {
    pub(super) partitions: Vec<PartitionId>,
    pub(super) command: Command,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Command {
    SetRole(Named),
    PromoteAcceptingLoss,
    CommitInherited,
    SetTopology(Chains),
    Follow {
        source: String,
    },
    FollowAfresh {
        source: String,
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

/// The status and the explanation of a reply that is not a success.
pub(super) fn refusal_in(reply: &Frame<'_>) -> Option<(Status, String)> {
    const MAX_EXPLANATION_BYTES: usize = 64 << 10;
    let Kind::Response { status } = reply.kind else {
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
