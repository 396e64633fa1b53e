//! Validates a stream request, and works out where the stream starts and ends. `stream` calls it.
//!
//! The checks run in the protocol's order, because the first that fails decides the status. The
//! epoch is the partition's role and history at one moment; the stream ends if those change.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::settings::PeerSettings;
use crate::backfill::ScanOptions;
use crate::change::{PartitionId, Seqno};
use crate::cluster::{PartitionState, Role};
use crate::dcp::error::require;
use crate::dcp::wire::{OpenFlags, Status, StreamFlags, StreamRequest};
use crate::history::{Filter, Position, ReaderState};
use crate::partition::{Epoch, PartitionTable, Visibility};
use crate::stream::StreamOptions;

/// This is far more than a filter of every collection needs.
const MAX_JSON_BYTES: usize = 64 << 10;

pub(super) enum RequestRefusal {
    Status(Status),
    Rollback(Seqno),
}

impl From<Status> for RequestRefusal {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

pub(super) fn check_stream_request(
    table: &PartitionTable,
    settings: &PeerSettings,
    partition: PartitionId,
    request: &StreamRequest<'_>,
    has_live_stream: bool,
) -> Result<(Position, StreamOptions), RequestRefusal> {
    let has = |flag| request.flags.contains(flag);
    let takeover = has(StreamFlags::TAKEOVER);
    require(!has(StreamFlags::CACHE_TRANSFER), Status::NOT_SUPPORTED)?;
    require(table.check(partition).is_ok(), Status::NOT_MY_VBUCKET)?;
    let (epoch, (high, durable)) = table.within_epoch(partition, |epoch, head| {
        (head.high(), epoch.visible(head, Visibility::Durable))
    });
    require(
        may_serve(&epoch, settings, request.flags),
        Status::NOT_MY_VBUCKET,
    )?;
    let needs_noops =
        settings.features.collections || settings.flags.contains(OpenFlags::INCLUDE_XATTRS);
    require(
        !needs_noops || settings.noop_interval().is_some(),
        Status::NOT_SUPPORTED,
    )?;

    let mut reader = ReaderState {
        uuid: request.uuid,
        seqno: request.start,
        snapshot_start: request.snapshot_start,
        snapshot_end: request.snapshot_end,
        strict: has(StreamFlags::STRICT_UUID),
        ..ReaderState::default()
    };
    if has(StreamFlags::FROM_LATEST) {
        (reader.seqno, reader.snapshot_start, reader.snapshot_end) = (high, high, high);
        if reader.uuid == 0 {
            reader.uuid = epoch.state.failover.newest_uuid();
        }
    }
    let in_its_snapshot = (reader.snapshot_start..=reader.snapshot_end).contains(&reader.seqno);
    require(
        reader.seqno <= request.end && in_its_snapshot,
        Status::ERANGE,
    )?;

    let json = StreamRequestJson::parse(request.json)?;
    let manifest = table.manifest(partition);
    let exists = |&id: &u32| id == 0 || manifest.is_live(id);
    require(
        json.collections.iter().flatten().all(exists),
        Status::UNKNOWN_COLLECTION,
    )?;
    require(!json.has_stream_id, Status::STREAM_ID_INVALID)?;
    require(
        json.collections.is_none() || !(settings.sync_writes || takeover),
        Status::NOT_SUPPORTED,
    )?;
    let can_take_over = !settings.omits_values() && !settings.node_name().is_empty();
    require(!takeover || can_take_over, Status::NOT_SUPPORTED)?;
    require(
        !takeover || (table.replication(partition)).permits_takeover(&epoch, settings.node_name()),
        Status::EACCESS,
    )?;
    require(!has_live_stream, Status::KEY_EEXISTS)?;
    // A takeover may leave nothing out.
    require(
        !takeover || settings.transactions || !table.replication(partition).has_open_transaction(),
        Status::ETMPFAIL,
    )?;

    // A new replica has no history to serve until its source has replied. A replica that is not
    // whole has no end at which a bounded stream could stop.
    let stops_early = has(StreamFlags::TO_LATEST) || has(StreamFlags::DISK_ONLY);
    let whole_at = epoch.state.whole_at;
    let is_whole = || high >= whole_at && table.replication(partition).is_consistent();
    require(
        whole_at != PartitionState::UNKNOWN && (!stops_early || is_whole()),
        Status::ETMPFAIL,
    )?;

    let ignore_purge = has(StreamFlags::IGNORE_PURGED_TOMBSTONES) && !takeover;
    reader.purge_waived_through = if ignore_purge {
        Seqno::MAX
    } else {
        json.purge_seqno
    };
    if let (_, Some(bound)) = table.rollback_for(partition, &reader) {
        require(!may_yet_catch_up(&epoch, &reader, high), Status::ETMPFAIL)?;
        return Err(RequestRefusal::Rollback(bound));
    }
    // An earlier stream may have taken this peer past prepares that it was not sent. A source that
    // is no longer active has made this check already, when the move began.
    if takeover && epoch.role() == Some(Role::Active) {
        let (node, kinds) = (settings.node_name(), settings.prepare_kinds());
        let may_lack = (table.replication(partition)).may_lack_prepares(node, reader.seqno, kinds);
        require(!may_lack, Status::ETMPFAIL)?;
    }
    let end = if takeover || has(StreamFlags::TO_LATEST) {
        high
    } else if has(StreamFlags::DISK_ONLY) {
        durable
    } else {
        request.end
    };
    require(reader.seqno <= end.min(high), Status::ERANGE)?;
    require(
        high > Seqno::ZERO || table.replication(partition).is_consistent(),
        Status::ETMPFAIL,
    )?;

    let collections = if settings.features.collections {
        json.collections
    } else {
        Some([0].into())
    };
    let filter = Filter {
        collections,
        ..Filter::default()
    }
    .shared();
    let options = StreamOptions {
        end,
        outlives_partition: false,
        // If the epoch has changed since the checks, the stream ends before it sends anything.
        origin: Some(epoch),
        scan: ScanOptions {
            sync_store: false,
            prepares: settings.sync_writes || takeover,
            transactions: settings.transactions || takeover,
            ignore_purge,
            find_last: !settings.takes_seqno_advanced() && !takeover,
            versions: None,
        },
    };
    let position = Position::from_reader_state(partition, &reader);
    Ok((position.with_filter(filter.as_ref()), options))
}

/// Whether this replica is merely behind. If so, it must not roll back a copy that is ahead of it.
fn may_yet_catch_up(epoch: &Epoch, reader: &ReaderState, high: Seqno) -> bool {
    let state = &epoch.state;
    // An emptied replica waits for seqno 1 even if it has nothing to regain. That may never come.
    let is_regaining = high.max(Seqno(1)) < state.whole_at;
    (state.role.follows() && is_regaining) || epoch.may_yet_reach(reader)
}

fn may_serve(epoch: &Epoch, settings: &PeerSettings, flags: StreamFlags) -> bool {
    if flags.contains(StreamFlags::TAKEOVER) {
        return epoch.can_move_to(settings.node_name());
    }
    match epoch.role() {
        Some(Role::Active) => true,
        Some(Role::Replica) => !flags.contains(StreamFlags::ACTIVE_ONLY),
        Some(Role::Pending | Role::Dead) | None => false,
    }
}

/// The JSON value of a stream request.
#[derive(Default)]
struct StreamRequestJson {
    collections: Option<BTreeSet<u32>>,
    purge_seqno: Seqno,
    has_stream_id: bool,
}

impl StreamRequestJson {
    fn parse(json: &[u8]) -> Result<Self, Status> {
        if json.is_empty() {
            return Ok(Self::default());
        }
        require(json.len() <= MAX_JSON_BYTES, Status::E2BIG)?;
        let object: Map<String, Value> =
            serde_json::from_slice(json).map_err(|_| Status::EINVAL)?;
        require(
            !object.contains_key("scope") && !object.contains_key("cts"),
            Status::NOT_SUPPORTED,
        )?;
        let known = ["uid", "sid", "collections", "purge_seqno"];
        require(
            known.iter().any(|&key| object.contains_key(key)),
            Status::EINVAL,
        )?;

        let number = |value: &Value, radix| {
            let text = value.as_str().ok_or(Status::EINVAL)?;
            u64::from_str_radix(text, radix).map_err(|_| Status::EINVAL)
        };
        let id = |value| u32::try_from(number(value, 16)?).map_err(|_| Status::EINVAL);
        let ids = |list| match Value::as_array(list) {
            Some(ids) if !ids.is_empty() => ids.iter().map(id).collect(),
            _ => Err(Status::EINVAL),
        };
        // The manifest uid must be well formed, but is not used.
        object.get("uid").map(|uid| number(uid, 16)).transpose()?;
        let purge_seqno = object.get("purge_seqno");
        Ok(Self {
            collections: object.get("collections").map(ids).transpose()?,
            purge_seqno: Seqno(purge_seqno.map_or(Ok(0), |seqno| number(seqno, 10))?),
            has_stream_id: object.contains_key("sid"),
        })
    }
}
