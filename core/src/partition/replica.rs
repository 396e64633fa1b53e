//! What a consumer has the engine's thread do to a replica.

use std::collections::{BTreeMap, VecDeque};

use super::engine_write::{EngineWrite, PendingUpdate};
use super::error::AdminError;
use super::lifecycle::{Continuity, save};
use super::roles::{Decision, StreamAction};
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::codec::Saved;
use crate::cluster::stream::{self, Accepted};
use crate::cluster::{Report, Role, RoleError, SourceStream, step};
use crate::engine_records::{Ending, EngineRecords};
use crate::history::ReaderState;
use crate::store_api::{Store, StoreError, guard};

#[derive(Debug)]
pub(crate) struct ReplicaCommand {
    pub(crate) partition: PartitionId,
    /// From the last [`Resume`]. An order of an earlier generation is refused.
    pub(crate) generation: u64,
    pub(crate) action: Action,
}

/// A `source` is the report that came with the stream. A stock DCP source sends none.
#[derive(Debug)]
pub(crate) enum Action {
    /// Starts a generation.
    Begin,
    /// Goes back to `bound` or below, because the source has another history.
    RollBack {
        bound: Seqno,
        source: Option<Box<Report>>,
    },
    /// Goes back to `bound` or below, to get a prepare that it has missed. The source has all that
    /// the replica has, through `had`.
    Refetch {
        bound: Seqno,
        had: Seqno,
    },
    Adopt(Box<Accepted>),
    /// Takes the source's new chain and peers.
    Update(Box<Report>),
    Apply {
        records: Vec<u8>,
        after: Seqno,
        high: Seqno,
        ending: Ending,
    },
    BecomePending,
    /// Ends a takeover by the node of this name.
    BecomeActive {
        name: String,
        source: Option<Box<Report>>,
    },
    /// Succeeds if all before it has.
    Confirm,
}

/// Where a replica stands.
#[derive(Debug)]
pub(crate) struct Resume {
    pub(crate) generation: u64,
    pub(crate) claim: ReaderState,
    pub(crate) engine_records: EngineRecords,
    pub(crate) report: Report,
}

#[derive(Clone, Debug)]
pub(crate) enum CommandFailure {
    /// The partition has changed under the consumer, or an earlier order failed.
    Stale,
    Refused(RoleError),
    Store(StoreError),
}

impl From<StoreError> for CommandFailure {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<RoleError> for CommandFailure {
    fn from(error: RoleError) -> Self {
        Self::Refused(error)
    }
}

impl From<AdminError> for CommandFailure {
    fn from(error: AdminError) -> Self {
        match error {
            AdminError::Store(error) => Self::Store(error),
            AdminError::Refused { .. } | AdminError::WouldLose(_) => Self::Refused(error.into()),
            _ => Self::Stale,
        }
    }
}

pub(crate) type CommandOutcome = Result<Option<Box<Resume>>, CommandFailure>;

/// What is left of an order once it has been checked. A round does those of a kind together.
enum Work<'a> {
    Done(Option<Box<Resume>>),
    Commit(PendingUpdate<'a>),
    Save(Decision, Then),
}

/// What follows the saving of a state.
enum Then {
    Nothing,
    Resume,
    /// The stream has started. The source had this high seqno, if it is active.
    Stream(SourceStream, Option<Seqno>),
}

impl PartitionTable {
    /// Returns a result for each order. Each round takes the next order of every partition, so
    /// that they share one commit and one save.
    pub(crate) fn apply_commands(
        &self,
        store: &dyn Store,
        orders: Vec<ReplicaCommand>,
    ) -> Vec<CommandOutcome> {
        let mut results = Vec::from_iter(orders.iter().map(|_| Ok(None)));
        let mut queues = BTreeMap::<_, VecDeque<_>>::new();
        for (index, order) in orders.into_iter().enumerate() {
            queues
                .entry(order.partition)
                .or_default()
                .push_back((index, order));
        }
        while !queues.is_empty() {
            let (indices, round): (Vec<_>, Vec<_>) =
                queues.values_mut().flat_map(VecDeque::pop_front).unzip();
            queues.retain(|_, queue| !queue.is_empty());
            let given = Vec::from_iter(
                round
                    .iter()
                    .map(|order| (order.partition, order.generation)),
            );
            let outcomes = match self.begin_engine_write(store) {
                Ok(mut write) => self.apply_round(&mut write, store, round),
                Err(cause) => round.iter().map(|_| Err(cause.clone().into())).collect(),
            };
            for ((index, (partition, generation)), outcome) in
                indices.into_iter().zip(given).zip(outcomes)
            {
                if outcome.is_err() {
                    // Nothing may be applied past what has failed.
                    let write_state = &mut self.write_lock.lock()[usize::from(partition)];
                    write_state.generation += u64::from(write_state.generation == generation);
                }
                results[index] = outcome;
            }
        }
        results
    }

    fn apply_round<'a>(
        &'a self,
        write: &mut EngineWrite<'a>,
        store: &dyn Store,
        round: Vec<ReplicaCommand>,
    ) -> Vec<CommandOutcome> {
        let mut results = Vec::with_capacity(round.len());
        let (mut drafts, mut committed) = (Vec::new(), Vec::new());
        let (mut decisions, mut saved) = (Vec::new(), Vec::new());
        for (index, order) in round.into_iter().enumerate() {
            let partition = order.partition;
            results.push(
                self.begin_command(write, store, order)
                    .map(|work| match work {
                        Work::Done(resume) => resume,
                        Work::Commit(draft) => {
                            drafts.push(draft);
                            committed.push(index);
                            None
                        }
                        Work::Save(decision, then) => {
                            decisions.push((partition, decision));
                            saved.push((index, partition, then));
                            None
                        }
                    }),
            );
        }
        if let Err(cause) = write.commit(drafts) {
            (committed.into_iter()).for_each(|index| results[index] = Err(cause.clone().into()));
        }
        if !decisions.is_empty() {
            let outcomes = self.change_states_in(write, store, decisions, StreamAction::Keep);
            for ((index, partition, then), outcome) in saved.into_iter().zip(outcomes) {
                results[index] = (outcome.map_err(CommandFailure::from))
                    .map(|()| self.after_saving(write, partition, then));
            }
        }
        results
    }

    fn begin_command<'a>(
        &'a self,
        write: &mut EngineWrite<'a>,
        store: &dyn Store,
        ReplicaCommand {
            partition,
            generation,
            action,
        }: ReplicaCommand,
    ) -> Result<Work<'a>, CommandFailure> {
        let epoch = self
            .open_epoch(partition)
            .map_err(|_| CommandFailure::Stale)?;
        let is_current = write.write_state(partition).generation == generation
            || matches!(action, Action::Begin);
        if !is_current || !(epoch.state.role.follows() || matches!(action, Action::Confirm)) {
            return Err(CommandFailure::Stale);
        }
        let infallible = |change: Box<dyn FnOnce(&mut Report) + Send>, then| {
            let decision: Decision = Box::new(|copy, _| {
                change(copy);
                Ok(())
            });
            Work::Save(decision, then)
        };
        Ok(match action {
            Action::Begin => infallible(Box::new(step::start_following), Then::Resume),
            Action::RollBack { bound, source } => {
                let mut copy = self.report(partition);
                let kept = stream::roll_back(&mut copy, source.as_deref(), bound)?;
                let engine_records = &write.write_state(partition).engine_records;
                self.hand_over_discarded(store, (partition, &copy), engine_records, kept)?;
                let resume = self.rewind(write, store, (partition, copy), bound)?;
                Work::Done(Some(resume))
            }
            Action::Refetch { bound, had } => {
                let mut copy = self.report(partition);
                stream::must_regain(&mut copy, had);
                let resume = self.rewind(write, store, (partition, copy), bound)?;
                Work::Done(Some(resume))
            }
            Action::Adopt(accepted) => {
                let source = accepted.source.as_ref();
                let stream = SourceStream {
                    instance: source.map_or(0, |source| source.instance),
                    is_active: source.is_none_or(Report::is_active),
                };
                let high = source.filter(|it| it.is_active()).map(|it| it.high);
                let adopt =
                    Box::new(|copy: &mut _, _: step::Random<'_>| stream::adopt(copy, *accepted));
                Work::Save(adopt, Then::Stream(stream, high))
            }
            Action::Update(source) => {
                // The source of a takeover keeps its other streams, though it is no longer active.
                if let Some(stream) = &mut self.replication(partition).source {
                    stream.is_active &= source.is_active();
                }
                infallible(
                    Box::new(|copy| stream::update(copy, *source)),
                    Then::Nothing,
                )
            }
            Action::Apply {
                records,
                after,
                high,
                ending,
            } => {
                let mut draft = write.draft(partition).map_err(|_| CommandFailure::Stale)?;
                if draft.high != after {
                    return Err(CommandFailure::Stale);
                }
                (draft.records, draft.high, draft.ending) = (records, high, ending);
                Work::Commit(draft)
            }
            Action::BecomePending => infallible(
                Box::new(|copy| copy.state.role = Role::Pending),
                Then::Nothing,
            ),
            Action::BecomeActive { name, source } => Work::Save(
                Box::new(move |copy, random| {
                    stream::take_over(copy, &name, source.as_deref(), random)
                }),
                Then::Nothing,
            ),
            Action::Confirm => Work::Done(None),
        })
    }

    fn after_saving(
        &self,
        write: &mut EngineWrite<'_>,
        partition: PartitionId,
        then: Then,
    ) -> Option<Box<Resume>> {
        match then {
            Then::Nothing => {}
            Then::Resume => return Some(self.resume(write, partition)),
            Then::Stream(stream, source_high) => {
                let high = self.head(partition).high();
                let mut replication = self.replication(partition);
                // The consumer may have closed the stream meanwhile.
                replication.source = replication.consumer.is_some().then_some(stream);
                replication.witness_at = match replication.witness_at {
                    Some(seqno) if high >= seqno => Some(Seqno::ZERO),
                    unreached => source_high.or(unreached),
                };
            }
        }
        None
    }

    fn resume(&self, write: &mut EngineWrite<'_>, partition: PartitionId) -> Box<Resume> {
        let (write_state, report) = (write.write_state(partition), self.report(partition));
        write_state.generation += 1;
        let (progress, high) = (write_state.engine_records.progress, report.high);
        let (snapshot_start, snapshot_end) = progress.partial.unwrap_or((high, high));
        let claim = ReaderState {
            uuid: report.state.failover.oldest_uuid_with(snapshot_end),
            seqno: progress.partial.map_or(high, |_| write_state.stored_high),
            snapshot_start,
            snapshot_end,
            purge_waived_through: progress.partial.map_or(Seqno::ZERO, |_| progress.purged),
            ..ReaderState::default()
        };
        Box::new(Resume {
            generation: write_state.generation,
            claim,
            engine_records: write_state.engine_records.clone(),
            report,
        })
    }

    /// `copy` has the state that says what the replica must regain.
    fn rewind(
        &self,
        write: &mut EngineWrite<'_>,
        store: &dyn Store,
        (partition, copy): (PartitionId, Report),
        bound: Seqno,
    ) -> Result<Box<Resume>, AdminError> {
        if !copy.is_partial && copy.high <= bound {
            return Ok(self.resume(write, partition));
        }
        tracing::warn!(partition, bound = bound.0, "a replica is going back");
        let lease = self.suspend(partition)?;
        // Saved first: once the store has gone back, nothing else says that it ever had more.
        let saved = Saved::Present(copy.state, copy.membership);
        let loaded = save(store, partition, &saved)
            .and_then(|()| guard(|| write.writer.rewind(partition, bound)))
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
        write.write_state(partition).rewinding = loaded.is_ok();
        self.finish_reload(&mut write.write_states, lease, loaded)?;
        Ok(self.resume(write, partition))
    }
}
