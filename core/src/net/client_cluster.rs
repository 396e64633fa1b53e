//! The methods of `Client` for a node of a cluster on etcd.

use super::client::Client;
use super::coordinated::{ClusterRequest, ClusterStatus};
use super::error::Error;
use super::protocol::AdminRequest;
use crate::change::PartitionId;
use crate::cluster::coordinator::MemberState;

impl Client {
    /// The name of the server's cluster on etcd, if it is in one.
    pub fn cluster_name(&self) -> Option<&str> {
        self.cluster.as_deref()
    }

    /// Returns the whole cluster, as the server last saw it.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server is in no cluster on etcd.
    pub async fn cluster_status(&mut self) -> Result<ClusterStatus, Error> {
        self.send_admin(&AdminRequest::Cluster(ClusterRequest::Status))
            .await
    }

    /// Drains the node `name`, has it serve again, or retires it. This returns once etcd has the
    /// change, and the partitions then move.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses: a node that is up cannot be retired, and the
    /// last that serves cannot be drained.
    pub async fn set_member_state(&mut self, name: &str, state: MemberState) -> Result<(), Error> {
        let name = name.to_owned();
        let request = ClusterRequest::SetState { name, state };
        self.send_admin(&AdminRequest::Cluster(request)).await
    }

    /// Appoints the best copy that is up, whatever it lacks, to those of `partitions` that wait for a
    /// copy. The others then discard what it lacks. Returns the partitions that had waited.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn accept_loss(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionId>, Error> {
        let partitions = Vec::from_iter(partitions);
        let request = ClusterRequest::AcceptLoss { partitions };
        self.send_admin(&AdminRequest::Cluster(request)).await
    }

    /// Forms the server's cluster from the nodes that hold a lease, and the data that they have.
    /// Returns false if etcd has its map already.
    ///
    /// # Errors
    ///
    /// If the connection fails, or a [promotion](Self::promote) among those nodes is refused.
    /// `accepts_loss` overrides that.
    pub async fn adopt(&mut self, accepts_loss: bool) -> Result<bool, Error> {
        let request = ClusterRequest::Adopt { accepts_loss };
        self.send_admin(&AdminRequest::Cluster(request)).await
    }

    /// Has the server take `partitions` over from this node, and returns its reports of them.
    #[cfg(feature = "etcd")]
    pub(super) async fn receive(
        &mut self,
        partitions: &[PartitionId],
    ) -> Result<crate::cluster::commands::NodeReports, Error> {
        let request = AdminRequest::Receive(partitions.to_vec());
        if let Some(cause) = self.send_admin::<Option<String>>(&request).await? {
            tracing::warn!(to = ?self.name(), ?cause, "a takeover has failed");
        }
        Ok(crate::cluster::commands::NodeReports {
            reports: self.reports(partitions).await?,
            name: self.name().to_owned(),
        })
    }
}
