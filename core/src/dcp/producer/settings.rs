//! The settings that the peer has chosen in its open and its controls. `Producer` passes those
//! requests here. A control is accepted only if the peer can rely on all that it promises.

use std::time::Duration;

use crate::change::{EntryKind, Part};
use crate::dcp::connection::{HEARTBEAT_CONTROL, REPORTS_CONTROL, TRANSACTIONS_CONTROL};
use crate::dcp::error::require;
use crate::dcp::features::Features;
use crate::dcp::node_name::node_name;
use crate::dcp::wire::{Control, OpenFlags, OpenRequest, Status};
use crate::durability::PrepareKinds;
use crate::store_api::KeptHistory;

#[derive(Debug)]
pub(super) struct PeerSettings {
    pub(super) features: Features,
    kept_history: KeptHistory,
    is_open: bool,
    pub(super) flags: OpenFlags,
    noops: bool,
    noop_interval: Duration,
    pub(super) window_bytes: u32,
    /// How much is sent before the caller's other connections get a turn. `set_priority` sets it.
    pub(super) bytes_per_turn: usize,
    pub(super) compress: bool,
    pub(super) end_on_close: bool,
    pub(super) expirations: bool,
    /// Whether each stream has an id, so that a partition can have several.
    pub(super) stream_ids: bool,
    /// Whether streams have every version that the store retains, and not only each key's newest.
    pub(super) change_streams: bool,
    pub(super) sync_writes: bool,
    /// Whether the peer takes part in synchronous transactions of several keys.
    pub(super) transactions: bool,
    consumer_name: Option<String>,
    pub(super) v7_statuses: bool,
    /// Whether markers from disk use version 2.2, which carries the purge seqno.
    pub(super) purge_in_markers: bool,
    /// Whether the peer is a seqfeed replica, so that the two ends exchange reports.
    pub(super) has_reports: bool,
    /// The peer has promised never to be silent for this long.
    pub(super) heartbeat_timeout: Option<Duration>,
}

impl PeerSettings {
    pub(super) fn new(features: Features, kept_history: KeptHistory) -> Self {
        Self {
            features,
            kept_history,
            is_open: false,
            flags: OpenFlags::empty(),
            noops: false,
            noop_interval: Duration::from_secs(20),
            window_bytes: 0,
            bytes_per_turn: 256 << 10,
            compress: false,
            end_on_close: false,
            expirations: false,
            stream_ids: false,
            change_streams: false,
            sync_writes: false,
            transactions: false,
            consumer_name: None,
            v7_statuses: false,
            purge_in_markers: false,
            has_reports: false,
            heartbeat_timeout: None,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn noop_interval(&self) -> Option<Duration> {
        self.noops.then_some(self.noop_interval)
    }

    /// Returns the peer's name in a topology, if it takes part in synchronous replication.
    pub(super) fn replica_name(&self) -> Option<&str> {
        self.consumer_name.as_deref().filter(|_| self.sync_writes)
    }

    /// Whether the peer takes part in the synchronous write of which `step` is a step.
    pub(super) fn takes_part_in(&self, step: EntryKind) -> bool {
        self.sync_writes && (self.transactions || step.part() == Part::Only)
    }

    pub(super) fn prepare_kinds(&self) -> PrepareKinds {
        PrepareKinds {
            all_collections: self.features.collections,
            transactions: self.transactions,
        }
    }

    /// Returns the name under which the peer would take a partition over, or "" if it has sent
    /// none.
    pub(super) fn node_name(&self) -> &str {
        self.consumer_name.as_deref().unwrap_or_default()
    }

    /// Whether the peer accepts seqno-advanced messages. A replica must, or it might never finish a
    /// snapshot that ends in a purged deletion.
    pub(super) fn takes_seqno_advanced(&self) -> bool {
        self.features.collections || self.replica_name().is_some()
    }

    /// Whether the peer's streams can fill a replica. The messages of synchronous writes and of
    /// takeovers have no stream id, and the retained history has no prepares.
    pub(super) fn suits_a_replica(&self) -> bool {
        !self.stream_ids && !self.change_streams
    }

    /// Checks that a request has a stream id if, and only if, the peer has turned them on.
    pub(super) fn check_stream_id(&self, stream_id: Option<u16>) -> Result<(), Status> {
        let is_valid = stream_id.is_some() == self.stream_ids && stream_id != Some(0);
        require(is_valid, Status::STREAM_ID_INVALID)
    }

    pub(super) fn omits_values(&self) -> bool {
        self.flags
            .intersects(OpenFlags::NO_VALUE | OpenFlags::NO_VALUE_KEEP_DATATYPE)
    }

    pub(super) fn open(&mut self, open: &OpenRequest<'_>) -> Result<(), Status> {
        let lacks_xattrs = open.flags.contains(OpenFlags::INCLUDE_XATTRS) && !self.features.xattrs;
        if self.is_open()
            || !open.flags.contains(OpenFlags::PRODUCER)
            || !open.json.is_empty()
            || lacks_xattrs
        {
            return Err(Status::EINVAL);
        }
        if open.flags.contains(OpenFlags::SKIP_BACKFILL_DELETIONS) {
            return Err(Status::NOT_SUPPORTED);
        }
        (self.is_open, self.flags) = (true, open.flags);
        Ok(())
    }

    pub(super) fn control(
        &mut self,
        control: &Control<'_>,
        has_streams: bool,
    ) -> Result<(), Status> {
        let text = |bytes| str::from_utf8(bytes).map_err(|_| Status::EINVAL);
        let (name, setting) = (text(control.name)?, text(control.setting)?);
        let on = setting == "true";
        match (name, setting) {
            ("enable_noop", _) => self.noops = on,
            ("set_noop_interval", _) => self.noop_interval = parse_seconds(setting)?,
            (HEARTBEAT_CONTROL, _) => self.heartbeat_timeout = Some(parse_seconds(setting)?),
            (REPORTS_CONTROL, "true") if !has_streams && self.replica_name().is_some() => {
                self.has_reports = true
            }
            ("connection_buffer_size", _) => {
                self.window_bytes = setting.parse().map_err(|_| Status::EINVAL)?
            }
            ("set_priority", "high") => self.bytes_per_turn = 1 << 20,
            ("set_priority", "medium") => self.bytes_per_turn = 256 << 10,
            ("set_priority", "low") => self.bytes_per_turn = 64 << 10,
            ("force_value_compression", _) if self.features.snappy => self.compress = on,
            ("send_stream_end_on_client_close_stream", _) if on || !self.end_on_close => {
                self.end_on_close = on
            }
            ("enable_expiry_opcode", _) => self.expirations = on,
            // A stream could not change what it sends half way.
            ("enable_sync_writes", "true") if !has_streams => {
                require(self.suits_a_replica(), Status::NOT_SUPPORTED)?;
                self.sync_writes = true
            }
            ("enable_stream_id", "true") if !has_streams => {
                require(!self.sync_writes, Status::NOT_SUPPORTED)?;
                self.stream_ids = true
            }
            ("change_streams", "true") if !has_streams => {
                let has_history = self.kept_history >= KeptHistory::Versions;
                require(has_history && !self.sync_writes, Status::NOT_SUPPORTED)?;
                self.change_streams = true
            }
            // Without collections, the peer could be sent only some of a transaction's keys.
            (TRANSACTIONS_CONTROL, "true")
                if !has_streams && self.sync_writes && self.features.collections =>
            {
                self.transactions = true
            }
            ("consumer_name", _) if !has_streams => {
                self.consumer_name = Some(node_name(control.setting).ok_or(Status::EINVAL)?);
            }
            ("v7_dcp_status_codes", "true") => self.v7_statuses = true,
            ("max_marker_version", "2.2") if self.features.collections => {
                self.purge_in_markers = true
            }
            // These ask for what the producer always does. Its eviction hint is zero either way.
            ("supports_cursor_dropping" | "supports_cursor_dropping_vulcan", "true")
            | ("backfill_order", "round-robin")
            | ("supports_hifi_MFU", _) => {}
            // These let a producer read in the order that suits its disk, but do not demand another
            // order. So streams that take turns, each in seqno order, satisfy them.
            ("enable_out_of_order_snapshots", "true" | "true_with_seqno_advanced")
            | ("backfill_order", "sequential") => {}
            ("include_deleted_user_xattrs", "true")
                if self.flags.contains(OpenFlags::INCLUDE_DELETED_USER_XATTRS) => {}
            ("supports_cursor_dropping" | "supports_cursor_dropping_vulcan", _)
            | ("max_marker_version", "2.2")
            | ("stream_buffer_size" | "flatbuffers_system_events" | "cache_transfer", _) => {
                return Err(Status::NOT_SUPPORTED);
            }
            _ => return Err(Status::EINVAL),
        }
        Ok(())
    }
}

fn parse_seconds(setting: &str) -> Result<Duration, Status> {
    let seconds = setting.parse().ok().filter(|&seconds| seconds >= 0.1);
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or(Status::EINVAL)
}
