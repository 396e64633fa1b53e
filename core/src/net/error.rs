//! The one error type of `net`, and the formatting of lists of partitions in its messages.

use std::io;
use std::time::Duration;

use super::document::Refusal;
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::cluster::commands::Refused;
use crate::dcp::wire::{FrameError, Status};
use crate::dcp::{Disconnect, SetupError};
use crate::encoding::DecodeError;
use crate::event::RecvError;
use crate::partition::{AdminError, SubscriberError, UnknownPartition};
use crate::store_api::BoxError;
use crate::subscription::SubscribeError;

/// Something could not be done over the network. A message may quote the peer's text.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The address is not a host and a port.
    #[error("{0:?} is not an address of the form HOST:PORT")]
    Address(String),
    /// No connection could be made, or its TLS handshake failed.
    #[error("cannot connect to {address}")]
    #[non_exhaustive]
    Connect {
        /// The address that was tried.
        address: String,
        /// The reason for the failure.
        #[source]
        cause: io::Error,
    },
    /// A node cannot listen on its address.
    #[error("cannot listen on {address}")]
    #[non_exhaustive]
    Listen {
        /// The address that was tried.
        address: String,
        /// The reason for the failure.
        #[source]
        cause: io::Error,
    },
    /// The connection failed.
    #[error("the connection failed")]
    Io(#[source] io::Error),
    /// The peer closed the connection.
    #[error("the peer closed the connection")]
    Closed,
    /// The peer took longer than this.
    #[error("the peer did not answer within {0:?}")]
    Timeout(Duration),
    /// The login failed, for this reason.
    #[error("cannot log in: {0}")]
    Login(&'static str),
    /// The server refused a request. The connection can still be used.
    #[error("{message}")]
    #[non_exhaustive]
    Refused {
        /// The status code of the reply.
        status: Status,
        /// The server's explanation.
        message: String,
    },
    /// The peer broke the protocol, or a DCP connection must close.
    #[error(transparent)]
    Disconnect(#[from] Disconnect),
    /// The peer sent more at once than this end takes.
    #[error("the peer sent {bytes} bytes at once; the limit is {limit_bytes}")]
    #[non_exhaustive]
    TooLarge {
        /// The least number of bytes that it sent.
        bytes: usize,
        /// The limit.
        limit_bytes: usize,
    },
    /// A request does not fit in a frame of 30 MiB. Nothing was sent.
    #[error("the request does not fit in a frame")]
    RequestTooLarge,
    /// A certificate or a key cannot be used, for this reason. The text never quotes a key.
    #[error("{0}")]
    Tls(String),
    /// The server has as many connections as it [allows](super::ServerConfig::max_connections).
    #[error(
        "the server is at its limit of {limit} connections; try again later, or raise the limit"
    )]
    #[non_exhaustive]
    TooManyConnections {
        /// The number of connections that the server allows.
        limit: usize,
    },
    /// A setting is out of range, or the engine takes no more subscribers.
    #[error(transparent)]
    Setup(#[from] SetupError),
    /// A subscription's request is not valid.
    #[error(transparent)]
    Subscribe(#[from] SubscribeError),
    /// This end has refused an acknowledgement, or a name. A subscription can still be used.
    #[error(transparent)]
    Subscriber(#[from] SubscriberError),
    /// A subscription reports an error, and can still be used.
    #[error(transparent)]
    Recv(#[from] RecvError),
    /// The local engine refused a change.
    #[error(transparent)]
    Admin(#[from] AdminError),
    /// Two nodes cannot replicate, because they divide their keys differently.
    #[error("this node has {here} partitions, and its source has {there}")]
    #[non_exhaustive]
    PartitionCount {
        /// The local engine's count.
        here: u16,
        /// The source's count.
        there: u16,
    },
    /// The read of a document was refused. The connection can still be used.
    #[error(transparent)]
    Document(#[from] Refusal),
    /// A node cannot join its cluster, or etcd has refused it, for this reason.
    #[error("{0}")]
    Cluster(String),
    /// etcd did not answer, for this reason.
    #[error("{0}")]
    EtcdUnreachable(String),
    /// A change of roles or sources was refused or interrupted. No write is at risk, the connection
    /// can still be used, and it is safe to try again.
    #[error("cannot change {}", list(partitions))]
    #[non_exhaustive]
    RoleChange {
        /// The partitions that it failed for, in order. It may have failed for others too.
        partitions: Vec<PartitionId>,
        /// The reason for the failure.
        #[source]
        cause: RoleError,
    },
    /// The host's own code failed.
    #[error(transparent)]
    Host(BoxError),
    /// A [`RoutingConfig`](super::RoutingConfig) has this many addresses.
    #[error("give 1 to 256 addresses, not {0}")]
    AddressCount(usize),
    /// Two nodes that should be of one cluster differ in this way.
    #[error("the nodes are not of one cluster: {0}")]
    DifferentClusters(String),
    /// No node that is known has had these partitions active for some time.
    #[error("no node has an active copy of {}", list(.0))]
    NoActiveCopy(Vec<PartitionId>),
}

impl Error {
    pub(super) fn protocol(rule: &'static str) -> Self {
        Disconnect::Protocol(rule).into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

impl From<Refused> for Error {
    fn from(Refused { partitions, cause }: Refused) -> Self {
        Self::RoleChange { partitions, cause }
    }
}

/// Formats sorted `partitions` as, for example, `partitions 0-3,7`.
pub(super) fn list(partitions: &[PartitionId]) -> String {
    const MAX_RUNS: usize = 8;
    let runs = partitions.chunk_by(|a, b| a.checked_add(1) == Some(*b));
    let runs = Vec::from_iter(runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    }));
    match partitions.len() {
        1 => format!("partition {}", runs[0]),
        count if runs.len() > MAX_RUNS => {
            format!("{count} partitions ({},...)", runs[..MAX_RUNS].join(","))
        }
        _ => format!("partitions {}", runs.join(",")),
    }
}

impl From<FrameError> for Error {
    fn from(error: FrameError) -> Self {
        Disconnect::Frame(error).into()
    }
}

impl From<UnknownPartition> for Error {
    fn from(error: UnknownPartition) -> Self {
        AdminError::from(error).into()
    }
}

/// Returns the error for a reply or an event whose fields cannot be read.
pub(super) fn malformed(_: DecodeError) -> Error {
    Error::protocol("it sent a malformed message")
}
