//! What a server and a client need of a cluster on etcd. This is built without the feature `etcd`
//! too. With it, `node::cluster` implements `Coordinated`.

mod gate;
mod status;

pub(super) use gate::{Gate, Pause};
pub use status::{ClusterStatus, MemberStatus, Placement};

use std::pin::Pin;

use serde::{Deserialize, Serialize};

use super::document::{Answer, Refusal};
use crate::change::PartitionId;
use crate::cluster::coordinator::{MemberState, RequestError, Snapshot};
use crate::sync::Arc;

/// What an operator asks of a node's coordinator.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum ClusterRequest {
    Status,
    SetState { name: String, state: MemberState },
    Adopt { accepts_loss: bool },
    AcceptLoss { partitions: Vec<PartitionId> },
}

/// The outcome of a [`ClusterRequest`], as JSON.
pub(super) type ClusterReply<'a> =
    Pin<Box<dyn Future<Output = Result<Vec<u8>, RequestError>> + Send + 'a>>;

/// A node's part in its cluster.
pub(super) trait Coordinated: Send + Sync {
    /// The cluster's name, and not the node's.
    fn name(&self) -> &str;

    fn gate(&self) -> &Arc<Gate>;

    /// Whether the node holds its lease, and knows which of its copies are still appointed.
    fn may_serve(&self) -> bool;

    fn snapshot(&self) -> Arc<Snapshot>;

    fn run(&self, request: ClusterRequest) -> ClusterReply<'_>;
}

/// Starts a request for a document, unless the node is in a cluster and has no lease. If it has lost
/// its lease by the time of the answer, it may have been replaced, so the outcome is `if_lost`.
pub(super) fn with_lease<T: 'static>(
    admitted: Option<(&Arc<dyn Coordinated>, gate::Admission)>,
    if_lost: Refusal,
    start: impl FnOnce() -> Answer<T>,
) -> Answer<T> {
    let Some((cluster, admission)) = admitted else {
        return start();
    };
    if !cluster.may_serve() {
        return Box::pin(async { Err(Refusal::NoLease) });
    }
    let (cluster, answer) = (Arc::clone(cluster), start());
    Box::pin(async move {
        let outcome = answer.await;
        drop(admission);
        match outcome {
            // A refusal such as "not found" also says what the store holds.
            _ if !cluster.may_serve() => Err(if_lost),
            // The coordinator is making the copies, and no operator can set a topology.
            Err(Refusal::Impossible) => Err(Refusal::Busy),
            outcome => outcome,
        }
    })
}
