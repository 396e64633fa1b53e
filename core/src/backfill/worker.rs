//! The work of one backfill thread: its scans take turns, and each turn reads at most one chunk.
//!
//! The engine's `Stepper` calls [`BackfillWorker::step`]. A scan's view can be closed between any two
//! chunks. The scan then opens a newer one, which extends the reader's unfinished snapshot.

use std::collections::BTreeMap;
use std::time::Instant;

use super::scan::{Scan, ScanFailure, ScanReply};
use super::versions::{VersionScan, VersionStep};
use super::view::{OpenView, ScanContext};
use super::{BackfillInbox, BackfillJob, BackfillPool};
use crate::change::Seqno;
use crate::history::Position;
use crate::partition::PartitionTable;
use crate::store_api::{BoxError, Store, StoreError};
use crate::sync::Arc;

/// How many scans of one thread may keep their views between chunks. Others open one per chunk.
const KEPT_VIEWS: usize = 7;

pub(crate) struct BackfillWorker<'a> {
    context: ScanContext<'a>,
    inbox: &'a BackfillInbox,
    scans: BTreeMap<u64, RunningScan<'a>>,
    /// The ids of the scans that keep a view open between their turns.
    view_holders: Vec<u64>,
    /// No view expires before this time.
    next_expiry: Option<Instant>,
    /// During a pause, scans wait here for their turn. Their flags stay set, so each is here once.
    paused: Option<Vec<Arc<Scan>>>,
}

struct RunningScan<'a> {
    scan: Arc<Scan>,
    /// The position that the stream will have once it has taken every reply.
    position: Position,
    answered: u64,
    view: Option<OpenView<'a>>,
    /// The end of the first view that was closed unread, because it was not durable yet.
    missed_view_end: Option<Seqno>,
    versions: Option<VersionScan>,
}

impl<'a> BackfillWorker<'a> {
    pub(crate) fn new(
        store: &'a dyn Store,
        table: &'a PartitionTable,
        backfills: &'a BackfillPool,
        inbox: &'a BackfillInbox,
    ) -> Self {
        Self {
            context: ScanContext {
                store,
                table,
                backfills,
            },
            inbox,
            scans: BTreeMap::new(),
            view_holders: Vec::new(),
            next_expiry: None,
            paused: None,
        }
    }

    /// Returns when to call [`Self::step`] again, even if the inbox stays empty.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.next_expiry
    }

    /// Closes the expired views, and does one job. Returns false if there was nothing to do.
    pub(crate) fn step(&mut self, now: Instant) -> bool {
        let expired = self.next_expiry.is_some_and(|at| at <= now);
        if expired {
            self.close_views(|view| view.expires().is_some_and(|at| at <= now));
        }
        match self.inbox.jobs.pop() {
            Some(BackfillJob::Turn(scan)) => match &mut self.paused {
                Some(waiting) => waiting.push(scan),
                None => {
                    scan.scheduled.clear();
                    self.turn(&scan, now);
                }
            },
            Some(BackfillJob::Sweep) => {
                self.inbox.sweep.clear();
                self.sweep();
            }
            Some(BackfillJob::Pause) => {
                self.inbox.pause.clear();
                self.pause_or_resume();
            }
            None => return expired,
        }
        true
    }

    fn pause_or_resume(&mut self) {
        let waiting = match &mut *self.inbox.pauses.lock() {
            Some(pauses) if pauses.count > 0 => Some(std::mem::take(&mut pauses.waiting)),
            _ => None,
        };
        let Some(waiting) = waiting else {
            return self.resume();
        };
        self.paused.get_or_insert_default();
        self.close_views(|_| true);
        waiting.into_iter().for_each(|sender| sender.send(()));
    }

    /// Ends a pause, and puts the scans that waited back in the inbox.
    fn resume(&mut self) {
        for scan in self.paused.take().unwrap_or_default() {
            self.inbox.jobs.push(BackfillJob::Turn(scan));
        }
    }

    fn turn(&mut self, scan: &Arc<Scan>, now: Instant) {
        if scan.is_over() {
            self.scans.remove(&scan.id);
            return;
        }
        let running = self.scans.entry(scan.id).or_insert_with(|| RunningScan {
            scan: Arc::clone(scan),
            position: scan.request.from.clone(),
            answered: 0,
            view: None,
            missed_view_end: None,
            versions: VersionScan::new(&scan.request),
        });
        if running.answered == scan.asked() {
            return;
        }
        let is_complete = running.answer(self.context, now);
        if let Ok(false) = is_complete {
            if running.answered < scan.asked() {
                // WAKE: this queues the scan on this same thread, behind the other scans.
                // Models: `scan_runs_ahead_of_reader`.
                scan.schedule(self.inbox);
            }
            return self.keep_view(scan.id);
        }
        self.scans.remove(&scan.id);
        scan.complete_backfill(is_complete.err());
    }

    /// Lets a scan that has just had its turn keep its view, if there is room.
    fn keep_view(&mut self, id: u64) {
        self.view_holders.retain(|&holder| holder != id);
        self.prune_view_holders();
        let running = self.scans.get_mut(&id).expect("it has just had its turn");
        if self.view_holders.len() == KEPT_VIEWS {
            running.close_view();
        } else if let Some(view) = &running.view {
            self.next_expiry = self.next_expiry.into_iter().chain(view.expires()).min();
            self.view_holders.push(id);
        }
    }

    fn close_views(&mut self, should_close: impl Fn(&OpenView<'_>) -> bool) {
        for id in &self.view_holders {
            if let Some(running) = self.scans.get_mut(id)
                && running.view.as_ref().is_some_and(&should_close)
            {
                running.close_view();
            }
        }
        self.prune_view_holders();
    }

    /// Removes the scans that no longer have a view from the list, and recomputes `next_expiry`.
    fn prune_view_holders(&mut self) {
        let view_of = |id: &u64| self.scans.get(id)?.view.as_ref();
        self.view_holders.retain(|id| view_of(id).is_some());
        let expiry = |id| view_of(id)?.expires();
        self.next_expiry = self.view_holders.iter().filter_map(expiry).min();
    }

    /// Ends the scans whose partition has a new epoch.
    fn sweep(&mut self) {
        let context = self.context;
        self.scans.retain(|_, RunningScan { scan, view, .. }| {
            let is_stale = context.is_stale(scan);
            if is_stale {
                *view = None;
                scan.complete_backfill(None);
            }
            !is_stale
        });
        self.prune_view_holders();
    }
}

/// A scan cannot go on without its worker, and its stream must not wait for it.
impl Drop for BackfillWorker<'_> {
    fn drop(&mut self) {
        let closed = self.context.table.is_closed();
        // The next `Stepper` answers the scans that a pause has held back.
        self.resume();
        for RunningScan { scan, view, .. } in std::mem::take(&mut self.scans).into_values() {
            drop(view);
            if !closed {
                let cause = BoxError::from("its view was dropped along with the `Stepper`");
                scan.complete_backfill(Some(StoreError::Failed(cause.into()).into()));
            }
        }
        if closed {
            let pauses = self.inbox.pauses.lock().take();
            drop(pauses);
        }
    }
}

impl<'a> RunningScan<'a> {
    fn close_view(&mut self) {
        if let Some(view) = self.view.take().filter(|view| !view.was_read) {
            self.missed_view_end.get_or_insert(view.summary.high);
        }
    }

    /// Answers the next request. Returns whether the scan is complete.
    fn answer(&mut self, context: ScanContext<'a>, now: Instant) -> Result<bool, ScanFailure> {
        if context.is_stale(&self.scan) {
            return Ok(true);
        }
        self.answered += 1;
        if !self.scan.may_read(self.answered) {
            self.scan.reply(ScanReply::Declined);
            return Ok(false);
        }
        let open = match &mut self.view {
            Some(open) => open,
            None => self
                .view
                .insert(OpenView::open(context, &self.scan, &self.position, now)?),
        };
        open.used_at = now;
        // Retained versions can be read from a view that is only partly visible, unless the reader
        // takes each view as one snapshot.
        let whole_views = (self.scan.request.options.versions).is_some_and(|it| it.whole_views);
        let missed_view_end = &mut self.missed_view_end;
        if whole_views && let Some(end) = make_visible(context, &self.scan, open, missed_view_end)?
        {
            self.reply_not_visible(end);
            return Ok(false);
        }
        let mut stop = open.summary.high;
        if let Some(versions) = &mut self.versions {
            match versions.step(context, &self.scan, open, &mut self.position)? {
                VersionStep::Missing(through) => stop = through,
                VersionStep::Searching => {
                    // The request stays open, so the scan gets another turn, behind the others.
                    self.answered -= 1;
                    return Ok(false);
                }
                VersionStep::Reply(reply, is_complete) => {
                    self.scan.reply(reply);
                    return Ok(is_complete);
                }
            }
        }
        if let Some(end) = make_visible(context, &self.scan, open, missed_view_end)? {
            self.reply_not_visible(end);
            return Ok(false);
        }
        if let Some(versions) = &mut self.versions
            && let Some(reply) = versions.fall_back(open, &self.position, stop)?
        {
            self.scan.reply(reply);
            return Ok(false);
        }
        let (records, through) = open.read(context, self.position.seqno(), stop)?;
        self.position.advance_in_view(through, open.summary.high);
        let chunk = ScanReply::Chunk(records, self.position.clone(), open.summary);
        self.scan.reply(chunk);
        Ok(self.position.is_consistent())
    }

    /// Has the stream ask again once `seqno` is visible.
    fn reply_not_visible(&mut self, seqno: Seqno) {
        self.view.take_if(|view| view.partial_until.is_some());
        self.scan.reply(ScanReply::NotVisible(seqno));
    }
}

/// Syncs the store, if the scan may and the view needs it. Returns the seqno that the reader must
/// still wait for. With `None`, it may have all of the view, which then counts as read.
fn make_visible(
    context: ScanContext<'_>,
    scan: &Scan,
    open: &mut OpenView<'_>,
    missed_view_end: &mut Option<Seqno>,
) -> Result<Option<Seqno>, StoreError> {
    if open.partial_until.is_some() {
        return Ok(open.partial_until);
    }
    // While writes go on, every new view may end above the durable watermark. So the engine
    // syncs the store itself once the host has made a missed view durable.
    let is_starved = missed_view_end.is_some_and(|end| end <= context.visible(scan));
    if is_starved || scan.request.options.sync_store {
        context.sync_through(scan, open.summary.high)?;
    }
    // A view is read only once all of it is visible. Stopping short of its end would omit a key
    // whose visible version is hidden behind a newer one.
    if context.visible(scan) < open.summary.high {
        return Ok(Some(open.summary.high));
    }
    (*missed_view_end, open.was_read) = (None, true);
    Ok(None)
}
