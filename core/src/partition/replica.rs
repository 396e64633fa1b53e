//! What a consumer has the engine's thread do to a replica.

use super::error::AdminError;
use super::lifecycle::{Continuity, save};
use super::session::{Draft, Session};
use super::standing::{Role, Saved, Standing};
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::history::{Claim, FailoverLog};
use crate::ledger::{Ending, Ledger};
use crate::store::{Store, StoreError, guard};

#[derive(Debug)]
pub(crate) struct Order {
    pub(crate) partition: PartitionId,
    /// From the last [`Resume`]. An order of an earlier generation is refused.
    pub(crate) generation: u64,
    pub(crate) action: Action,
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Starts a generation.
    Begin,
    /// Goes back to `bound` or below. The replica is behind itself until it reaches `had`.
    Rewind {
        bound: Seqno,
        had: Seqno,
    },
    Adopt(FailoverLog),
    Apply {
        records: Vec<u8>,
        after: Seqno,
        high: Seqno,
        ending: Ending,
    },
    SetRole(Role),
    /// Succeeds if all before it has.
    Confirm,
}

/// Where a replica stands.
#[derive(Debug)]
pub(crate) struct Resume {
    pub(crate) generation: u64,
    pub(crate) claim: Claim,
    pub(crate) ledger: Ledger,
}

#[derive(Clone, Debug)]
pub(crate) enum Disobeyed {
    /// The partition has changed under the consumer, or an earlier order failed.
    Stale,
    Store(StoreError),
}

impl From<StoreError> for Disobeyed {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<AdminError> for Disobeyed {
    fn from(error: AdminError) -> Self {
        match error {
            AdminError::Store(error) => Self::Store(error),
            _ => Self::Stale,
        }
    }
}

pub(crate) type Obeyed = Result<Option<Box<Resume>>, Disobeyed>;

impl PartitionTable {
    /// Returns a result for each order. A run of applies to different partitions is one commit.
    pub(crate) fn obey(&self, store: &dyn Store, orders: Vec<Order>) -> Vec<Obeyed> {
        let mut results = Vec::with_capacity(orders.len());
        let mut orders = orders.into_iter().peekable();
        while let Some(first) = orders.next() {
            let mut run = vec![first];
            let is_apply = |order: &Order| matches!(order.action, Action::Apply { .. });
            // Applies are given in the order of their partitions, so a run has none twice.
            while let Some(last) = run
                .last()
                .filter(|last| is_apply(last))
                .map(|last| last.partition)
                && let Some(next) = orders.next_if(|next| is_apply(next) && next.partition > last)
            {
                run.push(next);
            }
            let given = Vec::from_iter(run.iter().map(|order| (order.partition, order.generation)));
            let outcomes = match self.session(store) {
                Ok(mut session) => self.obey_run(&mut session, store, run),
                Err(cause) => run.iter().map(|_| Err(cause.clone().into())).collect(),
            };
            for ((partition, generation), outcome) in given.into_iter().zip(outcomes) {
                if outcome.is_err() {
                    // Nothing may be applied past what has failed.
                    let book = &mut self.books.lock()[usize::from(partition)];
                    book.generation += u64::from(book.generation == generation);
                }
                results.push(outcome);
            }
        }
        results
    }

    fn obey_run<'a>(
        &'a self,
        session: &mut Session<'a>,
        store: &dyn Store,
        run: Vec<Order>,
    ) -> Vec<Obeyed> {
        let mut drafts = Vec::new();
        let results = Vec::from_iter(
            run.into_iter()
                .map(|order| self.obey_one(session, store, order, &mut drafts)),
        );
        if let Err(cause) = session.commit(drafts) {
            return results.iter().map(|_| Err(cause.clone().into())).collect();
        }
        results
    }

    fn obey_one<'a>(
        &'a self,
        session: &mut Session<'a>,
        store: &dyn Store,
        Order {
            partition,
            generation,
            action,
        }: Order,
        drafts: &mut Vec<Draft<'a>>,
    ) -> Obeyed {
        let epoch = self.open_epoch(partition).map_err(|_| Disobeyed::Stale)?;
        let (standing, book) = (&epoch.standing, session.book(partition));
        let is_current = book.generation == generation || matches!(action, Action::Begin);
        if !is_current || !(standing.role.follows() || matches!(action, Action::Confirm)) {
            return Err(Disobeyed::Stale);
        }
        match action {
            Action::Begin => return Ok(Some(self.resume(session, partition))),
            Action::Rewind { bound, had } => {
                self.rewind(session, store, partition, bound, had)?;
                return Ok(Some(self.resume(session, partition)));
            }
            Action::Adopt(failover) if failover == standing.failover => {}
            Action::Adopt(failover) => {
                // What the new history has dropped can never be regained.
                let regainable = failover.shared_with(&standing.failover).max(Seqno(1));
                let lost_through = standing.lost_through.min(regainable);
                self.restate(
                    session,
                    store,
                    partition,
                    Standing {
                        failover,
                        lost_through,
                        ..standing.clone()
                    },
                )?;
            }
            Action::Apply {
                records,
                after,
                high,
                ending,
            } => {
                let mut draft = session.draft(partition).map_err(|_| Disobeyed::Stale)?;
                if draft.high != after {
                    return Err(Disobeyed::Stale);
                }
                (draft.records, draft.high, draft.ending) = (records, high, ending);
                drafts.push(draft);
            }
            Action::SetRole(role) => {
                // No branch: the source has given all that it had, and will write no more.
                let lost_through = if role == Role::Active {
                    Seqno::ZERO
                } else {
                    standing.lost_through
                };
                self.restate(
                    session,
                    store,
                    partition,
                    Standing {
                        role,
                        lost_through,
                        ..standing.clone()
                    },
                )?;
            }
            Action::Confirm => {}
        }
        Ok(None)
    }

    fn resume(&self, session: &mut Session<'_>, partition: PartitionId) -> Box<Resume> {
        let (book, high) = (session.book(partition), self.head(partition).high());
        book.generation += 1;
        let progress = book.ledger.progress;
        let (snapshot_start, snapshot_end) = progress.partial.unwrap_or((high, high));
        let claim = Claim {
            uuid: self
                .epoch(partition)
                .standing
                .failover
                .oldest_uuid_with(snapshot_end),
            seqno: progress.partial.map_or(high, |_| book.stored_high),
            snapshot_start,
            snapshot_end,
            purge_waived_through: progress.partial.map_or(Seqno::ZERO, |_| progress.purged),
            ..Claim::default()
        };
        Box::new(Resume {
            generation: book.generation,
            claim,
            ledger: book.ledger.clone(),
        })
    }

    fn rewind(
        &self,
        session: &mut Session<'_>,
        store: &dyn Store,
        partition: PartitionId,
        bound: Seqno,
        had: Seqno,
    ) -> Result<(), AdminError> {
        let is_consistent = session.book(partition).ledger.progress.partial.is_none();
        if is_consistent && self.head(partition).high() <= bound {
            return Ok(());
        }
        tracing::warn!(partition, bound = bound.0, "a replica is going back");
        let lease = self.suspend(partition)?;
        let standing = self.epoch(partition).standing.clone();
        // Saved first: once the store has gone back, nothing else says that it ever had more.
        let saved = Saved::Present(
            Standing {
                lost_through: had.max(standing.lost_through).max(Seqno(1)),
                ..standing
            },
            None,
        );
        let loaded = save(store, partition, &saved)
            .and_then(|()| guard(|| session.writer.rewind(partition, bound)))
            .and_then(|()| self.reload(store, partition, saved, Continuity::Unbroken))
            .and_then(|loaded| match &loaded {
                Some(at) if at.stored_high > bound || at.stored_high != at.high() => {
                    Err(StoreError::BrokeContract(format!(
                        "a rewind to {bound} left seqno {}, or part of a snapshot",
                        at.stored_high
                    )))
                }
                _ => Ok(loaded),
            });
        session.book(partition).rewinding = loaded.is_ok();
        Ok(self.settle(&mut session.books, lease, loaded)?)
    }
}
