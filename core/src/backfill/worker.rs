//! One backfill thread's work: its scans take turns, a chunk at a time.

use std::collections::BTreeMap;
use std::time::Instant;

use super::reading::{Context, OpenView};
use super::scan::{Failure, Reply, Scan};
use super::{Backfills, Inbox, Job};
use crate::history::Position;
use crate::partition::PartitionTable;
use crate::store::{BoxError, Store, StoreError};
use crate::sync::Arc;

pub(crate) struct Worker<'a> {
    context: Context<'a>,
    inbox: &'a Inbox,
    scans: BTreeMap<u64, Running<'a>>,
    /// No view is due to be let go before this.
    next_expiry: Option<Instant>,
}

struct Running<'a> {
    scan: Arc<Scan>,
    /// Where the stream will be once it has taken every reply.
    position: Position,
    answered: u64,
    view: Option<OpenView<'a>>,
    /// The last view was let go before any of it was read, for want of a sync.
    starved: bool,
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl<'a> Worker<'a> {
    pub(crate) fn new(
        store: &'a dyn Store,
        table: &'a PartitionTable,
        backfills: &'a Backfills,
        inbox: &'a Inbox,
    ) -> Self {
        Self {
            context: Context {
                store,
                table,
                backfills,
            },
            inbox,
            scans: BTreeMap::new(),
            next_expiry: None,
        }
    }

    /// When to call [`Self::step`] again, even if the inbox stays empty.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.next_expiry
    }

    /// Does one job. Returns false if there was none.
    pub(crate) fn step(&mut self, now: Instant) -> bool {
        let expired = self.next_expiry.is_some_and(|at| at <= now);
        if expired {
            self.sweep(now);
        }
        match self.inbox.jobs.pop() {
            Some(Job::Turn(scan)) => {
                scan.scheduled.clear();
                self.turn(&scan, now);
            }
            Some(Job::Sweep) => {
                self.inbox.sweep.clear();
                self.sweep(now);
            }
            None => return expired,
        }
        true
    }

    fn turn(&mut self, scan: &Arc<Scan>, now: Instant) {
        if scan.is_over() {
            self.scans.remove(&scan.id);
            return;
        }
        let running = self.scans.entry(scan.id).or_insert_with(|| Running {
            scan: Arc::clone(scan),
            position: scan.request.from.clone(),
            answered: 0,
            view: None,
            starved: false,
        });
        if running.answered == scan.asked() {
            return;
        }
        let failure = match running.answer(self.context, now) {
            Ok(Answered::Partly) => {
                let expires = running.view.as_ref().and_then(|view| view.expires);
                self.next_expiry = self.next_expiry.into_iter().chain(expires).min();
                if running.answered < scan.asked() {
                    // WAKE: ourselves, behind the other scans.
                    // Models: `scan_runs_ahead_of_reader`.
                    scan.schedule(self.inbox);
                }
                return;
            }
            Ok(Answered::Wholly) => None,
            Err(failure) => Some(failure),
        };
        self.scans.remove(&scan.id);
        scan.complete_backfill(failure);
    }

    /// Lets go of views that are too old, and of scans whose partition has moved on.
    fn sweep(&mut self, now: Instant) {
        let context = self.context;
        self.scans.retain(|_, running| {
            let Running {
                scan,
                view,
                starved,
                ..
            } = running;
            if context.is_stale(scan) {
                *view = None;
                scan.complete_backfill(None);
                return false;
            }
            if let Some(expired) = view.take_if(|view| view.expires.is_some_and(|at| at <= now)) {
                *starved = !expired.was_read;
            }
            true
        });
        let expiry = |running: &Running<'_>| running.view.as_ref()?.expires;
        self.next_expiry = self.scans.values().filter_map(expiry).min();
    }
}

/// A scan cannot go on without its worker, and its stream must not wait for it.
impl Drop for Worker<'_> {
    fn drop(&mut self) {
        let closed = self.context.table.is_closed();
        for Running { scan, view, .. } in std::mem::take(&mut self.scans).into_values() {
            drop(view);
            if !closed {
                let cause = BoxError::from("its view was dropped along with the `Stepper`");
                scan.complete_backfill(Some(StoreError::Failed(cause.into()).into()));
            }
        }
    }
}

enum Answered {
    Partly,
    Wholly,
}

impl<'a> Running<'a> {
    fn answer(&mut self, context: Context<'a>, now: Instant) -> Result<Answered, Failure> {
        if context.is_stale(&self.scan) {
            return Ok(Answered::Wholly);
        }
        self.answered += 1;
        let open = match &mut self.view {
            Some(open) => open,
            None => self
                .view
                .insert(OpenView::open(context, &self.scan, &self.position, now)?),
        };
        if let Some(end) = open.partial_until {
            self.view = None;
            self.scan.reply(Reply::NotVisible(end));
            return Ok(Answered::Partly);
        }
        // With writes going on, each new view would be above the watermark in its turn.
        if self.starved || self.scan.request.options.syncs {
            context.sync_through(&self.scan, open.facts.high)?;
        }
        // Stopping short of the view's end is no way out: it would omit a key whose visible
        // version is hidden behind a newer one.
        if context.visible(&self.scan) < open.facts.high {
            self.scan.reply(Reply::NotVisible(open.facts.high));
            return Ok(Answered::Partly);
        }
        self.starved = false;
        let (records, through) = open.read(context, self.position.seqno())?;
        self.position.advance_in_view(through, open.facts.high);
        self.scan
            .reply(Reply::Chunk(records, self.position.clone(), open.facts));
        Ok(match self.position.is_consistent() {
            true => Answered::Wholly,
            false => Answered::Partly,
        })
    }
}
