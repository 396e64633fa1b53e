//! `Client`: connecting to one server, and its requests for documents, statuses and reports. Hosts,
//! the command and the follower use it. Its admin requests are in `client_admin`.

use serde::de::DeserializeOwned;

use super::connection::{ClientConfig, Connection};
use super::document::{Document, Key, Refusal, Write, Written, client_side};
use super::error::{Error, malformed};
use super::protocol::{self, refusal_in, to_json};
use super::status::{NodeJson, PartitionJson, PartitionStatus};
use crate::change::{MAX_PARTITIONS, PartitionId};
use crate::cluster::Report;
use crate::dcp::check_node_name;
use crate::dcp::wire::{Frame, Opcode};
use crate::debug::debug_fields;
use crate::encoding::Fields;
use crate::partition::{PartitionRule, Partitioner};

/// A connection to a [`Server`](super::Server), for its documents and for controlling it.
///
/// No method blocks. After any error but [`Error::Refused`], [`Error::Document`] and
/// [`Error::RoleChange`], or if a call is dropped half way, connect again. A change of roles,
/// topologies or sources needs a server that [allows control](super::ServerConfig::allow_control),
/// and is safe to repeat.
///
/// # Examples
///
/// [`Documents`](super::Documents) shows a read and a write.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seqfeed::BoxError> {
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::net::{Client, ClientConfig};
/// use seqfeed::Role;
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # use seqfeed::net::{Server, ServerConfig};
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let address = listener.local_addr()?.to_string();
/// # tokio::spawn(Server::new(&engine, ServerConfig::new("a"))?.serve(listener));
/// let mut client = Client::connect(&address, &ClientConfig::new()).await?;
/// assert_eq!((client.name(), client.partition_count()), ("a", 1));
///
/// let status = client.status([0]).await?;
/// assert_eq!(status[0].info.role, Some(Role::Active));
/// # }
/// # Ok(()) }
/// ```
pub struct Client {
    pub(super) connection: Connection,
    name: String,
    pub(super) cluster: Option<String>,
    partitioner: Partitioner,
    pub(super) address: String,
}

/// A write that a [`Client`] has [started](Client::start_write).
#[derive(Debug)]
#[must_use = "the write must be finished before any other request"]
pub struct StartedWrite(Result<u32, Refusal>);

const MALFORMED_STATUS: &str = "its status is malformed";

pub(super) fn json_in<T: DeserializeOwned>(reply: Frame<'_>) -> Result<T, Error> {
    serde_json::from_slice(reply.value).map_err(|_| Error::protocol(MALFORMED_STATUS))
}

fn document_refusal_in(reply: &Frame<'_>) -> Option<Refusal> {
    refusal_in(reply).map(|(status, message)| Refusal::of(status, message))
}

impl Client {
    /// Connects to `address`, which is `HOST:PORT`, and logs in.
    ///
    /// # Errors
    ///
    /// If the address is not valid, the connection or the login fails, or the server speaks another
    /// version of our requests. The error then names the end to upgrade.
    pub async fn connect(address: &str, config: &ClientConfig) -> Result<Self, Error> {
        let mut connection = Connection::open(address, config).await?;
        // This is the last step of connecting, so the connect timeout bounds it too. A server of
        // another release refuses this request, so no later request reaches one.
        let usual_timeout = connection.reply_timeout;
        connection.reply_timeout = usual_timeout.min(config.connect_timeout);
        let node: NodeJson = json_in(connection.request(protocol::STATUS, "", b"[]").await?)?;
        connection.reply_timeout = usual_timeout;
        let (name, count) = (node.name, node.partition_count);
        if !(1..=MAX_PARTITIONS).contains(&count) || check_node_name(&name).is_err() {
            return Err(Error::protocol(MALFORMED_STATUS));
        }
        let rule =
            (node.partition_rule).map_or(Some(PartitionRule::WholeKey), PartitionRule::from_code);
        let rule = rule.ok_or(Error::protocol(MALFORMED_STATUS))?;
        Ok(Self {
            connection,
            name,
            cluster: node.cluster,
            partitioner: Partitioner { rule, count },
            address: address.to_owned(),
        })
    }

    /// The server's name in a [`Topology`](crate::Topology).
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many partitions the server has.
    pub fn partition_count(&self) -> u16 {
        self.partitioner.count
    }

    /// Which part of a key decides its partition on the server. A replica needs the same rule.
    pub fn partition_rule(&self) -> PartitionRule {
        self.partitioner.rule
    }

    /// The partition of `key`, as the server's [engine](crate::Engine::partition_of) gives it.
    pub fn partition_of(&self, key: &[u8]) -> PartitionId {
        self.partitioner.of(key)
    }

    /// Returns the id of the collection with this name.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server has no such collection.
    pub async fn collection_id(&mut self, name: &str) -> Result<u32, Error> {
        let path = format!("_default.{name}");
        let request = self
            .connection
            .request(Opcode::COLLECTION_ID, "", path.as_bytes());
        let mut extras = Fields::new(request.await?.extras);
        let _manifest_uid = extras.u64().map_err(malformed)?;
        extras.u32().map_err(malformed)
    }

    /// Reads a document. Returns `None` if it does not exist.
    ///
    /// # Errors
    ///
    /// [`Error::Document`] if the read is refused, or another error if the connection fails.
    pub async fn get(&mut self, key: &Key) -> Result<Option<Document>, Error> {
        let opaque = self.connection.fresh_opaque();
        let out = &mut self.connection.output.bytes;
        client_side::encode_get(key, self.partitioner, opaque, out)?;
        let reply = self.connection.reply(opaque).await?;
        match document_refusal_in(&reply) {
            None => Ok(Some(client_side::parse_document(&reply)?)),
            Some(Refusal::NotFound) => Ok(None),
            Some(refusal) => Err(refusal.into()),
        }
    }

    /// Sends all of `writes` without waiting, and returns the outcome of each. They take effect in
    /// this order.
    ///
    /// # Errors
    ///
    /// If the connection fails. Any of the writes may then have happened.
    pub async fn write<'a>(
        &mut self,
        writes: impl IntoIterator<Item = &'a Write>,
    ) -> Result<Vec<Result<Written, Refusal>>, Error> {
        let sent = Vec::from_iter(writes.into_iter().map(|write| self.start_write(write)));
        let mut outcomes = Vec::with_capacity(sent.len());
        for write in sent {
            outcomes.push(self.finish_write(write).await?);
        }
        Ok(outcomes)
    }

    /// Queues a write, which is sent while [`finish_write`](Self::finish_write) waits for it or for
    /// an earlier one. So a caller can add writes as others are answered, and keep the server busy.
    ///
    /// Finish the writes in the order of their start, and all of them before any other request.
    /// The caller bounds how many are queued.
    pub fn start_write(&mut self, write: &Write) -> StartedWrite {
        let opaque = self.connection.fresh_opaque();
        let out = &mut self.connection.output.bytes;
        let encoded = client_side::encode_write(write, self.partitioner, opaque, out);
        StartedWrite(encoded.map(|()| opaque))
    }

    /// Returns the outcome of `write`, which must be the oldest that has not been finished.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the write is out of turn. Any started write may then have
    /// happened.
    pub async fn finish_write(
        &mut self,
        write: StartedWrite,
    ) -> Result<Result<Written, Refusal>, Error> {
        let reply = match write.0 {
            Ok(opaque) => self.connection.reply(opaque).await?,
            Err(refusal) => return Ok(Err(refusal)),
        };
        Ok(match document_refusal_in(&reply) {
            None => Ok(client_side::parse_written(&reply)?),
            Some(refusal) => Err(refusal),
        })
    }

    /// Returns the state of `partitions`, in the order given.
    ///
    /// # Errors
    ///
    /// If the connection fails, or a partition does not exist.
    pub async fn status(
        &mut self,
        partitions: impl IntoIterator<Item = PartitionId>,
    ) -> Result<Vec<PartitionStatus>, Error> {
        let partitions = Vec::from_iter(partitions);
        let list = to_json(&partitions);
        let node = self.connection.request(protocol::STATUS, "", &list).await?;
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

    /// As [`Engine::subscribers`](crate::Engine::subscribers).
    ///
    /// # Errors
    ///
    /// If the connection fails.
    pub async fn subscribers(&mut self) -> Result<Vec<crate::SubscriberInfo>, Error> {
        json_in(
            self.connection
                .request(protocol::LIST_SUBSCRIBERS, "", &[])
                .await?,
        )
    }

    /// As [`Engine::drop_subscriber`](crate::Engine::drop_subscriber), and waits for the replicas.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server refuses.
    pub async fn drop_subscriber(&mut self, name: &str) -> Result<(), Error> {
        crate::partition::subscribers::check_name(name)?;
        let reply = self
            .connection
            .request(protocol::DROP_SUBSCRIBER, name, &[]);
        reply.await.map(drop)
    }

    /// Returns the server's report (its role, term and seqnos) for each of `partitions`.
    pub(super) async fn reports(
        &mut self,
        partitions: &[PartitionId],
    ) -> Result<Vec<Report>, Error> {
        let list = to_json(&partitions);
        let node = self
            .connection
            .request(protocol::REPORTS, "", &list)
            .await?;
        let (opaque, mut reports) = (node.opaque, Vec::new());
        for _ in partitions {
            let reply = self.connection.success(opaque).await?;
            reports.push(Report::from_bytes(reply.value).map_err(malformed)?);
        }
        Ok(reports)
    }
}

debug_fields!(Client { name, address });
