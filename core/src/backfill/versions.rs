//! The part of a scan that reads every version, for `every_version` and `old_values`.
//!
//! The worker calls it before each chunk. Where the store lacks versions, the worker reads each key's
//! newest instead. Those leave out keys that changed again later in the view, so the reader is
//! consistent again only at the view's end.
//!
//! Retained versions include their tombstones, so a purge matters only where versions are missing.
//! They can also be read as far as the reader may see, though the view goes further.

use super::scan::{Scan, ScanFailure, ScanReply, ScanRequest, VersionOptions};
use super::view::{OpenView, ScanContext};
use crate::change::Seqno;
use crate::history::Position;
use crate::store_api::{StoreError, VersionRange, VersionRecords};

pub(super) struct VersionScan {
    options: VersionOptions,
    ignores_purge: bool,
    /// The reader gets only each key's newest version through this seqno.
    missing_through: Seqno,
    /// Below this seqno, the end of a transaction is not a consistent point for the reader.
    consistent_from: Seqno,
    /// Whether the last chunk was cut inside a transaction.
    is_inside: bool,
    search: MissingSearch,
}

/// What a view has after some seqno.
pub(super) enum VersionsRead {
    Records(VersionRecords),
    MissingThrough(Seqno),
}

pub(super) enum VersionStep {
    /// The reply, and whether it completes the scan.
    Reply(ScanReply, bool),
    /// The store lacks the versions from the position through this seqno.
    Missing(Seqno),
    /// The turn is used up, and there is no reply yet.
    Searching,
}

impl VersionScan {
    /// Returns `None` unless the request is for versions.
    pub(super) fn new(request: &ScanRequest) -> Option<Self> {
        Some(Self {
            options: request.options.versions?,
            ignores_purge: request.options.ignore_purge,
            missing_through: Seqno::ZERO,
            consistent_from: request.from.reader_state().snapshot_end,
            is_inside: false,
            search: MissingSearch::default(),
        })
    }

    /// Reads the next versions, and moves `position` past them.
    pub(super) fn step(
        &mut self,
        context: ScanContext<'_>,
        scan: &Scan,
        open: &mut OpenView<'_>,
        position: &mut Position,
    ) -> Result<VersionStep, StoreError> {
        let after = position.seqno();
        if after < self.missing_through {
            return Ok(VersionStep::Missing(self.missing_through));
        }
        if self.options.whole_views {
            self.consistent_from = open.summary.high;
        }
        let needed = self.consistent_from.max(Seqno(after.0 + 1));
        if scan.request.options.sync_store && context.visible(scan) < needed {
            context.sync_through(scan, context.table.head(scan.partition()).high())?;
        }
        let limit = context.visible(scan).min(open.summary.high);
        if limit < needed {
            return Ok(VersionStep::Reply(ScanReply::NotVisible(needed), false));
        }
        if !self.ignores_purge
            && let Some(step) = self.search.step(context, open, position)?
        {
            return Ok(step);
        }

        let stop = limit.min(scan.request.end.max(self.consistent_from));
        let range = VersionRange {
            stop,
            starts_inside: self.is_inside,
            wants_old_values: self.options.old_values,
            filter: position.filter().map(|filter| &**filter),
            ..plain_range(context, after, limit)
        };
        let read = match open.read_versions(range)? {
            VersionsRead::Records(read) => read,
            VersionsRead::MissingThrough(through) => return Ok(VersionStep::Missing(through)),
        };
        (open.was_read, self.is_inside) = (true, read.ends_inside);
        // The end of an unfinished transaction is not known yet, but it is at or below `limit`.
        let consistent_at = match read.ends_inside {
            true => limit,
            false => self.consistent_from.max(read.through),
        };
        position.advance_in_versions(read.through, consistent_at);
        let is_complete = position.is_consistent() && read.through >= stop;
        let view = self.options.whole_views.then_some(open.summary);
        let reply = ScanReply::Versions(read.records, position.clone(), view);
        Ok(VersionStep::Reply(reply, is_complete))
    }

    /// Prepares to read each key's newest version through `through`. Returns the reply that must
    /// come first, if the reader has yet to be told.
    pub(super) fn fall_back(
        &mut self,
        open: &OpenView<'_>,
        position: &Position,
        through: Seqno,
    ) -> Result<Option<ScanReply>, ScanFailure> {
        let purged = open.summary.progress.purged;
        if !self.ignores_purge && position.reader_state().misses_tombstones(purged) {
            return Err(ScanFailure::Purged);
        }
        (self.consistent_from, self.is_inside) = (open.summary.high, false);
        let is_new = std::mem::replace(&mut self.missing_through, through) < through;
        Ok(is_new.then_some(ScanReply::MissingVersions(through)))
    }
}

fn plain_range(context: ScanContext<'_>, after: Seqno, limit: Seqno) -> VersionRange<'static> {
    VersionRange {
        after,
        starts_inside: false,
        stop: limit,
        limit,
        full_at_bytes: context.backfills.chunk_budget.chunk_bytes(),
        wants_old_values: false,
        filter: None,
    }
}

/// For a reader that holds no purged key, finds the end of the last stretch of missing versions
/// that starts below the purge seqno. If it were given versions from before that stretch, it could
/// miss their tombstones. It would then roll back to zero, and meet the same stretch again.
///
/// What is missing in one view is missing in each later one, so the search outlives its views.
#[derive(Default)]
struct MissingSearch {
    reached: Seqno,
    last_missing: Seqno,
}

impl MissingSearch {
    /// Reads at most one chunk. Returns `None` if the reader can have the versions at `position`.
    fn step(
        &mut self,
        context: ScanContext<'_>,
        open: &mut OpenView<'_>,
        position: &Position,
    ) -> Result<Option<VersionStep>, StoreError> {
        let (after, high) = (self.reached.max(position.seqno()), open.summary.high);
        let purged = open.summary.progress.purged.min(high);
        if position.reader_state().misses_tombstones(purged) {
            return Ok(None);
        }
        if after >= purged {
            let is_missing = self.last_missing > position.seqno();
            return Ok(is_missing.then_some(VersionStep::Missing(self.last_missing)));
        }
        match open.read_versions(plain_range(context, after, high))? {
            VersionsRead::Records(read) => self.reached = read.through,
            VersionsRead::MissingThrough(end) => (self.reached, self.last_missing) = (end, end),
        }
        Ok(Some(VersionStep::Searching))
    }
}
