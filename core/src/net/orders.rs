//! A client's orders, which change a server's roles, topologies and sources.

use serde::de::DeserializeOwned;

use super::client::{Client, json_in};
use super::control::{self, Command, Order, SILENCE, to_json};
use super::error::Error;
use crate::change::PartitionId;
use crate::cluster::Role;
use crate::cluster::commands::{FollowMode, Refused};
use crate::durability::Topology;

impl Client {
    /// Gives partitions a role. Making them active is as [`confirm`](Self::confirm) for those that
    /// wait for that, and as [`promote`](Self::promote) for the others.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn set_role(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        role: Role,
    ) -> Result<(), Error> {
        self.run(partitions, Command::SetRole(role)).await.map(drop)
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
        let (others, accepts_loss) = (others.iter().map(|&it| it.to_owned()).collect(), false);
        self.run(
            partitions,
            Command::Promote {
                others,
                accepts_loss,
            },
        )
        .await
    }

    /// Makes the server's copies active, even if they lack writes, or another copy is active. Every
    /// copy that can be reached is sealed first, and keeps the durable writes that these lack.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn promote_accepting_loss(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        let (others, accepts_loss) = (Vec::new(), true);
        self.run(
            partitions,
            Command::Promote {
                others,
                accepts_loss,
            },
        )
        .await
        .map(drop)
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
        self.run(partitions, Command::Confirm).await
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
        self.run(partitions, Command::CommitInherited)
            .await
            .map(drop)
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
        self.run(partitions, Command::SetTopology(topology.cloned()))
            .await
            .map(drop)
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
        self.run_follow(source, partitions, FollowMode::Replicas)
            .await
            .map(drop)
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
        self.run_follow(source, partitions, FollowMode::WhereActive)
            .await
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
        self.run_follow(source, partitions, FollowMode::AcceptingLoss)
            .await
            .map(drop)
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
        let (source, own_address) = (source.to_owned(), own_address.map(String::from));
        self.run(
            partitions,
            Command::TakeOver {
                source,
                own_address,
            },
        )
        .await
        .map(drop)
    }

    async fn run_follow(
        &mut self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
        mode: FollowMode,
    ) -> Result<Vec<PartitionId>, Error> {
        let source = source.to_owned();
        self.run(partitions, Command::Follow { source, mode }).await
    }

    async fn run(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        command: Command,
    ) -> Result<Vec<PartitionId>, Error> {
        let partitions = Vec::from_iter(partitions);
        let outcome: Result<_, Refused> = self
            .order(&Order::Run {
                partitions,
                command,
            })
            .await?;
        Ok(outcome?)
    }

    /// Waits for the outcome for as long as the server shows that it is alive.
    pub(super) async fn order<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T, Error> {
        self.check_terms()?;
        let connection = &mut self.connection;
        let opaque = connection.send(control::ORDER, "", &to_json(order))?;
        let usual = std::mem::replace(&mut connection.reply_timeout, SILENCE);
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
