//! The commands that a DCP consumer sends to the writer thread, and how they change a replica.
//!
//! A partition's commands are applied in order. Each carries a *generation*, which the replica
//! raises when a command fails or the partition changes under the consumer. So no command is
//! applied after one that has failed. A `Report` is a copy's description of its own state.

use std::collections::{BTreeMap, VecDeque};

use super::engine_write::{EngineWrite, PendingUpdate};
use super::error::AdminError;
use super::reload::{self, Continuity};
use super::repair::{self, CheckedRepair, RepairRequest, RepairStep, UNKNOWN_END};
use super::roles::{self, ConsumerAction, StateChange};
use super::subscribers::{self, NamedPlaces};
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::codec::SavedState;
use crate::cluster::stream::{self, AcceptedStream};
use crate::cluster::{BranchOrigin, Report, Role, RoleError, SourceStream, step};
use crate::durability::NamesVersion;
use crate::engine_records::{EngineRecords, UpdateEnd};
use crate::history::ReaderState;
use crate::store_api::{Store, StoreError, call_host};

#[derive(Debug)]
pub(crate) struct ReplicaCommand {
    pub(crate) partition: PartitionId,
    /// The generation of the last [`ResumePoint`]. A command of an earlier one is refused.
    pub(crate) generation: u64,
    pub(crate) action: ReplicaAction,
}

/// A `source` field holds the report that came with the stream. A stock DCP source sends none.
#[derive(Debug)]
pub(crate) enum ReplicaAction {
    /// Starts a generation.
    Begin,
    /// Rolls back to `bound` or lower, unless it returns a request for the source to answer first.
    RollBack {
        bound: Seqno,
        cause: RollbackCause,
        source: Option<Box<Report>>,
        repair: RepairStep,
    },
    /// Rolls back to `bound` or lower, to fetch a prepare that the replica has missed. The replica
    /// is not whole until it has replicated up to `previous_high` again.
    Refetch { bound: Seqno, previous_high: Seqno },
    /// Takes the history of a source that has accepted the stream.
    Adopt(Box<AcceptedStream>),
    /// Takes the source's new chain and peers.
    Update(Box<Report>),
    /// Takes the source's named subscribers, and then their version.
    Subscribers(NamedPlaces, NamesVersion),
    /// Commits log records, which take the store from seqno `after` to `high`.
    Apply {
        records: Vec<u8>,
        after: Seqno,
        high: Seqno,
        ending: UpdateEnd,
    },
    /// Starts a takeover.
    BecomePending,
    /// Ends a takeover by this node, which is called `name`.
    BecomeActive {
        name: String,
        source: Option<Box<Report>>,
    },
    /// Does nothing, and so succeeds only if all earlier commands have.
    Confirm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RollbackCause {
    /// The source has another history.
    Diverged,
    /// The store has reported rows that are not as the source sent them.
    StaleKeys,
}

/// What a consumer needs to request a replica's stream.
#[derive(Debug)]
pub(crate) struct ResumePoint {
    pub(crate) generation: u64,
    pub(crate) reader_state: ReaderState,
    pub(crate) engine_records: EngineRecords,
    pub(crate) report: Report,
    pub(crate) default_collection_name: Option<String>,
    /// The replica has not rolled back yet, and needs the source's reply to this.
    pub(crate) repair: Option<RepairRequest>,
    /// The position is zero but the store is not empty, so the replica must roll back to zero once a
    /// source has accepted it. Until then its rows may be the last copy.
    pub(crate) must_rewind: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum CommandFailure {
    /// The partition has changed under the consumer, or an earlier command failed.
    Stale,
    Refused(RoleError),
    Store(StoreError),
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

/// `Begin`, `RollBack` and `Refetch` return a resume point.
pub(crate) type CommandResult = Result<Option<Box<ResumePoint>>, CommandFailure>;

/// What remains of a command once it has been checked.
enum RemainingWork<'a> {
    Done(Option<Box<ResumePoint>>),
    Commit(PendingUpdate<'a>),
    Save(StateChange, AfterSave),
    SaveNames(TakenNames),
}

/// Places that a replica has taken from its source, and has yet to save.
struct TakenNames {
    partition: PartitionId,
    generation: u64,
    version: NamesVersion,
    has_all: bool,
}

enum AfterSave {
    Nothing,
    Resume,
    /// Records the stream that has started. The seqno is the source's high seqno, if it is active.
    StartStream(SourceStream, Option<Seqno>),
}

/// Returns a result for each command. Each round takes the next command of every partition, so
/// that those share one commit and one save.
pub(crate) fn apply_commands(
    table: &PartitionTable,
    store: &dyn Store,
    commands: Vec<ReplicaCommand>,
) -> Vec<CommandResult> {
    let mut results = Vec::from_iter(commands.iter().map(|_| Ok(None)));
    let mut queues = BTreeMap::<_, VecDeque<_>>::new();
    for (index, command) in commands.into_iter().enumerate() {
        let queue = queues.entry(command.partition).or_default();
        queue.push_back(((index, command.partition, command.generation), command));
    }
    while !queues.is_empty() {
        let (ids, round): (Vec<_>, Vec<_>) =
            queues.values_mut().flat_map(VecDeque::pop_front).unzip();
        queues.retain(|_, queue| !queue.is_empty());
        let mut taken = Vec::new();
        let mut round_results =
            match EngineWrite::begin(table, store).map_err(CommandFailure::Store) {
                Ok(mut write) => apply_round(&mut write, round, &mut taken),
                Err(failure) => round.iter().map(|_| Err(failure.clone())).collect(),
            };
        if !taken.is_empty() {
            save_names(table, store, taken, &mut round_results);
        }
        for ((index, partition, generation), result) in ids.into_iter().zip(round_results) {
            if result.is_err() {
                // Ending the generation makes the partition's later commands stale.
                let write_state = &mut table.write_lock.lock()[usize::from(partition)];
                write_state.generation += u64::from(write_state.generation == generation);
            }
            results[index] = result;
        }
    }
    results
}

/// Saves the places, and then their versions. Each has the index of its result.
fn save_names(
    table: &PartitionTable,
    store: &dyn Store,
    mut taken: Vec<(usize, TakenNames)>,
    results: &mut [CommandResult],
) {
    // A failure stops no stream. The consumer reports it to the source.
    let is_saved = subscribers::save(table, store).is_ok();
    taken.retain(|(_, names)| {
        let replication = table.replication(names.partition).lock();
        replication.membership.names.held != names.version
    });
    if taken.is_empty() {
        return;
    }
    let mut write = match EngineWrite::begin(table, store) {
        Ok(write) => write,
        Err(cause) => {
            for (index, _) in taken {
                results[index] = Err(CommandFailure::Store(cause.clone()));
            }
            return;
        }
    };
    let (mut indices, mut changes) = (Vec::new(), Vec::new());
    for (index, names) in taken {
        // A seal may have come while the lock was free, and its report must be final.
        if write.write_state(names.partition).generation != names.generation {
            results[index] = Err(CommandFailure::Stale);
            continue;
        }
        let change = subscribers::take_from_source(names.version, is_saved && names.has_all);
        indices.push(index);
        changes.push((names.partition, change));
    }
    let changed = roles::change_states_in(&mut write, changes, ConsumerAction::Keep);
    for (index, result) in indices.into_iter().zip(changed) {
        results[index] = result.map(|()| None).map_err(Into::into);
    }
}

/// Leaves in `taken` the places that are still to be saved.
fn apply_round(
    write: &mut EngineWrite<'_>,
    round: Vec<ReplicaCommand>,
    taken: &mut Vec<(usize, TakenNames)>,
) -> Vec<CommandResult> {
    let mut results = Vec::from_iter(round.iter().map(|_| Ok(None)));
    let (mut updates, mut committed) = (Vec::new(), Vec::new());
    let (mut changes, mut saved) = (Vec::new(), Vec::new());
    for (index, command) in round.into_iter().enumerate() {
        let partition = command.partition;
        match begin_command(write, command) {
            Ok(RemainingWork::Done(resume_point)) => results[index] = Ok(resume_point),
            Ok(RemainingWork::Commit(update)) => {
                updates.push(update);
                committed.push(index);
            }
            Ok(RemainingWork::Save(change, after)) => {
                changes.push((partition, change));
                saved.push((index, partition, after));
            }
            Ok(RemainingWork::SaveNames(names)) => taken.push((index, names)),
            Err(failure) => results[index] = Err(failure),
        }
    }
    if let Err(cause) = write.commit(updates) {
        for index in committed {
            results[index] = Err(CommandFailure::Store(cause.clone()));
        }
    }
    if !changes.is_empty() {
        let changed = roles::change_states_in(write, changes, ConsumerAction::Keep);
        for ((index, partition, after), result) in saved.into_iter().zip(changed) {
            results[index] = match result {
                Ok(()) => Ok(after_save(write, partition, after)),
                Err(error) => Err(error.into()),
            };
        }
    }
    results
}

/// Checks a command, and does the part of it that cannot be shared with other partitions.
fn begin_command<'a>(
    write: &mut EngineWrite<'a>,
    command: ReplicaCommand,
) -> Result<RemainingWork<'a>, CommandFailure> {
    use CommandFailure::Stale;
    let (table, partition) = (write.table, command.partition);
    let epoch = table.open_epoch(partition).map_err(|_| Stale)?;
    let is_current = write.write_state(partition).generation == command.generation
        || matches!(command.action, ReplicaAction::Begin);
    // A `Confirm` may follow the takeover that has made the partition active.
    let role_allows =
        epoch.state.role.follows() || matches!(command.action, ReplicaAction::Confirm);
    if !is_current || !role_allows {
        return Err(Stale);
    }
    Ok(match command.action {
        ReplicaAction::Begin => save(step::start_following, AfterSave::Resume),
        ReplicaAction::RollBack {
            bound,
            cause,
            source,
            repair,
        } => {
            let resume = roll_back(write, partition, (bound, cause), source.as_deref(), repair)?;
            RemainingWork::Done(Some(resume))
        }
        ReplicaAction::Refetch {
            bound,
            previous_high,
        } => {
            let mut copy = Report::read(table, partition);
            stream::mark_incomplete_until(&mut copy, previous_high);
            RemainingWork::Done(Some(rewind(write, partition, copy, bound, None)?))
        }
        ReplicaAction::Adopt(accepted) => {
            let source = accepted.source.as_ref();
            let stream = SourceStream {
                instance: source.map_or(0, |source| source.instance),
                is_active: source.is_none_or(Report::is_active),
            };
            let high = source.and_then(|source| source.is_active().then_some(source.high));
            let adopt: StateChange = Box::new(|copy, _| stream::adopt(copy, *accepted));
            RemainingWork::Save(adopt, AfterSave::StartStream(stream, high))
        }
        ReplicaAction::Update(source) => {
            // The source of a takeover keeps its other streams, though it is no longer active.
            if let Some(stream) = &mut table.replication(partition).lock().source {
                stream.is_active &= source.is_active();
            }
            save(
                |copy| stream::update_membership(copy, *source),
                AfterSave::Nothing,
            )
        }
        ReplicaAction::Apply {
            records,
            after,
            high,
            ending,
        } => {
            let mut update = write.update(partition).map_err(|_| Stale)?;
            if update.high != after {
                return Err(Stale);
            }
            (update.records, update.high, update.ending) = (records, high, ending);
            RemainingWork::Commit(update)
        }
        ReplicaAction::Subscribers(places, version) => RemainingWork::SaveNames(TakenNames {
            partition,
            generation: command.generation,
            version,
            has_all: table.subscribers.replace(partition, places),
        }),
        ReplicaAction::BecomePending => {
            save(|copy| copy.state.role = Role::Pending, AfterSave::Nothing)
        }
        ReplicaAction::BecomeActive { name, source } => {
            let has_saved_names = !table.subscribers.has_failed();
            let take_over: StateChange = Box::new(move |copy, random| {
                stream::take_over(copy, &name, source.as_deref(), has_saved_names, random)
            });
            RemainingWork::Save(take_over, AfterSave::Nothing)
        }
        ReplicaAction::Confirm => RemainingWork::Done(None),
    })
}

/// Returns the work of saving a change of state that cannot be refused.
fn save<'a>(
    edit: impl FnOnce(&mut Report) + Send + 'static,
    after: AfterSave,
) -> RemainingWork<'a> {
    let change: StateChange = Box::new(|copy, _| {
        edit(copy);
        Ok(())
    });
    RemainingWork::Save(change, after)
}

fn after_save(
    write: &mut EngineWrite<'_>,
    partition: PartitionId,
    after: AfterSave,
) -> Option<Box<ResumePoint>> {
    match after {
        AfterSave::Nothing => {}
        AfterSave::Resume => {
            let mut resume = start_generation(write, partition);
            // Nothing shows which history could finish an interrupted repair.
            if resume.reader_state.snapshot_end == UNKNOWN_END {
                (resume.reader_state, resume.must_rewind) = (ReaderState::default(), true);
            }
            return Some(resume);
        }
        AfterSave::StartStream(stream, source_high) => {
            let high = write.table.head(partition).high();
            let mut replication = write.table.replication(partition).lock();
            // The consumer may have closed the stream meanwhile.
            replication.source = replication.consumer.is_some().then_some(stream);
            // A witness stays one. Any other replica becomes one by catching up with an active
            // copy.
            replication.witness_at = match replication.witness_at {
                Some(seqno) if high >= seqno => Some(Seqno::ZERO),
                unreached => source_high.or(unreached),
            };
        }
    }
    None
}

fn start_generation(write: &mut EngineWrite<'_>, partition: PartitionId) -> Box<ResumePoint> {
    let report = Report::read(write.table, partition);
    let name = call_host(|| Ok(write.store.default_collection_name()));
    let write_state = write.write_state(partition);
    write_state.generation += 1;
    let (progress, high) = (write_state.engine_records.progress, report.high);
    let (snapshot_start, snapshot_end) = progress.partial.unwrap_or((high, high));
    let reader_state = ReaderState {
        uuid: report.state.failover.oldest_uuid_with(snapshot_end),
        seqno: progress.partial.map_or(high, |_| write_state.stored_high),
        snapshot_start,
        snapshot_end,
        purge_waived_through: progress.partial.map_or(Seqno::ZERO, |_| progress.purged),
        ..ReaderState::default()
    };
    Box::new(ResumePoint {
        generation: write_state.generation,
        reader_state,
        engine_records: write_state.engine_records.clone(),
        report,
        default_collection_name: name.unwrap_or_default(),
        repair: None,
        must_rewind: false,
    })
}

/// Checks a rollback, and then either lists the keys to fetch for a repair, or carries it out.
fn roll_back(
    write: &mut EngineWrite<'_>,
    partition: PartitionId,
    (bound, cause): (Seqno, RollbackCause),
    source: Option<&Report>,
    step: RepairStep,
) -> Result<Box<ResumePoint>, CommandFailure> {
    use CommandFailure::Refused;
    let (table, store) = (write.table, write.store);
    let mut copy = Report::read(table, partition);
    let kept = match cause {
        RollbackCause::Diverged => stream::roll_back(&mut copy, source, bound),
        RollbackCause::StaleKeys => stream::refetch(&mut copy, source).map(|()| Seqno::MAX),
    };
    let kept = kept.map_err(Refused)?;
    // The keys are listed again for the write, since a purge or the store's checks may have run.
    let request = source
        .filter(|_| !matches!(step, RepairStep::Skip))
        .and_then(|source| repair::plan(write, partition, (&copy, source), bound));
    let checked = match (&step, request) {
        (RepairStep::Plan, Some(request)) => {
            let mut resume = start_generation(write, partition);
            resume.repair = Some(request);
            return Ok(resume);
        }
        (RepairStep::Write(reply, asked), Some(request)) if request.keys == *asked => {
            CheckedRepair::new(write, partition, request, reply)
        }
        _ => None,
    };
    if cause == RollbackCause::Diverged {
        let records = &write.write_state(partition).engine_records;
        (table
            .discard_handler
            .call(store, partition, &copy, records, kept))
        .map_err(Refused)?;
    }
    let mut resume = rewind(write, partition, copy, bound, checked.as_ref())?;
    if let (RepairStep::Write(reply, _), Some(source)) = (&step, source)
        && resume.reader_state.snapshot_end == UNKNOWN_END
    {
        resume.reader_state.snapshot_end = reply.high;
        resume.reader_state.uuid = source.state.failover.oldest_uuid_with(reply.high);
    }
    Ok(resume)
}

/// Hands the host the changes above `kept` of a detached copy, which is about to be cleared.
#[cfg(any(feature = "internals", feature = "net"))]
pub(super) fn offer_discarded(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
    kept: Seqno,
) -> Result<(), AdminError> {
    table.check(partition)?;
    let mut write = EngineWrite::begin(table, store)?;
    let copy = Report::read(table, partition);
    let records = &write.write_state(partition).engine_records;
    let offered = match copy.is_detached() {
        true => (table.discard_handler).call(store, partition, &copy, records, kept),
        false => Err(RoleError::Changed),
    };
    offered.map_err(|cause| AdminError::refused(partition, cause))
}

/// Removes the data and the named subscribers of a detached copy.
#[cfg(any(feature = "internals", feature = "net"))]
pub(super) fn clear(
    table: &PartitionTable,
    store: &dyn Store,
    partition: PartitionId,
) -> Result<(), AdminError> {
    let mut write = EngineWrite::begin(table, store)?;
    let copy = Report::read(table, partition);
    if !copy.is_detached() {
        return Err(AdminError::refused(partition, RoleError::Changed));
    }
    rewind(&mut write, partition, copy, Seqno::ZERO, None)?;
    table.subscribers.replace(partition, NamedPlaces::new());
    drop(write);
    Ok(subscribers::save(table, store)?)
}

/// Takes the replica's store back to `bound` with `repair`, or else rewinds it to there or lower.
/// The state in `copy` is saved with it, and records how far the replica must replicate before it is
/// whole again.
fn rewind(
    write: &mut EngineWrite<'_>,
    partition: PartitionId,
    copy: Report,
    bound: Seqno,
    repair: Option<&CheckedRepair<'_>>,
) -> Result<Box<ResumePoint>, AdminError> {
    let (table, store) = (write.table, write.store);
    let stale_keys = table.replication(partition).stale_keys();
    if !copy.is_partial && copy.high <= bound && stale_keys.is_empty() {
        return Ok(start_generation(write, partition));
    }
    match copy.is_detached() && copy.state.origin == BranchOrigin::Created {
        true => tracing::info!(
            partition,
            "a copy that is no longer needed is being removed"
        ),
        false => tracing::warn!(partition, bound = bound.0, "a replica is rolling back"),
    }
    // No earlier point is known to be free of the stale rows.
    let bound = Some(bound).filter(|_| stale_keys.is_empty());
    let bound = bound.unwrap_or_default();
    let lease = reload::suspend(table, partition)?;
    // The state is saved first: after the rewind, nothing else shows that the store ever had more.
    let saved = SavedState::Present(copy.state, copy.membership);
    let mut repaired = None;
    let mut stored = reload::save(store, partition, &saved)
        .and_then(|()| match repair {
            Some(repair) if repair.write(write)? => {
                repaired = Some(repair);
                Ok(())
            }
            _ => repair::remove_rows(write, partition, &stale_keys)
                .and_then(|()| call_host(|| write.writer.rewind(partition, bound))),
        })
        .and_then(|()| reload::load(table, store, partition, saved, Continuity::Unbroken));
    if let Ok(Some(left)) = &stored {
        let (high, consistent_high) = (left.high, left.consistent_high());
        let fault = match repaired {
            Some(repair) => (!repair.matches_stored(high, consistent_high))
                .then(|| format!("a repair left seqno {high}, or did not store its records")),
            None => (high > bound || high != consistent_high)
                .then(|| format!("a rewind to {bound} left seqno {high}, or part of a snapshot")),
        };
        if let Some(fault) = fault {
            stored = Err(StoreError::BrokeContract(fault));
        }
    }
    write.write_state(partition).rewinding = stored.is_ok();
    reload::finish(table, &mut write.write_states, lease, stored)?;
    // The store may have reported more keys meanwhile.
    let is_mended = |key: &_| repaired.map_or(bound == Seqno::ZERO, |repair| repair.has_key(key));
    (table.replication(partition).lock().stale_keys).retain(|key| !is_mended(key));
    Ok(start_generation(write, partition))
}
