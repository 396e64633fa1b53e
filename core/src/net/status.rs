//! The status of a server's partitions, and its JSON on the wire. The server encodes it, and
//! `Client::status` decodes it. Decoding skips unknown fields, so a status may gain some.

use serde::{Deserialize, Serialize};

use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::durability::Topology;
use crate::history::Branch;
use crate::partition::PartitionInfo;
use crate::store_api::BoxError;

/// One partition of a server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The partition's number.
    pub id: PartitionId,
    /// The partition's role, seqnos and topology.
    pub info: PartitionInfo,
    /// The address that it follows, while it is a replica.
    pub source: Option<String>,
    /// Whether it has a live stream from that source.
    pub is_streaming: bool,
    /// The stream of each connection that reads it.
    pub readers: Vec<StreamStats>,
    /// While the partition is active, each replica in its topology that has no stream, and how many
    /// seqnos that replica has yet to be sent.
    pub absent_replicas: Vec<(String, u64)>,
}

/// One partition's stream to one peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamStats {
    /// The number of the stream's connection.
    pub connection: u64,
    /// The name that the peer sent. A follower sends its node's name.
    pub name: String,
    /// The partition.
    pub partition: PartitionId,
    /// The highest seqno that has been sent.
    pub sent_seqno: Seqno,
    /// How many seqnos the partition has above that.
    pub lag_seqnos: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct NodeJson {
    pub(super) name: String,
    pub(super) partition_count: u16,
    /// The rule's code. There is none for the whole key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) partition_rule: Option<u32>,
    /// The name of the node's cluster on etcd.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) cluster: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PartitionJson {
    id: PartitionId,
    role: Option<Role>,
    unconfirmed: bool,
    failover_log: Vec<(u64, u64)>,
    high_seqno: u64,
    durable_seqno: u64,
    high_prepared_seqno: u64,
    open_prepares: usize,
    consistent: bool,
    behind_itself: bool,
    topology: Vec<Vec<Option<String>>>,
    moving_to: Option<String>,
    collections: Vec<(u32, String)>,
    source: Option<String>,
    is_streaming: bool,
    readers: Vec<ReaderJson>,
    term: u64,
    purge_seqno: u64,
    absent_replicas: Vec<(String, u64)>,
}

#[derive(Serialize, Deserialize)]
struct ReaderJson {
    connection: u64,
    name: String,
    sent_seqno: u64,
    lag_seqnos: u64,
}

impl From<PartitionStatus> for PartitionJson {
    fn from(status: PartitionStatus) -> Self {
        let info = status.info;
        let branches = info.failover_log.iter();
        let chains = info.topology.iter().flat_map(Topology::chains);
        let reader = |stream: StreamStats| ReaderJson {
            connection: stream.connection,
            name: stream.name,
            sent_seqno: stream.sent_seqno.0,
            lag_seqnos: stream.lag_seqnos,
        };
        Self {
            id: status.id,
            role: info.role,
            unconfirmed: info.unconfirmed,
            failover_log: branches.map(|at| (at.uuid, at.start.0)).collect(),
            high_seqno: info.high_seqno.0,
            durable_seqno: info.durable_seqno.0,
            purge_seqno: info.purge_seqno.0,
            high_prepared_seqno: info.high_prepared_seqno.0,
            open_prepares: info.open_prepares,
            consistent: info.consistent,
            behind_itself: info.behind_itself,
            topology: chains.map(<[_]>::to_vec).collect(),
            moving_to: info.moving_to,
            collections: info.collections,
            source: status.source,
            is_streaming: status.is_streaming,
            readers: status.readers.into_iter().map(reader).collect(),
            term: info.term,
            absent_replicas: status.absent_replicas,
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
        let reader = |reader: ReaderJson| StreamStats {
            connection: reader.connection,
            name: reader.name,
            partition: json.id,
            sent_seqno: Seqno(reader.sent_seqno),
            lag_seqnos: reader.lag_seqnos,
        };
        let info = PartitionInfo {
            role: json.role,
            term: json.term,
            unconfirmed: json.unconfirmed,
            failover_log: json.failover_log.into_iter().map(branch).collect(),
            high_seqno: Seqno(json.high_seqno),
            durable_seqno: Seqno(json.durable_seqno),
            purge_seqno: Seqno(json.purge_seqno),
            high_prepared_seqno: Seqno(json.high_prepared_seqno),
            open_prepares: json.open_prepares,
            consistent: json.consistent,
            behind_itself: json.behind_itself,
            topology: (Some(json.topology).filter(|chains| !chains.is_empty()))
                .map(Topology::try_from)
                .transpose()?,
            moving_to: json.moving_to,
            collections: json.collections,
        };
        Ok(Self {
            id: json.id,
            info,
            source: json.source,
            is_streaming: json.is_streaming,
            readers: json.readers.into_iter().map(reader).collect(),
            absent_replicas: json.absent_replicas,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This sets each field that the conversations in `tests/net/formats` leave empty.
    #[test]
    fn a_partition_has_this_json() {
        let text = concat!(
            r#"{"id":7,"role":"dead","unconfirmed":true,"failover_log":[[9,2],[8,0]],"#,
            r#""high_seqno":5,"durable_seqno":4,"high_prepared_seqno":3,"open_prepares":1,"#,
            r#""consistent":false,"behind_itself":true,"topology":[["a"],["a","b"]],"#,
            r#""moving_to":"b","collections":[[8,"orders"]],"source":"c:1","is_streaming":true,"#,
            r#""readers":[],"term":3,"purge_seqno":2,"absent_replicas":[["b",2]]}"#,
        );
        let json: PartitionJson = serde_json::from_str(text).unwrap();
        let status = PartitionStatus::try_from(json).unwrap();
        assert_eq!(status.info.collections, [(8, "orders".to_owned())]);
        let again = serde_json::to_string(&PartitionJson::from(status));
        assert_eq!(again.unwrap(), text);
    }
}
