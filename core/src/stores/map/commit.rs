//! The write lock, and the one way in which a batch is committed under it.
//!
//! Every such commit that writes to the history appends a journal row, and says which row it expects
//! to follow. That is how a feed finds that it no longer owns the map. A commit also carries some of
//! the compactor's pieces, and a writer that has got far ahead of the compactor helps it.
//!
//! The lock order is: `MapStore::maintenance`, the write lock, the compactor's lock, and then the
//! map's own locks.

use super::batch::{Ownership, WriteBatch};
use super::catalog::{Catalog, FedTable};
use super::compaction::{Compactor, CompactorStep, PausedCompactor};
use super::entry::StoredValue;
use super::error::FileError;
use super::history::History;
use super::interface::ApplyError;
use super::journal::{self, JournalWriter, PartitionSeqnos};
use super::manifest::PartitionSummary;
use super::syncs::{GroupSync, InLine};
use crate::change::{Change, OldValue, PartitionId};
use crate::partition::{Schema, TableTypes};
use crate::ready::WakerSlot;
use crate::sync::{Arc, Counter, Mutex, MutexGuard};

/// A commit takes a step for the compactor once the backlog is over this many full flushes.
const HELP_AT_FLUSHES: u64 = 2;
/// Over this many full flushes, a commit works the backlog down again before it returns.
const MAX_FLUSHES: u64 = 4;
/// For each byte of its own journal rows, a commit carries this many bytes of the compactor's
/// pieces. It carries at least one piece, if any is waiting.
const CARRIED_PER_BYTE: usize = 3;

pub(super) struct Committer {
    pub(super) history: Arc<History>,
    /// What the engine compares with a peer. It follows the catalog.
    pub(super) schema: Arc<Schema>,
    pub(super) compactor: Compactor,
    pub(super) syncs: GroupSync,
    /// This wakes the engine's maintenance thread.
    pub(super) waker_slot: WakerSlot,
    /// How many commits have added items to the journal. The compactor's own add none.
    pub(super) commits: Counter,
    /// Not zero if what is in memory may differ from the map. It is set under the write lock.
    needs_reload: Counter,
    state: Mutex<CommitState>,
}

struct CommitState {
    next_row: u64,
    /// Whether some partition [has rows to be removed](PartitionSummary::is_removing).
    is_removing: bool,
}

impl Committer {
    /// The map's last journal row must be the one before `next_row`, and be this history's own.
    pub(super) fn new(history: History, next_row: u64) -> Self {
        let (history, needs_reload) = (Arc::new(history), Counter::default());
        needs_reload.set(1);
        Self {
            compactor: Compactor::new(Arc::clone(&history)),
            schema: Arc::new(Schema::new(history.options.partition_rule)),
            history,
            syncs: GroupSync::default(),
            waker_slot: WakerSlot::default(),
            commits: Counter::default(),
            needs_reload,
            state: Mutex::new(CommitState {
                next_row,
                is_removing: false,
            }),
        }
    }

    pub(super) fn needs_reload(&self) -> bool {
        self.needs_reload.get() != 0
    }

    /// Blocks while anyone else is writing. `in_line` is for a writer that may want a sync. Call
    /// [`ensure_ready`](WriteLock::ensure_ready) before each write.
    pub(super) fn lock<'a>(&'a self, in_line: Option<InLine<'a>>) -> WriteLock<'a> {
        WriteLock {
            committer: self,
            state: self.state.lock(),
            _in_line: in_line,
        }
    }

    /// Commits, without the write lock, a batch whose order among other commits does not matter.
    pub(super) fn apply_unordered(&self, mut batch: WriteBatch) -> Result<(), FileError> {
        batch.ownership = Some(Ownership {
            owner: self.history.owner,
            last_row: None,
        });
        Ok(self.history.map.apply(&batch)?)
    }

    /// The caller holds the write lock, and has yet to publish any change in a new table.
    pub(super) fn set_catalog(&self, catalog: Arc<Catalog>) {
        let typed = self.history.map.typed_tables();
        let fed = catalog.iter().filter(|(_, table)| !table.is_retired);
        let key_order = |(id, table): (u32, &FedTable)| Some((id, typed?.key_order(&table.name)?));
        self.schema.tables.store(Arc::new(TableTypes {
            key_orders: catalog.iter().filter_map(key_order).collect(),
            declared: typed.map(|typed| typed.all()).unwrap_or_default(),
            fed: fed.map(|(_, table)| Arc::clone(&table.name)).collect(),
        }));
        self.history.catalog.store(catalog);
    }

    fn is_above(&self, flushes: u64) -> bool {
        self.history.backlog.get() > flushes * self.history.options.sizes.max_flush_bytes
    }
}

/// The write lock, held. It keeps no transaction of the map's open, so its thread can still sync.
pub(super) struct WriteLock<'a> {
    pub(super) committer: &'a Committer,
    state: MutexGuard<'a, CommitState>,
    _in_line: Option<InLine<'a>>,
}

/// The journal rows of a commit that is being put together.
pub(super) struct PendingRows<'a> {
    history: &'a History,
    writer: JournalWriter,
    /// The first row that has not been put in a batch.
    next_row: u64,
    weight: u64,
}

impl PendingRows<'_> {
    pub(super) fn keeps_old_values(&self) -> bool {
        self.history.options.keeps_old_values && self.history.options.retention.is_some()
    }

    /// `change` must have passed its size check, and its seqno must rise within `partition`.
    /// `old_value` counts only if the feed [keeps old values](Self::keeps_old_values).
    #[inline]
    pub(super) fn push(
        &mut self,
        partition: PartitionId,
        change: &Change<'_>,
        old_value: OldValue<'_>,
    ) {
        if self.history.options.retention.is_none() {
            return self.push_compacted(partition, change);
        }
        let old_value = match self.keeps_old_values() {
            true => old_value,
            false => OldValue::Unknown,
        };
        // The table has only the newest value, so a version that is retained needs its own.
        let value = StoredValue::Inline(change.value());
        self.writer
            .push_change(partition, (change, value), Some(old_value));
    }

    /// As [`push`](Self::push), for a change that is not retained, since versions may be missing
    /// before it.
    #[inline]
    pub(super) fn push_compacted(&mut self, partition: PartitionId, change: &Change<'_>) {
        let inline_bytes = self.history.options.inline_value_bytes;
        let value = StoredValue::of(change.op(), change.value(), inline_bytes);
        self.push_stored(partition, change, value);
    }

    #[inline]
    pub(super) fn push_stored(
        &mut self,
        partition: PartitionId,
        change: &Change<'_>,
        value: StoredValue<'_>,
    ) {
        self.writer.push_change(partition, (change, value), None);
    }

    /// `is_compacted` says that versions may be missing since the partition's last item.
    pub(super) fn push_seqnos(
        &mut self,
        partition: PartitionId,
        seqnos: PartitionSeqnos,
        is_compacted: bool,
    ) {
        let is_retained = self.history.options.retention.is_some() && !is_compacted;
        self.writer.push_seqnos(partition, seqnos, is_retained);
    }

    #[inline]
    pub(super) fn is_row_full(&self) -> bool {
        self.writer.bytes() >= self.history.options.sizes.journal_row_bytes
    }

    /// Moves the row to `batch` if it is full. All of a commit's batches must be committed as one.
    #[inline]
    pub(super) fn cut_if_full(&mut self, batch: &mut WriteBatch) {
        if self.is_row_full() {
            let row = self.writer.cut();
            self.put(row, batch);
        }
    }

    fn expect_last_row(&self, batch: &mut WriteBatch) {
        let (owner, last_row) = (self.history.owner, Some(self.next_row - 1));
        batch.ownership.get_or_insert(Ownership { owner, last_row });
    }

    fn put(&mut self, (row, weight): (Vec<u8>, u64), batch: &mut WriteBatch) {
        self.expect_last_row(batch);
        batch.put(journal::key(self.next_row, self.history.owner), row);
        (self.next_row, self.weight) = (self.next_row + 1, self.weight + weight);
    }
}

impl<'a> WriteLock<'a> {
    pub(super) fn history(&self) -> &'a History {
        &self.committer.history
    }

    pub(super) fn next_row(&self) -> u64 {
        self.state.next_row
    }

    pub(super) fn is_removing(&self) -> bool {
        self.state.is_removing
    }

    /// Notes whether a removal is unfinished. The compactor takes no step until it is finished.
    pub(super) fn set_removing(&mut self, is_removing: bool, paused: &mut PausedCompactor<'_>) {
        self.state.is_removing = is_removing;
        paused.set_stopped(is_removing);
    }

    #[inline]
    pub(super) fn reload_if_needed(&mut self) -> Result<(), FileError> {
        if self.committer.needs_reload() {
            self.reload()
        } else {
            Ok(())
        }
    }

    /// Reads again all that is kept in memory.
    fn reload(&mut self) -> Result<(), FileError> {
        let (committer, history) = (self.committer, self.history());
        history.read(|reader| {
            let end_row = history.end_row(reader)?;
            if end_row < self.state.next_row {
                return Err(FileError::NotOwner);
            }
            committer.set_catalog(Arc::new(Catalog::read(reader)?));
            let summaries = PartitionSummary::read_all(reader, history.partitions)?;
            self.state.is_removing = summaries.iter().any(PartitionSummary::is_removing);
            committer
                .compactor
                .reload(reader, end_row, self.state.is_removing)?;
            self.state.next_row = end_row;
            Ok(())
        })?;
        committer.needs_reload.set(0);
        Ok(())
    }

    pub(super) fn begin_rows(&self) -> PendingRows<'a> {
        let history = self.history();
        PendingRows {
            history,
            writer: JournalWriter::new(history.options.retention.is_some()),
            next_row: self.state.next_row,
            weight: 0,
        }
    }

    /// Adds the last of `rows` and some of the compactor's pieces to `batch`, and has `apply` commit
    /// it. The caller then publishes, and calls [`help_compactor`](Self::help_compactor).
    pub(super) fn commit_using(
        &mut self,
        mut batch: WriteBatch,
        mut rows: PendingRows<'_>,
        apply: impl FnOnce(&WriteBatch) -> Result<(), ApplyError>,
    ) -> Result<(), ApplyError> {
        let (committer, queue) = (self.committer, &self.committer.compactor.context.queue);
        let has_items = !rows.writer.is_empty() || rows.next_row != self.state.next_row;
        let own_bytes = rows.weight as usize + rows.writer.bytes();
        let has_pieces = queue
            .lock()
            .take((own_bytes * CARRIED_PER_BYTE).max(1), &mut batch);
        rows.expect_last_row(&mut batch);
        if has_items || batch.has_history() {
            let last = rows.writer.finish();
            rows.put(last, &mut batch);
        }
        // Any way out before the end, a panic included, leaves the outcome unknown.
        let outcome = Unsettled { committer };
        apply(&batch)?;
        std::mem::forget(outcome);
        self.state.next_row = rows.next_row;
        committer.history.backlog.add(rows.weight);
        committer.commits.add(has_items.into());
        if has_pieces {
            queue.lock().report(true);
        }
        if has_pieces || committer.compactor.is_flush_due() {
            // WAKE: this wakes the maintenance thread, whose job can go on or start.
            // Models: `compactor_vs_commit`.
            committer.waker_slot.wake();
        }
        Ok(())
    }

    /// Commits without a sync. `catalog` is saved too, if it is a changed copy.
    pub(super) fn commit(
        &mut self,
        mut batch: WriteBatch,
        rows: PendingRows<'_>,
        catalog: Option<Arc<Catalog>>,
    ) -> Result<(), FileError> {
        let history = self.history();
        let catalog = catalog.filter(|catalog| !Arc::ptr_eq(catalog, &history.catalog.load()));
        catalog
            .iter()
            .for_each(|catalog| catalog.write_changes(&history.catalog.load(), &mut batch));
        self.commit_using(batch, rows, |batch| history.map.apply(batch))?;
        catalog
            .into_iter()
            .for_each(|catalog| self.committer.set_catalog(catalog));
        Ok(())
    }

    /// Commits a batch that has no changes.
    pub(super) fn commit_batch(&mut self, batch: WriteBatch) -> Result<(), FileError> {
        self.commit(batch, self.begin_rows(), None)
    }

    /// Commits the compactor's pieces, as no other commit is about to.
    pub(super) fn commit_pieces(&mut self) -> Result<(), FileError> {
        if self.committer.compactor.has_failed() {
            self.committer.needs_reload.set(1);
            return self.reload();
        }
        self.commit_batch(WriteBatch::default())
    }

    fn step_compactor(&mut self) -> Result<CompactorStep, FileError> {
        let step = self.committer.compactor.step()?;
        if step == CompactorStep::Blocked {
            self.commit_pieces()?;
        }
        Ok(step)
    }

    /// Does some of the compactor's work if it is far behind, so that the journal stays bounded.
    #[inline]
    pub(super) fn help_compactor(&mut self) {
        if self.committer.is_above(HELP_AT_FLUSHES) {
            // The maintenance thread meets the same error, and reports it.
            let _ = self
                .work_off_backlog()
                .inspect_err(|_| self.committer.waker_slot.wake());
        }
    }

    #[cold]
    fn work_off_backlog(&mut self) -> Result<(), FileError> {
        let must_drain = self.committer.is_above(MAX_FLUSHES);
        while self.step_compactor()? != CompactorStep::Idle
            && must_drain
            && self.committer.is_above(HELP_AT_FLUSHES)
        {}
        Ok(())
    }

    /// Flushes the whole journal, and does all else that is due.
    pub(super) fn compact(&mut self) -> Result<(), FileError> {
        self.committer
            .compactor
            .pause()
            .request_flush(self.state.next_row);
        while self.step_compactor()? != CompactorStep::Idle {}
        Ok(())
    }

    /// Flushes the whole journal, and stops the compactor, so that the caller may change the
    /// segments, the summaries and the index.
    pub(super) fn flush_and_pause(&mut self) -> Result<PausedCompactor<'a>, FileError> {
        let compactor = &self.committer.compactor;
        let mut paused = compactor.pause();
        // This is tested under the pause, since the step that it has waited for may have failed.
        while compactor.has_failed() {
            drop(paused);
            self.commit_pieces()?;
            paused = compactor.pause();
        }
        paused.request_flush(self.state.next_row);
        paused.cancel_merge();
        self.finish_jobs(&mut paused)?;
        Ok(paused)
    }

    /// Runs the jobs that are due, except merges, and commits all their pieces.
    pub(super) fn finish_jobs(
        &mut self,
        paused: &mut PausedCompactor<'_>,
    ) -> Result<(), FileError> {
        loop {
            match self.committer.compactor.step_paused(paused, false)? {
                CompactorStep::Worked => {}
                CompactorStep::Blocked => self.commit_batch(WriteBatch::default())?,
                CompactorStep::Idle => return Ok(()),
            }
        }
    }
}

/// A commit whose outcome is not known to be success. Dropping it has the next writer reload.
struct Unsettled<'a> {
    committer: &'a Committer,
}

impl Drop for Unsettled<'_> {
    fn drop(&mut self) {
        self.committer.compactor.context.queue.lock().report(false);
        self.committer.needs_reload.set(1);
        self.committer.waker_slot.wake();
    }
}

impl From<ApplyError> for FileError {
    fn from(error: ApplyError) -> Self {
        Self::database(error.into_cause())
    }
}
