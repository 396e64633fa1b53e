//! Validates a stream request, and works out where the stream starts and ends. `stream` calls it.
//!
//! The checks run in the protocol's order, because the first that fails decides the status. The
//! epoch is the partition's role and history at one moment; the stream ends if those change.

use super::DEFAULT_SCOPE;
use super::request_json::StreamRequestJson;
use super::settings::PeerSettings;
use super::stream_table::StreamTable;
use crate::backfill::{ScanOptions, VersionOptions};
use crate::change::{PartitionId, Seqno};
use crate::cluster::{PartitionState, Role};
use crate::dcp::error::require;
use crate::dcp::wire::{OpenFlags, Status, StreamFlags, StreamRequest};
use crate::history::{Filter, Position, ReaderState};
use crate::partition::{Epoch, PartitionTable, Visibility};
use crate::stream::StreamOptions;

pub(super) struct AcceptedRequest {
    pub(super) position: Position,
    pub(super) options: StreamOptions,
    pub(super) stream_id: Option<u16>,
}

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
    streams: &StreamTable,
) -> Result<AcceptedRequest, RequestRefusal> {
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
    let exists = |&id: &u32| manifest.has_collection(id);
    require(
        json.collections.iter().flatten().all(exists),
        Status::UNKNOWN_COLLECTION,
    )?;
    // Every collection is in the default scope, so a filter by that scope leaves nothing out.
    require(
        json.scope.is_none_or(|scope| scope == DEFAULT_SCOPE),
        Status::UNKNOWN_SCOPE,
    )?;
    settings.check_stream_id(json.stream_id)?;
    require(
        json.collections.is_none() || !(settings.sync_writes || takeover),
        Status::NOT_SUPPORTED,
    )?;
    let can_take_over =
        settings.suits_a_replica() && !settings.omits_values() && !settings.node_name().is_empty();
    require(!takeover || can_take_over, Status::NOT_SUPPORTED)?;
    require(
        !takeover || (table.replication(partition)).permits_takeover(&epoch, settings.node_name()),
        Status::EACCESS,
    )?;
    let has_live_stream = streams.find(partition, json.stream_id).is_some();
    require(!has_live_stream, Status::KEY_EEXISTS)?;
    // A takeover must leave nothing out, so a peer that does not take the prepares of transactions
    // is refused while one is open.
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
    } else if settings.change_streams {
        // The peer may have had retained versions of keys whose tombstones were purged already.
        Seqno::ZERO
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
            versions: settings.change_streams.then_some(VersionOptions {
                old_values: false,
                whole_views: true,
            }),
        },
    };
    let position = Position::from_reader_state(partition, &reader);
    Ok(AcceptedRequest {
        position: position.with_filter(filter.as_ref()),
        options,
        stream_id: json.stream_id,
    })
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
