//! One backfill thread's work: its scans take turns, a chunk at a time.

use std::collections::BTreeMap;
use std::time::Instant;

use super::reading::{Context, OpenView};
use super::scan::{Failure, Reply, Scan};
use super::{BackfillPool, Inbox, Job, Pauses};
use crate::change::Seqno;
use crate::history::Position;
use crate::partition::PartitionTable;
use crate::store_api::{BoxError, Store, StoreError};
use crate::sync::Arc;

/// How many scans of one thread may keep their views between chunks. Any other opens one for each.
const KEPT_VIEWS: usize = 7;

pub(crate) struct Worker<'a> {
    context: Context<'a>,
    inbox: &'a Inbox,
    scans: BTreeMap<u64, Running<'a>>,
    /// The scans that keep a view.
    keepers: Vec<u64>,
    /// No view is due to be let go before this.
    next_expiry: Option<Instant>,
    /// During a pause, the scans whose turn has come. Their flags stay raised, so each is here once.
    paused: Option<Vec<Arc<Scan>>>,
}

struct Running<'a> {
    scan: Arc<Scan>,
    /// Where the stream will be once it has taken every reply.
    position: Position,
    answered: u64,
    view: Option<OpenView<'a>>,
    /// The end of the first view that was let go before any of it was read, for want of a sync.
    missed: Option<Seqno>,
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
        backfills: &'a BackfillPool,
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
            keepers: Vec::new(),
            next_expiry: None,
            paused: None,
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
            self.let_go(|view| view.expires().is_some_and(|at| at <= now));
        }
        match self.inbox.jobs.pop() {
            Some(Job::Turn(scan)) => match &mut self.paused {
                Some(waiting) => waiting.push(scan),
                None => {
                    scan.scheduled.clear();
                    self.turn(&scan, now);
                }
            },
            Some(Job::Sweep) => {
                self.inbox.sweep.clear();
                self.sweep();
            }
            Some(Job::Pause) => {
                self.inbox.pause.clear();
                self.pause_or_resume();
            }
            None => return expired,
        }
        true
    }

    fn pause_or_resume(&mut self) {
        let take = |pauses: &mut Pauses| (pauses.count, std::mem::take(&mut pauses.waiting));
        let (count, waiting) = self
            .inbox
            .pauses
            .lock()
            .as_mut()
            .map(take)
            .unwrap_or_default();
        if count == 0 {
            let scans = self.paused.take().into_iter().flatten();
            scans.for_each(|scan| self.inbox.jobs.push(Job::Turn(scan)));
        } else {
            self.paused.get_or_insert_default();
            self.let_go(|_| true);
            waiting.into_iter().for_each(|sender| sender.send(()));
        }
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
            missed: None,
        });
        if running.answered == scan.asked() {
            return;
        }
        let failure = match running.answer(self.context, now) {
            Ok(Answered::Partly) => {
                if running.answered < scan.asked() {
                    // WAKE: ourselves, behind the other scans.
                    // Models: `scan_runs_ahead_of_reader`.
                    scan.schedule(self.inbox);
                }
                return self.keep_view(scan.id);
            }
            Ok(Answered::Wholly) => None,
            Err(failure) => Some(failure),
        };
        self.scans.remove(&scan.id);
        scan.complete_backfill(failure);
    }

    /// Lets a scan that has just had its turn keep its view, if there is room.
    fn keep_view(&mut self, id: u64) {
        self.keepers.retain(|&it| it != id);
        self.let_go(|_| false);
        let running = self.scans.get_mut(&id).expect("it has just had its turn");
        if self.keepers.len() == KEPT_VIEWS {
            running.let_go();
        } else if let Some(view) = &running.view {
            self.next_expiry = self.next_expiry.into_iter().chain(view.expires()).min();
            self.keepers.push(id);
        }
    }

    /// Lets go of the views that `is_due` is true of, and forgets the scans that have none.
    fn let_go(&mut self, is_due: impl Fn(&OpenView<'_>) -> bool) {
        self.keepers.retain(|id| {
            let Some(running) = self.scans.get_mut(id) else {
                return false;
            };
            if running.view.as_ref().is_some_and(&is_due) {
                running.let_go();
            }
            running.view.is_some()
        });
        let expiry = |id| self.scans.get(id)?.view.as_ref()?.expires();
        self.next_expiry = self.keepers.iter().filter_map(expiry).min();
    }

    /// Ends the scans whose partition has moved on.
    fn sweep(&mut self) {
        let context = self.context;
        self.scans.retain(|_, Running { scan, view, .. }| {
            let is_stale = context.is_stale(scan);
            if is_stale {
                *view = None;
                scan.complete_backfill(None);
            }
            !is_stale
        });
        self.let_go(|_| false);
    }
}

/// A scan cannot go on without its worker, and its stream must not wait for it.
impl Drop for Worker<'_> {
    fn drop(&mut self) {
        let closed = self.context.table.is_closed();
        // The next stepper answers these.
        let scans = self.paused.take().into_iter().flatten();
        scans.for_each(|scan| self.inbox.jobs.push(Job::Turn(scan)));
        for Running { scan, view, .. } in std::mem::take(&mut self.scans).into_values() {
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

enum Answered {
    Partly,
    Wholly,
}

impl<'a> Running<'a> {
    fn let_go(&mut self) {
        if let Some(view) = self.view.take().filter(|view| !view.was_read) {
            self.missed.get_or_insert(view.facts.high);
        }
    }

    fn answer(&mut self, context: Context<'a>, now: Instant) -> Result<Answered, Failure> {
        if context.is_stale(&self.scan) {
            return Ok(Answered::Wholly);
        }
        self.answered += 1;
        if !self.scan.may_read(self.answered) {
            self.scan.reply(Reply::Declined);
            return Ok(Answered::Partly);
        }
        let open = match &mut self.view {
            Some(open) => open,
            None => self
                .view
                .insert(OpenView::open(context, &self.scan, &self.position, now)?),
        };
        open.used_at = now;
        if let Some(end) = open.partial_until {
            self.view = None;
            self.scan.reply(Reply::NotVisible(end));
            return Ok(Answered::Partly);
        }
        // With writes going on, each new view would be above the watermark in its turn.
        let is_starved = (self.missed).is_some_and(|end| end <= context.visible(&self.scan));
        if is_starved || self.scan.request.options.syncs {
            context.sync_through(&self.scan, open.facts.high)?;
        }
        // Stopping short of the view's end is no way out: it would omit a key whose visible
        // version is hidden behind a newer one.
        if context.visible(&self.scan) < open.facts.high {
            self.scan.reply(Reply::NotVisible(open.facts.high));
            return Ok(Answered::Partly);
        }
        self.missed = None;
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
