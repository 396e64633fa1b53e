//! How far named subscribers hold back a purge, and when they no longer do. `Engine::purge` and the
//! history's compactor ask here.
//!
//! A purge goes as far as the partition's *oldest hold*. The tombstones that it then has to leave
//! are *charged* to the names that are there. A name whose charges pass the limit is given up in
//! that partition, and the purge goes on to the next hold. So a name that nobody reads any more
//! cannot make another lose its place.
//!
//! Nothing records that a name was given up. Its position is below the purge seqno from then on, so
//! its reader is told to roll back, on any copy and after any restart.

use super::{Place, Places, Subscriber, Subscribers};
use crate::change::{PartitionId, Seqno};
use crate::log::record::{self, RecordReader};
use crate::partition::table::PartitionTable;
use crate::store_api::{BoxError, Chunk, Scanned, Store, StoreError, View, call_host};

const SCAN_BYTES: usize = 256 << 10;

/// What a name holds in one partition, as last measured since its place there was saved.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Charge {
    bytes: u64,
    /// Where a scan has measured `bytes`, the seqno at which it stopped.
    scanned_through: Seqno,
    is_given_up: bool,
}

impl Subscriber {
    pub(super) fn is_given_up(&self, partition: PartitionId) -> bool {
        (self.charges.get(&partition)).is_some_and(|charge| charge.is_given_up)
    }

    pub(super) fn note_saved(&mut self, places: Places) {
        let earlier = std::mem::replace(&mut self.saved, places);
        (self.charges).retain(|partition, _| earlier.get(partition) == self.saved.get(partition));
    }

    /// The places from which it may resume: the newest, or after a crash the saved one.
    fn places_in(&self, partition: PartitionId) -> impl Iterator<Item = &Place> {
        [&self.places, &self.saved]
            .into_iter()
            .filter_map(move |places| places.get(&partition))
    }

    /// How far it lets the partition be purged, unless a purge has passed it already.
    fn hold(&self, partition: PartitionId, purged: Seqno) -> Option<Seqno> {
        let holds = (self.places_in(partition))
            .flat_map(|place| [place.resumes_if_purged_through(), place.may_purge_through()]);
        let hold = holds.filter(|&hold| hold >= purged).min();
        hold.filter(|_| !self.is_given_up(partition))
    }

    fn held_bytes_outside(&self, partition: PartitionId) -> u64 {
        let others = self.charges.iter().filter(|&(&id, _)| id != partition);
        others.fold(0, |sum, (_, charge)| sum.saturating_add(charge.bytes))
    }
}

impl Subscribers {
    /// Returns the seqno through which every name lets `partition` be purged, if any holds it.
    pub(crate) fn oldest_hold(&self, partition: PartitionId, purged: Seqno) -> Option<Seqno> {
        let state = self.state.lock();
        let names = state.names.values();
        names
            .filter_map(|named| named.hold(partition, purged))
            .min()
    }

    /// Charges `bytes` to the names that hold `partition` at `hold`, and gives up those that are then
    /// past the limit. Returns whether the purge must still stop there.
    pub(crate) fn charge(&self, partition: PartitionId, hold: Seqno, bytes: u64) -> bool {
        self.set_charge(partition, hold, (bytes, Seqno::ZERO))
    }

    fn set_charge(
        &self,
        partition: PartitionId,
        hold: Seqno,
        (bytes, scanned_through): (u64, Seqno),
    ) -> bool {
        let (mut state, mut is_held) = (self.state.lock(), false);
        for (name, named) in &mut state.names {
            if named.hold(partition, hold) != Some(hold) {
                continue;
            }
            let total = named.held_bytes_outside(partition).saturating_add(bytes);
            let is_given_up = total > self.max_held_bytes;
            if is_given_up {
                tracing::warn!(
                    partition,
                    ?name,
                    "a subscriber holds too much, and loses its place"
                );
            }
            let charge = Charge {
                bytes: if is_given_up { 0 } else { bytes },
                scanned_through,
                is_given_up,
            };
            named.charges.insert(partition, charge);
            is_held |= !is_given_up;
        }
        is_held
    }

    /// Returns the last scan above `hold`, and the least room that a name there has for its result.
    fn last_scan(&self, partition: PartitionId, hold: Seqno) -> (Charge, u64) {
        let state = self.state.lock();
        let (mut last, mut room_bytes) = (Charge::default(), self.max_held_bytes);
        for named in state.names.values() {
            if named.hold(partition, hold) == Some(hold) {
                last = named.charges.get(&partition).copied().unwrap_or(last);
                let outside = named.held_bytes_outside(partition);
                room_bytes = room_bytes.min(self.max_held_bytes.saturating_sub(outside));
            }
        }
        (last, room_bytes)
    }

    /// Whether some name has yet to acknowledge `seqno`.
    pub(crate) fn awaits(&self, partition: PartitionId, seqno: Seqno) -> bool {
        let state = self.state.lock();
        let mut places = (state.names.values()).flat_map(|named| named.places_in(partition));
        places.any(|place| place.position.seqno() < seqno)
    }
}

/// Returns how far a host's purge through `through` may go. Blocks on the store if a name is behind
/// that, to measure the tombstones that it holds.
pub(crate) fn purge_limit(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    through: Seqno,
) -> Result<Seqno, StoreError> {
    let subscribers = &table.subscribers;
    let oldest = |purged| (subscribers.oldest_hold(partition, purged)).filter(|&at| at < through);
    if oldest(Seqno::ZERO).is_none() {
        return Ok(through);
    }
    let purged = with_view(table, store, partition, |view| Ok(view.purge_seqno()))?;
    let measure = |after| tombstone_bytes(table, store, partition, (after, through));
    while let Some(hold) = oldest(purged) {
        let (last, room_bytes) = subscribers.last_scan(partition, hold);
        let can_go_on = hold < last.scanned_through && last.scanned_through <= through;
        let mut bytes = u64::MAX;
        if can_go_on {
            bytes = last.bytes.saturating_add(measure(last.scanned_through)?);
        }
        // A running sum also has the tombstones that later writes have replaced.
        if !can_go_on || bytes > room_bytes {
            bytes = measure(hold)?;
        }
        if subscribers.set_charge(partition, hold, (bytes, through)) {
            return Ok(hold);
        }
    }
    Ok(through)
}

/// Runs `read` under the engine's write lock, which `Engine::without_views` takes. Writers may wait
/// for that lock too, so `read` must be brief.
fn with_view<T>(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    read: impl FnOnce(&mut dyn View) -> Result<T, BoxError>,
) -> Result<T, StoreError> {
    let _write_lock = table.write_lock.lock();
    call_host(|| read(&mut *store.view(partition)?))
}

/// Reads each chunk in a view of its own. A write in between can only move a key above `through`.
fn tombstone_bytes(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    (mut after, through): (Seqno, Seqno),
) -> Result<u64, StoreError> {
    let (mut bytes, mut scanned) = (0, Scanned::Part);
    while after < through && scanned == Scanned::Part {
        let records;
        (records, after) = with_view(table, store, partition, |view| {
            // The partition may have been rewound or deleted.
            if view.high_seqno() <= after {
                return Ok((Default::default(), through));
            }
            let mut chunk = Chunk::new(after, view.high_seqno(), SCAN_BYTES, &[]);
            scanned = view.scan(after, &mut chunk)?;
            Ok(chunk.finish(scanned)?)
        })?;
        for entry in RecordReader(&records) {
            if entry.seqno() <= through && entry.change.edit.op.is_tombstone() {
                bytes += record::encoded_len(&entry) as u64;
            }
        }
    }
    Ok(bytes)
}
