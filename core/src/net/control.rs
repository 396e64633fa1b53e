//! The requests that seqfeed adds to the protocol, and the JSON of its status and its commands.

use serde::{Deserialize, Serialize};

use crate::change::{PartitionId, Seqno};
use crate::dcp::wire::{Datatype, Frame, Kind, Opcode, Status};
use crate::durability::Topology;
use crate::history::Branch;
use crate::partition::{PartitionInfo, Role};
use crate::store::BoxError;

pub(super) const SUBSCRIBE: Opcode = Opcode(0xea);
pub(super) const EVENT: Opcode = Opcode(0xeb);
pub(super) const RESUME: Opcode = Opcode(0xec);
/// Takes a list of partitions. Answered with a [`NodeJson`], and then a [`PartitionJson`] for each.
pub(super) const STATUS: Opcode = Opcode(0xed);
/// Takes an [`Order`].
pub(super) const ORDER: Opcode = Opcode(0xee);

/// A server, at about one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its name in a [`Topology`].
    pub name: String,
    /// How many partitions its engine has.
    pub partition_count: u16,
    /// The partitions that were asked about.
    pub partitions: Vec<PartitionStatus>,
}

/// One partition of a server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// Its number.
    pub id: PartitionId,
    /// Its role, seqnos and topology.
    pub info: PartitionInfo,
    /// The address that it follows, while it is a replica.
    pub source: Option<String>,
    /// Whether it has a live stream from there.
    pub is_streaming: bool,
    /// The name of each connection that reads it, and how many seqnos that has yet to be sent.
    pub readers: Vec<(String, u64)>,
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

#[derive(Serialize, Deserialize)]
pub(super) struct NodeJson {
    pub(super) name: String,
    pub(super) partition_count: u16,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PartitionJson {
    id: PartitionId,
    role: Option<Named>,
    unconfirmed: bool,
    failover_log: Vec<(u64, u64)>,
    high_seqno: u64,
    durable_seqno: u64,
    high_prepared_seqno: u64,
    open_prepares: usize,
    consistent: bool,
    behind_itself: bool,
    topology: Chains,
    moving_to: Option<String>,
    collections: Vec<(u32, String)>,
    source: Option<String>,
    is_streaming: bool,
    readers: Vec<(String, u64)>,
}

impl From<PartitionStatus> for PartitionJson {
    fn from(
        PartitionStatus {
            id,
            info,
            source,
            is_streaming,
            readers,
        }: PartitionStatus,
    ) -> Self {
        Self {
            id,
            role: info.role.map(Named),
            unconfirmed: info.unconfirmed,
            failover_log: Vec::from_iter(
                info.failover_log
                    .iter()
                    .map(|branch| (branch.uuid, branch.start.0)),
            ),
            high_seqno: info.high_seqno.0,
            durable_seqno: info.durable_seqno.0,
            high_prepared_seqno: info.high_prepared_seqno.0,
            open_prepares: info.open_prepares,
            consistent: info.consistent,
            behind_itself: info.behind_itself,
            topology: chains_of(info.topology.as_ref()),
            moving_to: info.moving_to,
            collections: info.collections,
            source,
            is_streaming,
            readers,
        }
    }
}

impl TryFrom<PartitionJson> for PartitionStatus {
    type Error = BoxError;

    fn try_from(json: PartitionJson) -> Result<Self, BoxError> {
        let branch = |(uuid, start)| Branch {
            uuid,
            start: Seqno(start),
        };
        let info = PartitionInfo {
            role: json.role.map(|Named(role)| role),
            unconfirmed: json.unconfirmed,
            failover_log: json.failover_log.into_iter().map(branch).collect(),
            high_seqno: Seqno(json.high_seqno),
            durable_seqno: Seqno(json.durable_seqno),
            high_prepared_seqno: Seqno(json.high_prepared_seqno),
            open_prepares: json.open_prepares,
            consistent: json.consistent,
            behind_itself: json.behind_itself,
            topology: topology_of(&json.topology)?,
            moving_to: json.moving_to,
            collections: json.collections,
        };
        Ok(Self {
            id: json.id,
            info,
            source: json.source,
            is_streaming: json.is_streaming,
            readers: json.readers,
        })
    }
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
