//! The engine's own writes. They enter through the store, so they take the host's ordering first
//! and the lease second, as the host's do.

use std::collections::VecDeque;

use super::board::Book;
use super::error::Unavailable;
use super::table::PartitionTable;
use super::transaction::{Durability, Transaction};
use crate::change::{Entry, Kind, PartitionId, Seqno};
use crate::durability::Waiter;
use crate::ledger::{Delta, Ending};
use crate::log::record;
use crate::store::{Guarded, Store, StoreError, Update, Writer, guard};
use crate::sync::{Arc, MutexGuard};

/// The writers of the prepares that a commit has completed, by partition and prepared seqno.
pub(super) type Completed = Vec<((PartitionId, Seqno), Waiter)>;

/// The books and the host's ordering.
pub(super) struct Session<'a> {
    pub(super) writer: Guarded<dyn Writer + 'a>,
    pub(super) books: MutexGuard<'a, Vec<Book>>,
    table: &'a PartitionTable,
}

/// What a session will write to one partition. Dropping it writes nothing.
pub(super) struct Draft<'a> {
    transaction: Transaction<'a>,
    partition: PartitionId,
    pub(super) records: Vec<u8>,
    pub(super) high: Seqno,
    pub(super) ending: Ending,
    /// The writer of each of its prepares, unless they come from another copy.
    pub(super) waiters: VecDeque<Waiter>,
}

impl Draft<'_> {
    /// Adds the entry that `make` gives for the next seqno. `None` if the seqnos have run out.
    pub(super) fn add<'e>(&mut self, make: impl FnOnce(Seqno) -> Entry<'e>) -> Option<Seqno> {
        self.high = Some(Seqno(self.high.0 + 1)).filter(|&next| next < Seqno::MAX)?;
        record::append(&make(self.high), &mut self.records);
        Some(self.high)
    }

    fn entries(&self) -> record::Reader<'_> {
        record::Reader(&self.records)
    }
}

impl PartitionTable {
    /// Blocks until the host's transaction, if it has one, is over.
    pub(super) fn session<'a>(&'a self, store: &'a dyn Store) -> Result<Session<'a>, StoreError> {
        let books = self.books.lock();
        Ok(Session {
            writer: Guarded::new(guard(|| store.writer())?),
            books,
            table: self,
        })
    }
}

impl<'a> Session<'a> {
    pub(super) fn book(&mut self, partition: PartitionId) -> &mut Book {
        &mut self.books[usize::from(partition)]
    }

    /// The caller has checked the partition's role.
    pub(super) fn draft(&self, partition: PartitionId) -> Result<Draft<'a>, Unavailable> {
        let transaction = Transaction::begin_own(self.table, partition)?;
        let book = &self.books[usize::from(partition)];
        Ok(Draft {
            high: book
                .ledger
                .progress
                .partial
                .map_or(transaction.last_seqno(), |_| book.stored_high),
            transaction,
            partition,
            records: Vec::new(),
            ending: Ending::Whole,
            waiters: VecDeque::new(),
        })
    }

    /// Commits and publishes.
    /// After an error the partitions recover, which also puts their books right.
    pub(super) fn commit(&mut self, drafts: Vec<Draft<'a>>) -> Result<Completed, StoreError> {
        if drafts.is_empty() {
            return Ok(Completed::new());
        }
        let (updates, deltas): (Vec<_>, Vec<_>) =
            drafts.iter().map(|draft| self.enter(draft)).unzip();
        if let Err(error) = guard(|| self.writer.commit(&updates)) {
            drafts
                .into_iter()
                .for_each(|draft| draft.transaction.abandon());
            return Err(error);
        }
        let mut waiters = Vec::new();
        for (mut draft, deltas) in drafts.into_iter().zip(deltas) {
            self.post(&mut draft, deltas, &mut waiters);
            let partition = draft.partition;
            publish(draft);
            // Only now: a sync covers what had been published when it began.
            self.table.board(partition).unsynced = true;
            // WAKE: the consumer, to acknowledge what needs no sync. Models: `seqno_ack_vs_apply`.
            self.table.notify_feeder(partition);
            // WAKE: the engine's thread, to sync and to time a prepare.
            // Models: `prepare_vs_idle_thread`.
            self.table.attention.notify(partition);
        }
        Ok(waiters)
    }

    /// Enters a draft in its book.
    fn enter<'d>(&mut self, draft: &'d Draft<'_>) -> (Update<'d>, Vec<Delta>) {
        let book = self.book(draft.partition);
        let (before, mut changes, mut collections) = (book.ledger.progress, Vec::new(), Vec::new());
        for entry in draft.entries() {
            book.ledger.apply(&entry);
            match entry.kind.is_change() {
                true => changes.push(entry.change),
                false => collections.extend(entry.collection_change()),
            }
        }
        book.ledger.end(draft.ending);
        book.stored_high = draft.high;
        let deltas = book.ledger.take_deltas();
        let update = Update {
            partition: draft.partition,
            changes,
            collection_changes: collections,
            records: book.ledger.records(&deltas, before),
            high_seqno: draft.high,
            consistent: book.ledger.progress.partial.is_none(),
        };
        (update, deltas)
    }

    /// Shows what has been committed to those who do not hold the books.
    fn post(&mut self, draft: &mut Draft<'_>, deltas: Vec<Delta>, waiters: &mut Completed) {
        let (table, partition) = (self.table, draft.partition);
        let ledger = &self.book(partition).ledger;
        let (epoch, durable) = table.watermark(partition);
        epoch.note_purge(ledger.progress.purged);
        let mut manifest_changed = false;
        let mut board = table.board(partition);
        if let Ending::Summarised(_) = draft.ending {
            board.quorum.hold_back_until_durable(draft.high, durable);
        }
        for delta in deltas {
            let (Delta::Added(owned) | Delta::Removed(owned)) = &delta;
            let entry = owned.entry();
            if !matches!(entry.kind, Kind::Prepare(_)) {
                manifest_changed = true;
            } else if let Delta::Added(prepare) = &delta {
                draft
                    .transaction
                    .locked_keys(|keys| keys.insert(entry.collection(), entry.key()));
                // Checked under the lock, which `close` takes after it has set the flag.
                let waiter = (!table.is_closed()).then(|| draft.waiters.pop_front());
                board.quorum.open(Arc::clone(prepare), waiter.flatten());
            } else {
                draft
                    .transaction
                    .locked_keys(|keys| keys.remove(entry.collection(), entry.key()));
                waiters.extend(
                    board
                        .quorum
                        .close(entry.seqno())
                        .map(|waiter| ((partition, entry.seqno()), waiter)),
                );
            }
        }
        board.quorum.set_progress(ledger.progress);
        drop(board);
        if manifest_changed {
            table.set_manifest(partition, ledger.manifest());
        }
    }
}

fn publish(mut draft: Draft<'_>) {
    match draft.ending {
        Ending::Whole => {
            record::Reader(&draft.records).for_each(|entry| draft.transaction.push(&entry))
        }
        // Readers get it from the store, and a replica further down is told so.
        Ending::Summarised(_) => draft.transaction.skip_to(draft.high),
        Ending::Partial { .. } => {}
    }
    draft.transaction.publish(Durability::Buffered);
}
