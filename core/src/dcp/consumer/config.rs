//! A consumer's settings, and what it asks of its producer.

use std::time::Duration;

use crate::cluster::Peer;
use crate::dcp::error::SetupError;
use crate::dcp::features::Features;
use crate::dcp::link::{DEFAULT_IDLE_TIMEOUT, HEARTBEAT_CONTROL, REPORTS_CONTROL};
use crate::dcp::name::check_node_name;
use crate::dcp::wire::OpenFlags;

/// How to make a [`Consumer`](super::Consumer). No method blocks.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerConfig {
    pub(super) name: String,
    pub(super) features: Features,
    pub(super) window_bytes: u32,
    batch_bytes: u32,
    pub(super) noop_interval: Option<Duration>,
    pub(super) idle_timeout: Duration,
    pub(super) v7_statuses: bool,
    pub(crate) between_nodes: Option<BetweenNodes>,
}

/// What a consumer knows if a node drives it, and its source is one too.
#[derive(Clone, Debug)]
pub(crate) struct BetweenNodes {
    pub(crate) source: Peer,
    pub(crate) own_address: Option<String>,
}

/// A control, and whether the connection can do without it.
pub(super) struct RequestedControl {
    pub(super) name: &'static str,
    pub(super) setting: String,
    pub(super) optional: bool,
}

impl ConsumerConfig {
    /// `name` is this node's in a [`Topology`](crate::Topology), of 1 to 250 bytes. A controller's
    /// open may give it another.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            features: Features::default(),
            window_bytes: 16 << 20,
            batch_bytes: u32::MAX,
            noop_interval: Some(Duration::from_secs(20)),
            idle_timeout: DEFAULT_IDLE_TIMEOUT,
            v7_statuses: false,
            between_nodes: None,
        }
    }

    /// What the producer has agreed to. Everything by default; with less, a replica lacks what is
    /// left out.
    pub fn features(self, features: Features) -> Self {
        Self { features, ..self }
    }

    /// How much the producer may send ahead of what the store has taken. 16 MiB by default. It
    /// bounds the consumer's memory, but for one message.
    pub fn window_bytes(self, window_bytes: u32) -> Self {
        Self {
            window_bytes,
            ..self
        }
    }

    /// How much of unfinished snapshots to hold before giving it to the store as it is. At most
    /// half of the window, which is the default.
    pub fn batch_bytes(self, batch_bytes: u32) -> Self {
        Self {
            batch_bytes,
            ..self
        }
    }

    /// How often the producer is to send a noop: 20 s by default, and at least 0.1 s. With none, a
    /// dead peer goes unnoticed, and the protocol allows neither collections nor xattrs.
    pub fn noop_interval(self, noop_interval: Option<Duration>) -> Self {
        Self {
            noop_interval,
            ..self
        }
    }

    /// With noops on, how long the producer may be silent: 360 s by default, and never less than
    /// two noop intervals.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self {
            idle_timeout,
            ..self
        }
    }

    /// Whether to offer the status codes of Couchbase 7 for a missing stream and a stale opaque.
    /// Off by default.
    pub fn v7_statuses(self, v7_statuses: bool) -> Self {
        Self {
            v7_statuses,
            ..self
        }
    }

    /// Insists on reports, sends heartbeats, and has each side remember the other's address. Like
    /// the `cluster` module, this is not in the API.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn between_nodes(self, source: Peer, own_address: Option<String>) -> Self {
        let between_nodes = Some(BetweenNodes {
            source,
            own_address,
        });
        Self {
            between_nodes,
            ..self
        }
    }

    /// How often the consumer shows that it is alive. A noop can wait behind a window of data, so
    /// its answer alone would let a slow link pass for a dead replica.
    pub(super) fn heartbeat_interval(&self) -> Option<Duration> {
        self.noop_interval.filter(|_| self.between_nodes.is_some())
    }

    pub(super) fn check(&self) -> Result<(), SetupError> {
        check_node_name(&self.name)?;
        // The replica saves it.
        (self.between_nodes.iter()).try_for_each(|it| check_node_name(&it.source.name))?;
        let needs_noops = self.features.collections || self.features.xattrs;
        let problem = match self.noop_interval {
            _ if self.window_bytes == 0 => "a consumer's window cannot be zero",
            Some(interval) if interval < Duration::from_millis(100) => {
                "the noop interval must be at least 0.1 s"
            }
            None if needs_noops => "collections and xattrs need noops; turn those features off too",
            _ => return Ok(()),
        };
        Err(SetupError::Config(problem))
    }

    /// No more than half of the window, or the producer could stop before there was enough.
    pub(super) fn partial_bytes(&self) -> u64 {
        self.batch_bytes.min(self.window_bytes / 2).max(1).into()
    }

    pub(super) fn open_flags(&self) -> OpenFlags {
        let mut flags = OpenFlags::PRODUCER | OpenFlags::INCLUDE_DELETE_TIMES;
        flags.set(
            OpenFlags::INCLUDE_XATTRS | OpenFlags::INCLUDE_DELETED_USER_XATTRS,
            self.features.xattrs,
        );
        flags
    }

    pub(super) fn wishes(&self) -> Vec<RequestedControl> {
        let wish = |name, setting: &dyn ToString, optional| RequestedControl {
            name,
            setting: setting.to_string(),
            optional,
        };
        let mut wishes = vec![
            wish("connection_buffer_size", &self.window_bytes, false),
            wish("send_stream_end_on_client_close_stream", &true, false),
            wish("enable_sync_writes", &true, false),
            wish("consumer_name", &self.name, false),
            wish("enable_expiry_opcode", &true, true),
            wish(REPORTS_CONTROL, &true, self.between_nodes.is_none()),
        ];
        let timeout = (self.heartbeat_interval()).map(|_| self.idle_timeout.as_secs_f64());
        wishes.extend(timeout.map(|seconds| wish(HEARTBEAT_CONTROL, &seconds, false)));
        if let Some(interval) = self.noop_interval {
            wishes.push(wish("enable_noop", &true, false));
            wishes.push(wish("set_noop_interval", &interval.as_secs_f64(), false));
        }
        wishes.extend(
            self.features
                .collections
                .then(|| wish("max_marker_version", &"2.2", true)),
        );
        wishes.extend(self.v7_statuses.then(|| wish(V7_CONTROL, &true, true)));
        wishes
    }
}

pub(super) const V7_CONTROL: &str = "v7_dcp_status_codes";
