//! Opening a view of the store for a scan, checking it, and reading from it.

use std::time::{Duration, Instant};

use super::BackfillPool;
use super::scan::{Failure, Scan};
use crate::change::{OwnedEntry, Seqno};
use crate::engine_records::{EngineRecords, PartitionProgress};
use crate::history::Position;
use crate::log::record;
use crate::partition::PartitionTable;
use crate::store_api::{Chunk, HostBox, Store, StoreError, View, call_host};
use crate::sync::Arc;

/// A view may keep its store from reusing space, so a stalled reader has none.
const MAX_IDLE_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) store: &'a dyn Store,
    pub(super) table: &'a PartitionTable,
    pub(super) backfills: &'a BackfillPool,
}

impl Context<'_> {
    /// The stream will find that out too, and discard whatever the scan has sent.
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

/// What a snapshot marker says of a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ViewSummary {
    pub(crate) high: Seqno,
    pub(crate) progress: PartitionProgress,
    /// If the reader asked to know, its last entry or the last purge, and otherwise `high`.
    pub(crate) last: Seqno,
}

pub(super) struct OpenView<'a> {
    view: HostBox<dyn View + 'a>,
    /// The entries of its ledger that the reader gets, in order.
    own: Vec<Arc<OwnedEntry>>,
    pub(super) facts: ViewSummary,
    /// It has only part of the snapshot that ends here.
    pub(super) partial_until: Option<Seqno>,
    /// When it will have been held for too long, however busy it is.
    too_old_at: Option<Instant>,
    pub(super) used_at: Instant,
    pub(super) was_read: bool,
}

impl<'a> OpenView<'a> {
    pub(super) fn open(
        context: Context<'a>,
        scan: &Scan,
        position: &Position,
        now: Instant,
    ) -> Result<Self, Failure> {
        // The log's position is fixed first, so the view can be ahead of it but never behind.
        let published = context.table.head(scan.partition()).high();
        let mut view = HostBox::new(call_host(|| context.store.view(scan.partition()))?);
        let (high, purged, engine_records) = call_host(|| {
            Ok((
                view.high_seqno(),
                view.purge_seqno(),
                EngineRecords::read(&mut *view)?,
            ))
        })?;
        let options = scan.request.options;
        let claim = options.claim(position);
        // A stream scans only for what has been published after its position.
        let needed = published
            .max(claim.snapshot_end)
            .max(Seqno(claim.seqno.0 + 1));
        if high < needed {
            let fault = format!("seqno {needed} was published, but a later view ends at {high}");
            return Err(StoreError::BrokeContract(fault).into());
        }
        let purged = purged.max(engine_records.progress.purged);
        scan.request.epoch.note_purge(purged);
        if claim.misses_tombstones(purged) {
            return Err(Failure::Purged);
        }

        let prepares = engine_records.prepares().filter(|_| options.prepares);
        let mut own = Vec::from_iter(engine_records.manifest().events().chain(prepares).cloned());
        own.sort_by_key(|entry| entry.seqno());
        let mut open = Self {
            view,
            own,
            facts: ViewSummary {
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
        if options.find_last {
            // A marker that ended below a purged deletion would name a state that the reader does
            // not hold, and a copy that never had the deletion would let it go on from there.
            let unheard = if options.ignore_purge {
                Seqno::ZERO
            } else {
                purged.min(high)
            };
            open.facts.last = open.find_last(context, position)?.max(unheard);
        }
        Ok(open)
    }

    /// When it must be let go, unless it is used again before.
    pub(super) fn expires(&self) -> Option<Instant> {
        Some(self.too_old_at?.min(self.used_at + MAX_IDLE_TIME))
    }

    /// One chunk's records, and the seqno through which they cover the view.
    pub(super) fn read(
        &mut self,
        context: Context<'_>,
        after: Seqno,
    ) -> Result<(Vec<u8>, Seqno), StoreError> {
        self.was_read = true;
        self.scan(context, after)
    }

    fn scan(&mut self, context: Context<'_>, after: Seqno) -> Result<(Vec<u8>, Seqno), StoreError> {
        let mut chunk = Chunk::new(
            after,
            self.facts.high,
            context.backfills.chunk_budget.chunk_bytes(),
            &self.own,
        );
        let scanned = call_host(|| self.view.scan(after, &mut chunk))?;
        chunk.finish(scanned)
    }

    /// Looks back from the end in ever longer stretches. The first nearly always has it.
    fn find_last(
        &mut self,
        context: Context<'_>,
        position: &Position,
    ) -> Result<Seqno, StoreError> {
        let (mut end, mut stretch) = (self.facts.high, 1_u64);
        while end > position.seqno() {
            let start = Seqno(end.0.saturating_sub(stretch)).max(position.seqno());
            let (mut after, mut last) = (start, None);
            while after < end {
                let records;
                (records, after) = self.scan(context, after)?;
                let wanted = record::RecordReader(&records)
                    .filter(|e| position.filter().is_none_or(|f| f.passes(e)));
                last = wanted.last().map(|entry| entry.seqno()).or(last);
            }
            if let Some(last) = last {
                return Ok(last);
            }
            (end, stretch) = (start, stretch.saturating_mul(8));
        }
        Ok(position.seqno())
    }
}
