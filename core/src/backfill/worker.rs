//! One backfill thread's work: its scans take turns, a chunk at a time.

use std::collections::BTreeMap;
use std::time::Instant;

use super::scan::{Failure, Reply, Scan};
use super::{Backfills, Inbox, Job};
use crate::change::Seqno;
use crate::history::Position;
use crate::partition::PartitionTable;
use crate::store::{BoxError, Chunk, Store, StoreError, View, guard};
use crate::sync::Arc;

pub(crate) struct Worker<'a> {
    context: Context<'a>,
    inbox: &'a Inbox,
    scans: BTreeMap<u64, Running<'a>>,
    /// No view is due to be let go before this.
    next_expiry: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Context<'a> {
    store: &'a dyn Store,
    table: &'a PartitionTable,
    backfills: &'a Backfills,
}

struct Running<'a> {
    scan: Arc<Scan>,
    /// Where the stream will be once it has taken every reply.
    position: Position,
    answered: u64,
    view: Option<OpenView<'a>>,
}

struct OpenView<'a> {
    /// `None` only during the drop.
    view: Option<Box<dyn View + 'a>>,
    high: Seqno,
    expires: Option<Instant>,
}

impl Drop for OpenView<'_> {
    fn drop(&mut self) {
        let view = self.view.take();
        let dropped = guard(|| {
            drop(view);
            Ok(())
        });
        if let Err(cause) = dropped {
            tracing::error!(?cause, "a view could not be closed");
        }
    }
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
            let Running { scan, view, .. } = running;
            if context.is_stale(scan) {
                *view = None;
                scan.complete_backfill(None);
                return false;
            }
            if let Some(open) = view
                .as_mut()
                .filter(|v| v.expires.is_some_and(|at| at <= now))
            {
                if open.high <= context.visible(scan) {
                    *view = None;
                } else {
                    // A newer view would be further still from the watermark.
                    open.expires = now.checked_add(context.backfills.view_timeout);
                }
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

impl Context<'_> {
    /// The stream will find that out too, and discard whatever the scan has sent.
    fn is_stale(&self, scan: &Scan) -> bool {
        !self.table.is_current(scan.partition(), &scan.request.epoch)
    }

    fn visible(&self, scan: &Scan) -> Seqno {
        let head = self.table.head(scan.partition());
        (scan.request.epoch).visible(head, scan.request.listener.visibility)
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
        let open = match &mut self.view {
            Some(open) => open,
            None => self
                .view
                .insert(open_view(context, &self.scan, &self.position, now)?),
        };
        self.answered += 1;
        // Stopping short of the view's end is no way out: it would omit a key whose visible
        // version is hidden behind a newer one.
        if context.visible(&self.scan) < open.high {
            self.scan.reply(Reply::NotVisible(open.high));
            return Ok(Answered::Partly);
        }
        let after = self.position.seqno();
        let mut chunk = Chunk::new(after, open.high, context.backfills.chunk_bytes);
        let view = open.view.as_mut().expect("taken only in the drop");
        let scanned = guard(|| view.scan(after, &mut chunk))?;
        let (records, through) = chunk.finish(scanned)?;
        self.position.advance_in_view(through, open.high);
        self.scan
            .reply(Reply::Chunk(records, self.position.clone()));
        Ok(match self.position.is_consistent() {
            true => Answered::Wholly,
            false => Answered::Partly,
        })
    }
}

fn open_view<'a>(
    context: Context<'a>,
    scan: &Scan,
    position: &Position,
    now: Instant,
) -> Result<OpenView<'a>, Failure> {
    // The log's position is fixed first, so the view can be ahead of it but never behind.
    let published = context.table.head(scan.partition()).high();
    let (view, high, purged) = guard(|| {
        let view = context.store.view(scan.partition())?;
        let (high, purged) = (view.high_seqno(), view.purge_seqno());
        Ok((view, high, purged))
    })?;
    let open = OpenView {
        view: Some(view),
        high,
        expires: now.checked_add(context.backfills.view_timeout),
    };
    let claim = position.claim();
    // A stream scans only for what has been published after its position.
    let needed = published
        .max(claim.snapshot_end)
        .max(Seqno(claim.seqno.0 + 1));
    if high < needed {
        let fault = format!("seqno {needed} was published, but a later view ends at {high}");
        return Err(StoreError::BrokeContract(fault).into());
    }
    scan.request.epoch.note_purge(purged);
    if claim.misses_tombstones(purged) {
        return Err(Failure::Purged);
    }
    Ok(open)
}
