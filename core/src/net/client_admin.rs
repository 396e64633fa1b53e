//! The methods of `Client` that send admin requests, which change a server's roles, topologies,
//! sources and collections. `server::admin` runs them.

use serde::de::DeserializeOwned;

use super::client::{Client, json_in};
use super::error::Error;
use super::protocol::{self, AdminCommand, AdminRequest, PEER_TIMEOUT, to_json};
use crate::change::PartitionId;
use crate::cluster::Role;
use crate::cluster::commands::{FollowMode, Refused};
use crate::durability::Topology;

fn follow_command(source: &str, mode: FollowMode) -> AdminCommand {
    let source = source.to_owned();
    AdminCommand::Follow { source, mode }
}

impl Client {
    /// Sets the role of partitions. Making them active is as [`confirm`](Self::confirm) for those
    /// that wait to be confirmed, and as [`promote`](Self::promote) for the others.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn set_role(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        role: Role,
    ) -> Result<(), Error> {
        self.run(partitions, AdminCommand::SetRole(role))
            .await
            .map(drop)
    }

    /// Has the server [promote](super::Node::promote) the best copy of each partition, among its own
    /// and those at `others`. Returns the partitions that were not active before.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn promote(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        others: &[&str],
    ) -> Result<Vec<PartitionId>, Error> {
        let command = AdminCommand::Promote {
            others: others.iter().map(|&address| address.to_owned()).collect(),
            accepts_loss: false,
        };
        self.run(partitions, command).await
    }

    /// Makes the server's copies active, even if they lack writes, or another copy is active. Every
    /// copy that can be reached is sealed first, and keeps the durable writes that these lack. In a
    /// cluster on etcd, use [`accept_loss`](Self::accept_loss) instead.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn promote_accepting_loss(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        let command = AdminCommand::Promote {
            others: Vec::new(),
            accepts_loss: true,
        };
        self.run(partitions, command).await.map(drop)
    }

    /// Has the server [confirm](super::Node::confirm) partitions. Returns those that waited for it.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn confirm(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionId>, Error> {
        self.run(partitions, AdminCommand::Confirm).await
    }

    /// As [`Engine::commit_inherited`](crate::Engine::commit_inherited).
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn commit_inherited(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        self.run(partitions, AdminCommand::CommitInherited).await?;
        Ok(())
    }

    /// As [`Engine::set_topology`](crate::Engine::set_topology). It must start with the server's name.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn set_topology(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        topology: Option<&Topology>,
    ) -> Result<(), Error> {
        let command = AdminCommand::SetTopology(topology.cloned());
        self.run(partitions, command).await.map(drop)
    }

    /// Has the server [follow](super::Follower::follow) the one at `source`.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn follow(
        &mut self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        let command = follow_command(source, FollowMode::Replicas);
        self.run(partitions, command).await.map(drop)
    }

    /// Has the server [rejoin](super::Follower::rejoin) the one at `source`. Returns the partitions
    /// that now follow it.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn rejoin(
        &mut self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionId>, Error> {
        let command = follow_command(source, FollowMode::WhereActive);
        self.run(partitions, command).await
    }

    /// Has the server [follow afresh](super::Follower::follow_afresh) the one at `source`.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn follow_afresh(
        &mut self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        let command = follow_command(source, FollowMode::AcceptingLoss);
        self.run(partitions, command).await.map(drop)
    }

    /// Has the server [take over](super::Follower::take_over) from the one at `source`, and waits
    /// for as long as that takes. The source then follows it at `own_address`.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn take_over(
        &mut self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
        own_address: Option<&str>,
    ) -> Result<(), Error> {
        let command = AdminCommand::TakeOver {
            source: source.to_owned(),
            own_address: own_address.map(String::from),
        };
        self.run(partitions, command).await.map(drop)
    }

    /// Has the server [create a collection](super::Documents::create_collection) in its active
    /// partitions, unless they have one of this name.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn create_collection(&mut self, name: &str) -> Result<(), Error> {
        let request = AdminRequest::CreateCollection(name.to_owned());
        self.send_admin(&request).await
    }

    /// Has the server [drop a collection](super::Documents::drop_collection) from its active
    /// partitions, with all its documents.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn drop_collection(&mut self, id: u32) -> Result<(), Error> {
        self.send_admin(&AdminRequest::DropCollection(id)).await
    }

    async fn run(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        command: AdminCommand,
    ) -> Result<Vec<PartitionId>, Error> {
        let request = AdminRequest::Run {
            partitions: Vec::from_iter(partitions),
            command,
        };
        let outcome: Result<_, Refused> = self.send_admin(&request).await?;
        Ok(outcome?)
    }

    /// Sends an admin request, and waits for its outcome for as long as the server sends
    /// heartbeats.
    pub(super) async fn send_admin<T: DeserializeOwned>(
        &mut self,
        request: &AdminRequest,
    ) -> Result<T, Error> {
        let connection = &mut self.connection;
        let opaque = connection.send(protocol::ADMIN, "", &to_json(request))?;
        let usual = std::mem::replace(&mut connection.reply_timeout, PEER_TIMEOUT);
        let outcome = loop {
            match connection.success(opaque).await {
                Ok(heartbeat) if heartbeat.value.is_empty() => {}
                reply => break reply.and_then(json_in),
            }
        };
        connection.reply_timeout = usual;
        outcome
    }
}
