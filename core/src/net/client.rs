//! Requests to one server.

use std::fmt;

use serde::de::DeserializeOwned;

use super::control::{self, refusal_in, to_json};
use super::dial::{ClientConfig, Connection};
use super::document::{Document, Key, Refusal, Write, Written, client_side};
use super::error::{Error, malformed};
use super::status::{NodeJson, PartitionJson, PartitionStatus};
use crate::change::{MAX_PARTITIONS, PartitionId};
use crate::cluster::Report;
use crate::dcp::check_node_name;
use crate::dcp::wire::{Frame, Opcode};
use crate::encoding::Fields;

/// A connection to a [`Server`](super::Server), for its documents and for controlling it.
///
/// No method blocks. After any error but [`Error::Refused`] and [`Error::RoleChange`], or if a call
/// is dropped half way, connect again. A change of roles, topologies or sources needs a server that
/// [allows control](super::ServerConfig::allow_control), and is safe to repeat.
pub struct Client {
    pub(super) connection: Connection,
    name: String,
    partition_count: u16,
    pub(super) address: String,
    /// Whether the server is of a release that has terms.
    has_terms: bool,
}

const MALFORMED_STATUS: &str = "its status is malformed";

pub(super) fn json_in<T: DeserializeOwned>(reply: Frame<'_>) -> Result<T, Error> {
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
            orders,
        } = {
            // This is the last step of connecting, so it has no longer than the others.
            let usual = connection.reply_timeout;
            connection.reply_timeout = usual.min(config.connect_timeout);
            let node = json_in(connection.ask(control::STATUS, "", b"[]").await?)?;
            connection.reply_timeout = usual;
            node
        };
        if !(1..=MAX_PARTITIONS).contains(&partition_count) || check_node_name(&name).is_err() {
            return Err(Error::protocol(MALFORMED_STATUS));
        }
        Ok(Self {
            connection,
            name,
            partition_count,
            address: address.to_owned(),
            has_terms: orders >= control::ORDER_VERSION,
        })
    }

    pub(super) fn check_terms(&self) -> Result<(), Error> {
        let older = || Error::OlderNode(self.address.clone());
        self.has_terms.then_some(()).ok_or_else(older)
    }

    /// The server's name in a [`Topology`](crate::Topology).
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
        let mut extras = Fields::new(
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

    pub(super) async fn reports(
        &mut self,
        partitions: &[PartitionId],
    ) -> Result<Vec<Report>, Error> {
        self.check_terms()?;
        let node = self
            .connection
            .ask(control::REPORTS, "", &to_json(&partitions))
            .await?;
        let (opaque, mut reports) = (node.opaque, Vec::new());
        for _ in partitions {
            let reply = self.connection.success(opaque).await?;
            reports.push(Report::from_bytes(reply.value).map_err(malformed)?);
        }
        Ok(reports)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("server", &self.name)
            .finish_non_exhaustive()
    }
}
