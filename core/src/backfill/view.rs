//! Opens a view (a point-in-time snapshot) of the store for a scan, checks it, and reads its
//! chunks.
//!
//! Only the worker calls this. The purge seqno is checked on the very view that is scanned, so a
//! purge cannot remove a tombstone between the check and the read.

use std::time::{Duration, Instant};

use super::BackfillPool;
use super::scan::{Scan, ScanFailure};
use super::versions::VersionsRead;
use crate::change::{OwnedEntry, Part, Seqno};
use crate::engine_records::{EngineRecords, PartitionProgress};
use crate::history::Position;
use crate::log::record;
use crate::partition::PartitionTable;
use crate::store_api::{
    Chunk, HostBox, ScannedVersions, Store, StoreError, VersionChunk, VersionRange, View, call_host,
};
use crate::sync::Arc;

/// An open view may keep its store from reusing space, so a stalled reader's view is closed.
const MAX_IDLE_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub(super) struct ScanContext<'a> {
    pub(super) store: &'a dyn Store,
    pub(super) table: &'a PartitionTable,
    pub(super) backfills: &'a BackfillPool,
}

impl ScanContext<'_> {
    /// Whether the scan's epoch has been replaced. Its stream then discards whatever it has sent.
    pub(super) fn is_stale(&self, scan: &Scan) -> bool {
        !self.table.is_current(scan.partition(), &scan.request.epoch)
    }

    pub(super) fn visible(&self, scan: &Scan) -> Seqno {
        let head = self.table.head(scan.partition());
        (scan.request.epoch).visible(head, scan.request.listener.visibility)
    }

    /// Makes the transaction that ends at `seqno` durable, if it has been published.
    pub(super) fn sync_through(&self, scan: &Scan, seqno: Seqno) -> Result<(), StoreError> {
        let partition = scan.partition();
        if self.visible(scan) < seqno && seqno <= self.table.head(partition).high() {
            call_host(|| self.store.sync())?;
            self.table
                .mark_durable(partition, &scan.request.epoch, seqno);
        }
        Ok(())
    }
}

/// The properties of a view that a DCP snapshot marker needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ViewSummary {
    pub(crate) high: Seqno,
    pub(crate) progress: PartitionProgress,
    /// With `find_last`, this is the reader's last entry or the last purge. Otherwise it is `high`.
    pub(crate) last: Seqno,
}

pub(super) struct OpenView<'a> {
    view: HostBox<dyn View + 'a>,
    /// The collection events and prepares that the reader gets from the engine records, in order.
    engine_entries: Vec<Arc<OwnedEntry>>,
    pub(super) summary: ViewSummary,
    /// The view is of a replica that has only part of the snapshot that ends at this seqno.
    pub(super) partial_until: Option<Seqno>,
    /// The view is closed at this time, however busy it is. With `None`, it never expires.
    too_old_at: Option<Instant>,
    pub(super) used_at: Instant,
    /// Whether the worker has read a chunk of this view for the stream.
    pub(super) was_read: bool,
}

impl Drop for OpenView<'_> {
    fn drop(&mut self) {
        tracing::debug!("a backfill's view is closed");
    }
}

impl<'a> OpenView<'a> {
    pub(super) fn open(
        context: ScanContext<'a>,
        scan: &Scan,
        position: &Position,
        now: Instant,
    ) -> Result<Self, ScanFailure> {
        // The high seqno is read first, so the view can be ahead of it but never behind.
        let published = context.table.head(scan.partition()).high();
        let mut view = HostBox::new(call_host(|| context.store.view(scan.partition()))?);
        let (high, purged, engine_records) = call_host(|| {
            let (high, purged) = (view.high_seqno(), view.purge_seqno());
            Ok((high, purged, EngineRecords::read(&mut *view)?))
        })?;
        let options = scan.request.options;
        let reader = options.reader_state(position);
        // A stream scans only for what has been published after its position.
        let needed = published
            .max(reader.snapshot_end)
            .max(Seqno(reader.seqno.0 + 1));
        if high < needed {
            let fault = format!("seqno {needed} was published, but a later view ends at {high}");
            return Err(StoreError::BrokeContract(fault).into());
        }
        let purged = purged.max(engine_records.progress.purged);
        scan.request.epoch.note_purge(purged);
        if reader.misses_tombstones(purged) {
            return Err(ScanFailure::Purged);
        }

        let prepares = engine_records.prepares().filter(|prepare| {
            options.prepares && (options.transactions || prepare.kind().part() == Part::Only)
        });
        let events = engine_records.manifest().events();
        let mut engine_entries = Vec::from_iter(events.chain(prepares).cloned());
        engine_entries.sort_by_key(|entry| entry.seqno());
        let mut open = Self {
            view,
            engine_entries,
            summary: ViewSummary {
                high,
                progress: PartitionProgress {
                    purged,
                    ..engine_records.progress
                },
                last: high,
            },
            partial_until: engine_records.progress.partial.map(|(_, end)| end),
            too_old_at: now.checked_add(context.backfills.view_timeout),
            used_at: now,
            was_read: false,
        };
        tracing::debug!(partition = scan.partition(), "a backfill's view is opened");
        if options.find_last {
            // A marker that ended below a purged deletion would name a state that the reader does
            // not hold, and a copy that never had the deletion would let it go on from there.
            // A scan of versions may send purged deletions, so its marker must always cover them.
            let floor = match options.ignore_purge && options.versions.is_none() {
                true => Seqno::ZERO,
                false => purged.min(high),
            };
            open.summary.last = open.find_last(context, position)?.max(floor);
        }
        Ok(open)
    }

    /// Returns when the view must be closed, unless it is used again before then.
    pub(super) fn expires(&self) -> Option<Instant> {
        Some(self.too_old_at?.min(self.used_at + MAX_IDLE_TIME))
    }

    /// Returns one chunk's records, and the seqno through which they cover the view. That is at
    /// most `through`.
    pub(super) fn read(
        &mut self,
        context: ScanContext<'_>,
        after: Seqno,
        through: Seqno,
    ) -> Result<(Vec<u8>, Seqno), StoreError> {
        let chunk_bytes = context.backfills.chunk_budget.chunk_bytes();
        let mut chunk = Chunk::new(after, through, chunk_bytes, &self.engine_entries);
        let scanned = call_host(|| self.view.scan(after, &mut chunk))?;
        chunk.finish(scanned)
    }

    /// Returns one chunk of the versions in `range`, among the view's own engine entries.
    pub(super) fn read_versions(
        &mut self,
        range: VersionRange<'_>,
    ) -> Result<VersionsRead, StoreError> {
        let (after, high) = (range.after, self.summary.high);
        let mut chunk = VersionChunk::new(range, &self.engine_entries);
        match call_host(|| self.view.scan_versions(after, &mut chunk))? {
            ScannedVersions::Through(seqno) => chunk.finish(seqno).map(VersionsRead::Records),
            ScannedVersions::MissingThrough(seqno) if after < seqno && seqno <= high => {
                Ok(VersionsRead::MissingThrough(seqno))
            }
            ScannedVersions::MissingThrough(seqno) => Err(StoreError::BrokeContract(format!(
                "a view that ends at {high} lacks the versions from {after} to {seqno}"
            ))),
        }
    }

    /// Returns the seqno of the last entry that passes the reader's filter. It searches back from
    /// the end in ever longer ranges, and the first range nearly always has that entry.
    fn find_last(
        &mut self,
        context: ScanContext<'_>,
        position: &Position,
    ) -> Result<Seqno, StoreError> {
        let (mut end, mut span) = (self.summary.high, 1_u64);
        while end > position.seqno() {
            let start = Seqno(end.0.saturating_sub(span)).max(position.seqno());
            let (mut after, mut last) = (start, None);
            while after < end {
                let records;
                (records, after) = self.read(context, after, self.summary.high)?;
                let wanted = record::RecordReader(&records)
                    .filter(|entry| position.filter().is_none_or(|filter| filter.passes(entry)));
                last = wanted.last().map(|entry| entry.seqno()).or(last);
            }
            if let Some(last) = last {
                return Ok(last);
            }
            (end, span) = (start, span.saturating_mul(8));
        }
        Ok(position.seqno())
    }
}
