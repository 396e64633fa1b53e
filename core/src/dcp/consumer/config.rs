//! A consumer's settings, and the open flags and controls that `setup` derives from them.

use std::time::Duration;

use crate::cluster::Peer;
use crate::dcp::connection::{
    DEFAULT_IDLE_TIMEOUT, HEARTBEAT_CONTROL, REPORTS_CONTROL, TRANSACTIONS_CONTROL,
};
use crate::dcp::error::SetupError;
use crate::dcp::features::Features;
use crate::dcp::node_name::check_node_name;
use crate::dcp::wire::OpenFlags;

/// The settings of a [`Consumer`](super::Consumer). No method blocks.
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

/// The identities of the two ends, when both are `net::Node`s.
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
    /// `name` is this node's name in a [`Topology`](crate::Topology), of 1 to 250 bytes. A
    /// controller's open may replace it.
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
    pub fn window_bytes(mut self, window_bytes: u32) -> Self {
        self.window_bytes = window_bytes;
        self
    }

    /// How many bytes of unfinished snapshots to buffer before writing them to the store anyway. At
    /// most half of the window, which is the default.
    pub fn batch_bytes(mut self, batch_bytes: u32) -> Self {
        self.batch_bytes = batch_bytes;
        self
    }

    /// How often the producer is to send a noop: 20 s by default, and at least 0.1 s. With none, a
    /// dead peer goes unnoticed, and the protocol allows neither collections nor xattrs.
    pub fn noop_interval(mut self, noop_interval: Option<Duration>) -> Self {
        self.noop_interval = noop_interval;
        self
    }

    /// With noops on, how long the producer may be silent: 360 s by default, and never less than
    /// two noop intervals.
    pub fn idle_timeout(mut self, idle_timeout: Duration) -> Self {
        self.idle_timeout = idle_timeout;
        self
    }

    /// Whether to offer the status codes of Couchbase 7 for a missing stream and a stale opaque.
    /// Off by default.
    pub fn v7_statuses(mut self, v7_statuses: bool) -> Self {
        self.v7_statuses = v7_statuses;
        self
    }

    /// Requires reports, sends heartbeats, and makes each side save the other's address. Like the
    /// `cluster` module, this is not in the API.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn between_nodes(mut self, source: Peer, own_address: Option<String>) -> Self {
        self.between_nodes = Some(BetweenNodes {
            source,
            own_address,
        });
        self
    }

    /// Returns how often the consumer sends a heartbeat. A noop can wait behind a window of data,
    /// so with noop replies alone a slow link would look like a dead replica.
    pub(super) fn heartbeat_interval(&self) -> Option<Duration> {
        self.noop_interval.filter(|_| self.between_nodes.is_some())
    }

    pub(super) fn check(&self) -> Result<(), SetupError> {
        check_node_name(&self.name)?;
        if let Some(nodes) = &self.between_nodes {
            // The replica saves its source's name.
            check_node_name(&nodes.source.name)?;
        }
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

    /// Returns how many bytes of unfinished snapshots force a flush. The limit is at most half of
    /// the window, or flow control could stop the producer before the limit was reached.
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

    pub(super) fn controls(&self) -> Vec<RequestedControl> {
        let control = |name, setting: &dyn ToString, optional| RequestedControl {
            name,
            setting: setting.to_string(),
            optional,
        };
        let mut controls = vec![
            control("connection_buffer_size", &self.window_bytes, false),
            control("send_stream_end_on_client_close_stream", &true, false),
            control("enable_sync_writes", &true, false),
            control("consumer_name", &self.name, false),
            control("enable_expiry_opcode", &true, true),
            control(REPORTS_CONTROL, &true, self.between_nodes.is_none()),
        ];
        if self.heartbeat_interval().is_some() {
            let seconds = self.idle_timeout.as_secs_f64();
            controls.push(control(HEARTBEAT_CONTROL, &seconds, false));
        }
        if let Some(interval) = self.noop_interval {
            controls.push(control("enable_noop", &true, false));
            controls.push(control("set_noop_interval", &interval.as_secs_f64(), false));
        }
        if self.features.collections {
            controls.push(control("max_marker_version", &"2.2", true));
            controls.push(control(TRANSACTIONS_CONTROL, &true, true));
        }
        if self.v7_statuses {
            controls.push(control(V7_CONTROL, &true, true));
        }
        controls
    }
}

pub(super) const V7_CONTROL: &str = "v7_dcp_status_codes";
