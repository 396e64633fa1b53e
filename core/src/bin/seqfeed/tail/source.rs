//! Subscribes to the origin from a checkpoint, for the event loop of `tail`.
//!
//! An earlier run may have printed lines past its delivered position. If a failover or a purge has
//! since removed them from the history, the reader is owed a `rollback` line, and this finds out.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use seqfeed::dcp::Status;
use seqfeed::net::{self, Client};
use seqfeed::{
    Batch, CollectionChange, EndReason, Event, MissingVersions, PartitionId, Position, Positions,
    Request, Seqno,
};

use super::lines::{CollectionNames, LineFormat};
use super::origin::{Events, Origin};
use super::progress::{Checkpoint, is_behind};

pub struct Source {
    pub origin: Origin,
    /// `None` means all partitions.
    pub partitions: Option<BTreeSet<PartitionId>>,
    pub filter: ChangeFilter,
    pub to_now: bool,
    pub history: HistoryRequest,
    pub format: LineFormat,
    pub name: Option<SourceName>,
}

/// The name under which the node keeps the position.
pub struct SourceName {
    pub name: String,
    /// Where it starts, if it is new.
    pub from_now: bool,
}

/// A position records its filter, and the node refuses to resume it under a wider one.
#[derive(Default)]
pub struct ChangeFilter {
    /// Empty for all of them.
    pub collections: BTreeSet<u32>,
    pub key_prefix: Vec<u8>,
}

impl ChangeFilter {
    fn add_to(&self, mut request: Request) -> Request {
        if !self.collections.is_empty() {
            request = request.collections(self.collections.iter().copied());
        }
        request.key_prefix(self.key_prefix.clone())
    }
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct HistoryRequest {
    /// Give every version of every key, or a line that says which are missing. The node needs --keep-history
    #[arg(long)]
    pub every_version: bool,
    /// Give every version with the value that it replaced. The node needs --keep-old-values
    #[arg(long)]
    pub old_values: bool,
}

impl HistoryRequest {
    fn add_to(self, mut request: Request) -> Request {
        if self.every_version {
            request = request.every_version();
        }
        if self.old_values {
            request = request.old_values();
        }
        request
    }
}

pub struct TailSubscription {
    pub events: Events,
    /// The partitions whose reader must get a `rollback` line first. They are read from the start.
    pub rollbacks: BTreeSet<PartitionId>,
    /// The partitions in which an earlier run may have printed more than it delivered: the last
    /// such position, and the uuid of the branch that was found to have it.
    repeats: BTreeMap<PartitionId, (Position, u64)>,
    /// The partitions of `repeats` that are read from the start, until their first batch.
    restarted: BTreeSet<PartitionId>,
    pub collection_names: CollectionNames,
    /// The connections for asking about a partition, by address.
    clients: BTreeMap<String, Client>,
    acknowledged: BTreeMap<PartitionId, Position>,
}

impl TailSubscription {
    /// Acknowledges those of `delivered` that are new.
    pub fn acknowledge(&mut self, delivered: Option<&Positions>) -> Result<()> {
        let (Some(delivered), Events::Remote(events)) = (delivered, &mut self.events) else {
            return Ok(());
        };
        let new = Positions::from_iter(delivered.iter().filter_map(|at| {
            let is_reached = at.seqno() <= events.position(at.partition())?.seqno();
            (is_reached && self.acknowledged.get(&at.partition()) != Some(at)).then(|| at.clone())
        }));
        (self.acknowledged).extend(new.iter().map(|at| (at.partition(), at.clone())));
        Ok(events.acknowledge(new)?)
    }

    /// Records a rollback. The node takes it as delivered only at the next acknowledgement, so that
    /// must be sent even if it repeats the last position.
    pub fn note_rollback(&mut self, partition: PartitionId) {
        self.acknowledged.remove(&partition);
        // Another history may have given the collections other ids.
        self.collection_names.clear();
    }

    /// Acknowledges `delivered`, if there is a name, and waits until the node has saved that.
    pub async fn close(mut self, delivered: Option<&Positions>) -> Result<()> {
        self.acknowledge(delivered)?;
        match (delivered, self.events) {
            (Some(_), Events::Remote(events)) => Ok(events.close().await?),
            _ => Ok(()),
        }
    }

    /// Whether the history has branched while lines were being repeated, and so may have lost them.
    pub fn needs_new_check(&mut self, reached: &Position) -> bool {
        let Some((end, branch)) = self.repeats.get(&reached.partition()) else {
            return false;
        };
        let has_branched = reached.uuid() != *branch;
        if !is_behind(reached, end) {
            self.repeats.remove(&reached.partition());
        }
        has_branched
    }

    /// Whether the reader must forget the partition before it gets `batch`. A copy from the start
    /// leaves out purged deletions, but an earlier run may have printed the keys that they delete.
    pub async fn needs_rollback(&mut self, source: &Source, batch: &Batch) -> Result<bool> {
        let partition = batch.partition();
        if !(self.restarted.remove(&partition) && batch.is_compacted()) {
            return Ok(false);
        }
        // The rest of an unfinished copy may be read after a purge that is yet to come.
        if !batch.is_consistent() {
            return Ok(true);
        }
        let copy = (source.origin).describe(partition, &self.events, &mut self.clients);
        // A needless rollback does no harm, so a node that does not answer counts as purged.
        Ok((copy.await?).is_none_or(|copy| copy.purge_seqno > Seqno::ZERO))
    }

    /// As [`needs_rollback`](Self::needs_rollback), for a partition whose first event is `missing`.
    /// The `rollback` line must come before the line for that.
    pub fn needs_rollback_before(&mut self, missing: MissingVersions) -> bool {
        self.restarted.remove(&missing.partition())
    }

    /// Finds the names of the collections in `batch`. The node is asked only about a collection
    /// that was created before the subscription's start.
    pub async fn learn_collection_names(&mut self, source: &Source, batch: &Batch) -> Result<()> {
        let names = &mut self.collection_names;
        for change in batch.collection_changes() {
            if let CollectionChange::Created { id, name, .. } = change {
                names.insert(id, Some(name.to_owned()));
            }
        }
        let ids = batch.changes().map(|change| change.metadata().collection);
        let unknown = BTreeSet::from_iter(ids.filter(|id| *id != 0 && !names.contains_key(id)));
        if unknown.is_empty() {
            return Ok(());
        }
        let copy = (source.origin).describe(batch.partition(), &self.events, &mut self.clients);
        if let Some(copy) = copy.await? {
            names.extend(unknown.into_iter().map(|id| (id, None)));
            names.extend((copy.collections.into_iter()).map(|(id, name)| (id, Some(name))));
        }
        Ok(())
    }
}

impl Source {
    fn narrowed(&self, request: Request) -> Request {
        let request = self.filter.add_to(self.history.add_to(request));
        match &self.partitions {
            Some(partitions) => request.partitions(partitions.iter().copied()),
            None => request,
        }
    }

    pub fn reads(&self, partition: PartitionId) -> bool {
        (self.partitions.as_ref()).is_none_or(|chosen| chosen.contains(&partition))
    }

    pub async fn positions_now(&self) -> Result<Positions> {
        let request = self.narrowed(Request::from_now());
        Ok(self.origin.subscribe(request).await?.positions())
    }

    pub async fn subscribe(&self, mut checkpoint: Checkpoint) -> Result<TailSubscription> {
        checkpoint.owed_rollbacks.retain(|&id| self.reads(id));
        let (mut rollbacks, mut printed) = (checkpoint.owed_rollbacks, checkpoint.printed);
        if self.history.every_version || self.history.old_values {
            // Versions follow the compacted part of a first copy. The reader may have taken a put
            // among them, and the delivered position would not insist on its tombstone.
            let left_copy = checkpoint.delivered.iter().filter(|at| {
                let printed = printed.get(&at.partition());
                at.is_in_first_copy() && printed.is_some_and(|printed| !printed.is_in_first_copy())
            });
            rollbacks.extend((left_copy.map(Position::partition)).filter(|&id| self.reads(id)));
        }
        loop {
            printed.retain(|id, _| self.reads(*id) && !rollbacks.contains(id));
            (checkpoint.delivered).extend(rollbacks.iter().copied().map(Position::start));
            let mut request = self.narrowed(match &self.name {
                Some(name) if name.from_now => Request::from_now(),
                _ => checkpoint.delivered.clone().into(),
            });
            if self.to_now {
                request = request.until_now();
            }
            let events = match &self.name {
                Some(SourceName { name, .. }) => self.origin.subscribe_as(name, request).await,
                None => self.origin.subscribe(request).await,
            };
            let is_resuming = checkpoint.delivered.iter().next().is_some();
            let events = events.map_err(|cause| match cause.downcast_ref() {
                Some(net::Error::Refused { status, .. })
                    if is_resuming && *status == Status::EINVAL =>
                {
                    cause.context(
                        "cannot resume from the position file, which may be another node's, or have a narrower filter",
                    )
                }
                _ => cause,
            })?;
            // This check follows the subscription, so that one of the two sees any failover.
            let lost = self.lost(&printed).await?;
            if lost.is_empty() {
                let repeats = printed
                    .iter()
                    .filter_map(|(&id, at)| Some((id, (at.clone(), events.position(id)?.uuid()))));
                let is_at_start = |id: &_| {
                    events
                        .position(*id)
                        .is_some_and(|at| at.seqno() == Seqno::ZERO)
                };
                return Ok(TailSubscription {
                    restarted: printed.keys().copied().filter(is_at_start).collect(),
                    collection_names: CollectionNames::new(),
                    clients: BTreeMap::new(),
                    acknowledged: (events.positions().into_iter())
                        .map(|at| (at.partition(), at))
                        .collect(),
                    repeats: repeats.collect(),
                    events,
                    rollbacks,
                });
            }
            rollbacks.extend(lost);
            if let (Some(_), Events::Remote(events)) = (&self.name, events) {
                events.close().await?;
            }
        }
    }

    /// Returns the partitions in which a reader at `printed` would have to roll back. It finds them
    /// by subscribing from there, with streams that end at once.
    async fn lost(&self, printed: &BTreeMap<PartitionId, Position>) -> Result<Vec<PartitionId>> {
        // Positions in mid-snapshot are asked about separately. Otherwise the consistent ones would
        // not be answered before every snapshot's end.
        let groups: (Vec<_>, Vec<_>) = printed.values().cloned().partition(Position::is_consistent);
        let mut lost = Vec::new();
        for group in <[_; 2]>::from(groups) {
            if group.is_empty() {
                continue;
            }
            let mut unanswered = BTreeSet::from_iter(group.iter().map(Position::partition));
            let request = self.narrowed(Positions::from_iter(group).into());
            let request = request.partitions(unanswered.iter().copied());
            let ends_at_once = |request: Request, &id| request.until(id, Seqno::ZERO);
            let request = unanswered.iter().fold(request, ends_at_once);
            let mut events = self.origin.subscribe(request).await?;
            while !unanswered.is_empty() {
                let (partition, is_lost) = match events.recv().await? {
                    Some(Event::Batch(batch)) => {
                        // The subscription that prints will meet any drop of a collection itself.
                        batch.collection_changes().for_each(drop);
                        (batch.partition(), false)
                    }
                    Some(Event::Rollback(rollback)) => {
                        events.resume(rollback.start_over())?;
                        (rollback.partition(), true)
                    }
                    Some(Event::MissingVersions(missing)) => {
                        events.accept_missing_versions();
                        (missing.partition(), false)
                    }
                    Some(Event::End(end)) => (end.partition(), end.reason() == EndReason::Deleted),
                    Some(_) => continue,
                    None => bail!("the node has shut down"),
                };
                unanswered.remove(&partition);
                lost.extend(is_lost.then_some(partition));
            }
        }
        Ok(lost)
    }
}
