//! Requests to one server.

use std::fmt;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::control::{self, Command, Named, Order, chains_of, refusal_in, to_json};
use super::dial::{ClientConfig, Connection};
use super::document::{Document, Key, Refusal, Write, Written, client_side};
use super::error::{Error, malformed};
use super::status::{NodeJson, PartitionJson, PartitionStatus};
use crate::change::{MAX_PARTITIONS, PartitionId};
use crate::dcp::wire::{Frame, Opcode};
use crate::durability::Topology;
use crate::history::envelope::Fields;
use crate::partition::Role;

/// A connection to a [`Server`](super::Server), for its documents and for controlling it.
///
/// No method blocks. After any error but [`Error::Refused`], or if a call is dropped half way,
/// connect again. A change of roles, topologies or sources needs a server that
/// [allows control](super::ServerConfig::allow_control). It is made to one partition after another,
/// and is safe to repeat.
pub struct Client {
    pub(super) connection: Connection,
    name: String,
    partition_count: u16,
}

const MALFORMED_STATUS: &str = "its status is malformed";

fn json_in<T: DeserializeOwned>(reply: Frame<'_>) -> Result<T, Error> {
    serde_json::from_slice(reply.value).map_err(|_| Error::protocol(MALFORMED_STATUS))
}

fn unless_refused<T>(
    reply: Frame<'_>,
    parse: impl FnOnce(&Frame<'_>) -> Result<T, Error>,
) -> Result<Result<T, Refusal>, Error> {
    match refusal_in(&reply) {
        Some((status, message)) => Ok(Err(Refusal::of(status, message))),
        None => parse(&reply).map(Ok),
    }
}

impl Client {
    /// Connects to `address`, which is `HOST:PORT`, and logs in.
    ///
    /// # Errors
    ///
    /// If the address is not valid, or the connection or the login fails.
    pub async fn connect(address: &str, config: &ClientConfig) -> Result<Self, Error> {
        let mut connection = Connection::open(address, config).await?;
        let NodeJson {
            name,
            partition_count,
        } = json_in(connection.ask(control::STATUS, "", b"[]").await?)?;
        if !(1..=MAX_PARTITIONS).contains(&partition_count) {
            return Err(Error::protocol(MALFORMED_STATUS));
        }
        Ok(Self {
            connection,
            name,
            partition_count,
        })
    }

    /// The server's name in a [`Topology`].
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many partitions the server has.
    pub fn partition_count(&self) -> u16 {
        self.partition_count
    }

    /// The id of the collection with this name.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server has no such collection.
    pub async fn collection_id(&mut self, name: &str) -> Result<u32, Error> {
        let path = format!("_default.{name}");
        let mut extras = Fields(
            self.connection
                .ask(Opcode::COLLECTION_ID, "", path.as_bytes())
                .await?
                .extras,
        );
        extras
            .u64()
            .and_then(|_manifest_uid| extras.u32())
            .map_err(malformed)
    }

    /// Reads a document.
    ///
    /// # Errors
    ///
    /// The outer error is the connection's. The inner one is for this document.
    pub async fn get(&mut self, key: &Key) -> Result<Result<Document, Refusal>, Error> {
        let opaque = self.connection.fresh_opaque();
        match client_side::encode_get(
            key,
            self.partition_count,
            opaque,
            &mut self.connection.outbox.bytes,
        ) {
            Ok(()) => unless_refused(
                self.connection.reply(opaque).await?,
                client_side::parse_document,
            ),
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    /// Sends all of `writes` without waiting, and returns the outcome of each. They take effect in
    /// this order.
    ///
    /// # Errors
    ///
    /// If the connection fails. Any of them may then have happened.
    pub async fn write<'a>(
        &mut self,
        writes: impl IntoIterator<Item = &'a Write>,
    ) -> Result<Vec<Result<Written, Refusal>>, Error> {
        let sent = Vec::from_iter(writes.into_iter().map(|write| {
            let opaque = self.connection.fresh_opaque();
            client_side::encode_write(
                write,
                self.partition_count,
                opaque,
                &mut self.connection.outbox.bytes,
            )
            .map(|()| opaque)
        }));
        let mut outcomes = Vec::with_capacity(sent.len());
        for opaque in sent {
            outcomes.push(match opaque {
                Ok(opaque) => unless_refused(
                    self.connection.reply(opaque).await?,
                    client_side::parse_written,
                )?,
                Err(refusal) => Err(refusal),
            });
        }
        Ok(outcomes)
    }

    /// The state of `partitions`, in the order given.
    ///
    /// # Errors
    ///
    /// If the connection fails, or a partition does not exist.
    pub async fn status(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionStatus>, Error> {
        let partitions = Vec::from_iter(partitions);
        let node = self
            .connection
            .ask(control::STATUS, "", &to_json(&partitions))
            .await?;
        let (opaque, mut statuses) = (node.opaque, Vec::new());
        json_in::<NodeJson>(node)?;
        for id in partitions {
            let json: PartitionJson = json_in(self.connection.success(opaque).await?)?;
            let status = PartitionStatus::try_from(json)
                .ok()
                .filter(|status| status.id == id);
            statuses.push(status.ok_or(Error::protocol(MALFORMED_STATUS))?);
        }
        Ok(statuses)
    }

    /// As [`Engine::set_role`](crate::Engine::set_role).
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server or its engine refuses.
    pub async fn set_role(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        role: Role,
    ) -> Result<(), Error> {
        self.order(partitions, Command::SetRole(Named(role))).await
    }

    /// As [`Engine::promote_accepting_loss`](crate::Engine::promote_accepting_loss).
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server or its engine refuses.
    pub async fn promote_accepting_loss(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        self.order(partitions, Command::PromoteAcceptingLoss).await
    }

    /// As [`Engine::commit_inherited`](crate::Engine::commit_inherited).
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server or its engine refuses.
    pub async fn commit_inherited(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        self.order(partitions, Command::CommitInherited).await
    }

    /// As [`Engine::set_topology`](crate::Engine::set_topology). It must start with the server's name.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server or its engine refuses.
    pub async fn set_topology(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        topology: Option<&Topology>,
    ) -> Result<(), Error> {
        self.order(partitions, Command::SetTopology(chains_of(topology)))
            .await
    }

    /// Has the server [follow](super::Follower::follow) the one at `source`.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server has no follower, or either of those refuses.
    pub async fn follow(
        &mut self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        let source = source.to_owned();
        self.order(partitions, Command::Follow { source }).await
    }

    /// Has the server [follow afresh](super::Follower::follow_afresh) the one at `source`.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server has no follower, or either of those refuses.
    pub async fn follow_afresh(
        &mut self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<(), Error> {
        let source = source.to_owned();
        self.order(partitions, Command::FollowAfresh { source })
            .await
    }

    /// Has the server [take over](super::Follower::take_over) from the one at `source`, and waits
    /// for as long as that takes. The source then follows it at `own_address`.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server has no follower, or either of those refuses.
    pub async fn take_over(
        &mut self,
        source: &str,
        partitions: impl IntoIterator<Item = PartitionId>,
        own_address: Option<&str>,
    ) -> Result<(), Error> {
        let (source, own_address) = (source.to_owned(), own_address.map(String::from));
        let usual = std::mem::replace(&mut self.connection.reply_timeout, Duration::MAX);
        let outcome = self
            .order(
                partitions,
                Command::TakeOver {
                    source,
                    own_address,
                },
            )
            .await;
        self.connection.reply_timeout = usual;
        outcome
    }

    async fn order(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
        command: Command,
    ) -> Result<(), Error> {
        let order = to_json(&Order {
            partitions: Vec::from_iter(partitions),
            command,
        });
        self.connection
            .ask(control::ORDER, "", &order)
            .await
            .map(drop)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("server", &self.name)
            .finish_non_exhaustive()
    }
}
