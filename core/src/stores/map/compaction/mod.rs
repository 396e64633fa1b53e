//! The compactor, which turns the journal into segments and an index, in small steps.
//!
//! It reads and computes without the write lock, and writes only by queueing pieces for commits to
//! carry. The engine's maintenance thread steps it. So does a writer that has got too far ahead, or
//! that needs the journal to be empty. The compactor's lock is taken after the write lock.
//!
//! A flush runs to its end once it has begun. A merge of index runs takes the steps between flushes.
//! Versions that retention has passed are deleted a few at each flush, and the rest when nothing else is due.

mod flush;
mod merge;
mod output;
mod reclaim;
mod retention;

pub(super) use output::JobContext;

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::error::FileError;
use super::history::History;
use super::journal;
use super::manifest::{HistoryManifest, PartitionSummary};
use super::rows::{GO_ON, RowReader};
use crate::change::{PartitionId, Seqno};
use crate::sync::{Arc, Counter, Mutex};

/// A flush looks its keys up in the whole index, so it waits until the backlog has this many bytes
/// for each record of the index.
const FLUSH_BYTES_PER_RECORD: u64 = 32;
/// With more runs than this, merges go before flushes.
const MAX_RUNS: usize = 24;

type CompactionJob = Pin<Box<dyn Future<Output = Result<(), FileError>> + Send>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CompactorStep {
    Worked,
    /// It can do nothing until the holder of the write lock has committed its pieces, or reloaded.
    Blocked,
    Idle,
}

pub(super) struct Compactor {
    pub(super) context: Arc<JobContext>,
    /// The backlog at which the next flush starts.
    flush_at: Counter,
    jobs: Mutex<CompactionJobs>,
}

#[derive(Default)]
struct CompactionJobs {
    /// A flush, or other work on the segments.
    flush: Option<CompactionJob>,
    /// A merge, or the deletion of old runs.
    merge: Option<CompactionJob>,
    /// The rows below this are to be flushed, however small the backlog is.
    flush_below: u64,
    /// Whether some runs may have rows though no manifest lists them.
    must_find_garbage: bool,
    /// Whether a job may have been cut short before it had freed all its space.
    must_reclaim: bool,
    /// The manifest's `first_retained` when a trim last began. If that trim has moved it, there may
    /// be more to delete, so another is due.
    trimmed_from: Option<u64>,
    /// Whether a removal is unfinished, so that no job may run.
    is_stopped: bool,
}

impl Compactor {
    /// It must be [reloaded](Self::reload) before its first step.
    pub(super) fn new(history: Arc<History>) -> Self {
        let (queue, manifest) = Default::default();
        Self {
            context: Arc::new(JobContext {
                history,
                queue,
                manifest,
            }),
            flush_at: Counter::default(),
            jobs: Mutex::default(),
        }
    }

    /// Forgets the jobs under way, and goes on from what the map has. The caller holds the write lock.
    pub(super) fn reload(
        &self,
        reader: RowReader<'_>,
        end_row: u64,
        is_stopped: bool,
    ) -> Result<(), FileError> {
        let (mut jobs, context) = (self.jobs.lock(), &self.context);
        let (mut manifest, stored) = (HistoryManifest::read(reader)?, merge::stored_runs(reader)?);
        let mut backlog = 0;
        journal::scan(reader, manifest.first_unflushed..end_row, |_, row| {
            backlog += row.for_each(context.history.partitions, |_, _| ())?;
            GO_ON
        })?;
        // An unfinished run has left rows, so its id is not used again.
        manifest.next_run = stored
            .iter()
            .fold(manifest.next_run, |next, id| next.max(id + 1));
        jobs.must_find_garbage = stored.len() > manifest.runs.len();
        jobs.must_reclaim = manifest.first_unflushed > 0;
        jobs.trimmed_from = None;
        *context.manifest.lock() = manifest;
        *context.queue.lock() = Default::default();
        context.history.backlog.set(backlog);
        (jobs.flush, jobs.merge, jobs.is_stopped) = (None, None, is_stopped);
        Ok(())
    }

    /// Whether the backlog is enough for a flush.
    pub(super) fn is_flush_due(&self) -> bool {
        self.context.history.backlog.get() >= self.flush_at.get()
    }

    /// Has the retained versions looked over, once no other job is due.
    pub(super) fn request_trim(&self) {
        self.jobs.lock().trimmed_from = None;
    }

    /// Has tombstones at or below `through` purged. No job may be under way, or any piece waiting.
    pub(super) fn request_purge(
        &self,
        paused: &mut PausedCompactor<'_>,
        partition: PartitionId,
        through: Seqno,
    ) {
        let context = Arc::clone(&self.context);
        paused.0.flush = Some(Box::pin(async move {
            let mut summary =
                (context.history).read(|reader| PartitionSummary::read(reader, partition))?;
            let mut to_rewrite = Default::default();
            reclaim::purge(
                &context,
                (partition, &mut summary),
                (through, 0),
                &mut to_rewrite,
            )
            .await?;
            reclaim::rewrite(&context, to_rewrite).await
        }));
    }

    /// Blocks until no other thread is in a step, and keeps them out.
    pub(super) fn pause(&self) -> PausedCompactor<'_> {
        PausedCompactor(self.jobs.lock())
    }

    pub(super) fn step(&self) -> Result<CompactorStep, FileError> {
        self.step_paused(&mut self.pause(), true)
    }

    /// Takes one step. Unless `may_merge`, it neither starts a merge nor goes on with one.
    pub(super) fn step_paused(
        &self,
        paused: &mut PausedCompactor<'_>,
        may_merge: bool,
    ) -> Result<CompactorStep, FileError> {
        let (jobs, context) = (&mut *paused.0, &self.context);
        if jobs.is_stopped || context.queue.lock().is_blocking() {
            return Ok(CompactorStep::Blocked);
        }
        if jobs.flush.is_none() {
            self.start_jobs(jobs, may_merge);
        }
        let job = if jobs.flush.is_some() || !may_merge {
            &mut jobs.flush
        } else {
            &mut jobs.merge
        };
        let Some(running) = job else {
            let has_pieces = context.queue.lock().has_pieces();
            return Ok(if has_pieces {
                CompactorStep::Blocked
            } else {
                CompactorStep::Idle
            });
        };
        if let Poll::Ready(outcome) = running
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            *job = None;
            outcome.inspect_err(|_| context.queue.lock().has_failed = true)?;
        }
        Ok(CompactorStep::Worked)
    }

    fn start_jobs(&self, jobs: &mut CompactionJobs, may_merge: bool) {
        let (context, sizes) = (&self.context, self.context.history.options.sizes);
        let manifest = context.manifest.lock();
        let records: u64 = manifest.runs.iter().map(|run| run.records).sum();
        (self.flush_at).set(
            (records * FLUSH_BYTES_PER_RECORD).clamp(sizes.min_flush_bytes, sizes.max_flush_bytes),
        );
        let is_due = self.is_flush_due()
            || manifest.first_unflushed < jobs.flush_below.max(manifest.flush_end);
        if is_due && (!may_merge || manifest.runs.len() <= MAX_RUNS) {
            jobs.flush = Some(Box::pin(flush::flush(
                Arc::clone(context),
                sizes.max_flush_bytes,
            )));
        } else if may_merge && !is_due && std::mem::take(&mut jobs.must_reclaim) {
            jobs.flush = Some(Box::pin(reclaim::reclaim_all(Arc::clone(context))));
        } else if may_merge && jobs.merge.is_none() {
            if std::mem::take(&mut jobs.must_find_garbage) {
                jobs.merge = Some(Box::pin(merge::delete_garbage(Arc::clone(context))));
            } else if let Some(runs) = merge::due_runs(&manifest.runs) {
                jobs.merge = Some(Box::pin(merge::merge(Arc::clone(context), runs.to_vec())));
                jobs.must_find_garbage = true;
            } else if manifest.retained_bytes > 0
                && jobs.trimmed_from != Some(manifest.first_retained)
            {
                jobs.trimmed_from = Some(manifest.first_retained);
                let context = Arc::clone(context);
                jobs.flush = Some(Box::pin(async move { retention::trim(&context).await }));
            }
        }
    }

    /// Whether the next holder of the write lock must [reload](Self::reload).
    pub(super) fn has_failed(&self) -> bool {
        self.context.queue.lock().has_failed
    }
}

/// The compactor's lock.
pub(super) struct PausedCompactor<'a>(crate::sync::MutexGuard<'a, CompactionJobs>);

impl PausedCompactor<'_> {
    /// Has the rows below `end_row` flushed, however few they are.
    pub(super) fn request_flush(&mut self, end_row: u64) {
        self.0.flush_below = end_row;
    }

    pub(super) fn set_stopped(&mut self, is_stopped: bool) {
        self.0.is_stopped = is_stopped;
    }

    /// Gives up the merge under way, which has read summaries that are about to change.
    pub(super) fn cancel_merge(&mut self) {
        self.0.must_find_garbage |= self.0.merge.take().is_some();
    }
}
