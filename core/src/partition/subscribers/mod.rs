//! Named subscribers: the place that each has acknowledged in each partition.
//!
//! A named subscription and `Engine` change the names here, and the writer thread saves them. `holds`
//! tells a purge how far it may go, `replicas` passes the names from copy to copy, and `majority` holds a
//! reader back until enough copies have them.
//!
//! - Names are outside the partitions' histories, so an acknowledgement takes no seqno, and wakes no
//!   reader.
//! - Only the active copy of a partition decides its places. A replica has what its source last sent.
//!   The role is checked under the mutex, which a move takes after its fence to send the places.
//! - The mutex is never held across a call to the store or to a waker. Saves are ordered by the
//!   engine's write lock.

mod error;
mod holds;
mod majority;
mod record;
mod replicas;
mod saving;

pub use error::SubscriberError;
pub(crate) use holds::purge_limit;
pub(crate) use majority::{Majority, poll_majority};
pub(crate) use record::{
    NamedPlaces, Place, SAME_PLACES, check_filter, check_name, decode_places, encode_places,
};
pub(crate) use replicas::{PlacesMessage, ReplicaProgress, take_from_source};
pub use saving::Saving;
pub(crate) use saving::{load, save};

use std::collections::BTreeMap;
use std::time::Duration;

use super::epoch::EpochStatus;
use super::error::Unavailable;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::history::Positions;
use crate::store_api::{Store, StoreError};
use crate::sync::{Arc, Mutex};
use holds::Charge;
use majority::{MajorityState, Waiter};
use replicas::ReplicaWatcher;

/// The most named subscribers that an engine creates, and that a partition has.
pub const MAX_SUBSCRIBERS: usize = 64;
/// The longest name of a subscriber.
const MAX_SUBSCRIBER_NAME_BYTES: usize = 128;
/// A replica with many sources can have more names than any of them.
const MAX_RECORDS: u16 = 1024;
/// Acknowledgements share a save for this long, since each save syncs the store.
const SAVE_DELAY: Duration = Duration::from_millis(100);

type Places = BTreeMap<PartitionId, Place>;

/// A named subscriber, as one engine has it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct SubscriberInfo {
    /// Its name.
    pub name: String,
    /// Whether a reader holds the name on this engine.
    pub is_in_use: bool,
    /// The seqno that it has acknowledged in each of its partitions.
    pub acknowledged: BTreeMap<PartitionId, Seqno>,
    /// How many seqnos those partitions have above that.
    pub lag_seqnos: u64,
    /// The partitions in which it has lost its place, and will be told to roll back.
    pub lost_partitions: Vec<PartitionId>,
}

#[derive(Debug, Default)]
pub(crate) struct Subscribers {
    state: Mutex<SubscriberState>,
    /// See [`Config::max_held_bytes`](crate::Config::max_held_bytes).
    pub(crate) max_held_bytes: u64,
}

#[derive(Debug, Default)]
struct SubscriberState {
    /// A dropped name stays until the store has deleted its record, so that it never has two.
    names: BTreeMap<String, Subscriber>,
    watchers: BTreeMap<PartitionId, Vec<ReplicaWatcher>>,
    majority: MajorityState,
    /// Whether the writer thread has yet to start a save that an acknowledgement has asked for.
    is_save_due: bool,
    is_saving: bool,
    /// Why the last save failed, if it did.
    failure: Option<StoreError>,
}

#[derive(Debug, Default)]
struct Subscriber {
    /// The number of its record in the store.
    number: u16,
    /// A name with no place does not exist.
    places: Places,
    /// What a crash would leave.
    saved: Places,
    charges: BTreeMap<PartitionId, Charge>,
    waiters: BTreeMap<PartitionId, Waiter>,
    is_in_use: bool,
}

impl SubscriberState {
    /// Returns `None` if the name is new, and every record is taken.
    fn get_or_add(&mut self, name: &str) -> Option<&mut Subscriber> {
        if !self.names.contains_key(name) {
            let mut taken = Vec::from_iter(self.names.values().map(|named| named.number));
            taken.sort_unstable();
            let number = (0..MAX_RECORDS).find(|number| taken.binary_search(number).is_err())?;
            let named = Subscriber {
                number,
                ..Subscriber::default()
            };
            self.names.insert(name.to_owned(), named);
        }
        self.names.get_mut(name)
    }

    /// Sets or removes a place of a name that has a record. Returns whether that changed it.
    fn set(&mut self, name: &str, partition: PartitionId, place: Option<Place>) -> bool {
        let Some(named) = self.names.get_mut(name) else {
            return false;
        };
        if named.places.get(&partition) == place.as_ref() {
            return false;
        }
        match place {
            Some(place) => named.places.insert(partition, place),
            None => named.places.remove(&partition),
        };
        for watcher in self.watchers.get_mut(&partition).into_iter().flatten() {
            watcher.is_behind = true;
        }
        true
    }

    fn place(&self, name: &str, partition: PartitionId) -> Option<&Place> {
        self.names.get(name)?.places.get(&partition)
    }

    /// Fails unless the name's reader may use this copy of `partition`.
    fn check_readable(
        &self,
        table: &PartitionTable,
        name: &str,
        partition: PartitionId,
    ) -> Result<(), Unavailable> {
        check_active(table, partition)?;
        let is_elsewhere = self
            .place(name, partition)
            .is_some_and(|it| it.is_elsewhere);
        match table.epoch(partition).status {
            EpochStatus::Absent if is_elsewhere => Err(Unavailable::Absent { partition }),
            _ => Ok(()),
        }
    }

    /// Forgets the dropped names of which the store is known to have no record.
    fn remove_unused(&mut self) {
        if !self.is_saving && self.failure.is_none() {
            (self.names).retain(|_, named| named.exists() || !named.saved.is_empty());
        }
    }
}

impl Subscriber {
    fn exists(&self) -> bool {
        self.is_in_use || !self.places.is_empty()
    }
}

/// Fails unless this copy decides the places in `partition`. An absent partition counts as active.
fn check_active(table: &PartitionTable, partition: PartitionId) -> Result<(), Unavailable> {
    let epoch = table.epoch(partition);
    match epoch.state.acting_role() {
        _ if table.is_closed() => Err(Unavailable::Closed),
        Role::Active => Ok(()),
        _ => Err(epoch.not_active(partition)),
    }
}

/// One reader's sole right to a name, which it gives up when this is dropped.
#[derive(Debug)]
pub(crate) struct SubscriberClaim {
    table: Arc<PartitionTable>,
    name: String,
    /// The partitions in which the name is dropped along with the claim.
    pub(crate) provisional: Vec<PartitionId>,
}

impl SubscriberClaim {
    /// Takes `name`, and returns its places. A new name has none.
    pub(crate) fn new(
        table: &Arc<PartitionTable>,
        name: &str,
    ) -> Result<(Self, Places), SubscriberError> {
        check_name(name)?;
        let mut state = table.subscribers.state.lock();
        let is_full =
            state.names.values().filter(|named| named.exists()).count() >= MAX_SUBSCRIBERS;
        if is_full && !state.names.get(name).is_some_and(Subscriber::exists) {
            return Err(SubscriberError::TooMany);
        }
        let named = state.get_or_add(name).ok_or(SubscriberError::TooMany)?;
        if std::mem::replace(&mut named.is_in_use, true) {
            return Err(SubscriberError::InUse(name.to_owned()));
        }
        let claim = Self {
            table: Arc::clone(table),
            name: name.to_owned(),
            provisional: Vec::new(),
        };
        Ok((claim, named.places.clone()))
    }

    /// Stores the places at which the reader starts, and blocks until they are durable. It reads all
    /// of `partitions`. After an error the name is as it was.
    pub(crate) fn start(
        &self,
        store: &dyn Store,
        partitions: impl IntoIterator<Item = PartitionId>,
        places: Places,
    ) -> Result<(), SubscriberError> {
        let table = &*self.table;
        let mut state = table.subscribers.state.lock();
        (partitions.into_iter()).try_for_each(|id| state.check_readable(table, &self.name, id))?;
        // `new` has checked only the engine's limit. A name that a source has sent passes that
        // check, and may still be one too many for a partition.
        for partition in places.keys() {
            let others = state.names.iter().filter(|(name, _)| **name != self.name);
            let others = others.filter(|(_, named)| named.places.contains_key(partition));
            if others.count() >= MAX_SUBSCRIBERS {
                return Err(SubscriberError::TooMany);
            }
        }
        let mut earlier = Vec::new();
        for (partition, place) in places {
            let old = state.names[&self.name].places.get(&partition).cloned();
            if !old.as_ref().is_some_and(|old| place.only_advances(old)) {
                state.majority.require_version(partition);
            }
            earlier.push((partition, old));
            state.set(&self.name, partition, Some(place));
        }
        drop(state);
        Ok(save(table, store).inspect_err(|_| {
            let mut state = table.subscribers.state.lock();
            for (partition, place) in earlier {
                state.set(&self.name, partition, place);
            }
        })?)
    }

    /// Records `positions`, and has the writer thread save them soon.
    pub(crate) fn acknowledge(
        &self,
        positions: Positions,
        reads_versions: bool,
    ) -> Result<(), SubscriberError> {
        let table = &*self.table;
        let mut state = table.subscribers.state.lock();
        (positions.iter())
            .try_for_each(|at| state.check_readable(table, &self.name, at.partition()))?;
        let failure = state.failure.clone();
        let mut needs_save = failure.is_some();
        for position in positions {
            let partition = position.partition();
            let place = state.names[&self.name].places.get(&partition);
            // What an earlier run has got no longer counts once the reader has rolled back.
            let reads_versions =
                reads_versions || place.is_some_and(|it| it.reads_versions && !it.owes_rollback);
            // A reader that stays at zero keeps the purge seqno that it started with.
            let at_zero =
                place.filter(|it| it.position.seqno().max(position.seqno()) == Seqno::ZERO);
            let reset_at = place.map_or(0, |it| it.reset_at);
            let mut place = at_zero.cloned().unwrap_or_else(|| Place::at(position));
            (place.owes_rollback, place.reads_versions) = (false, reads_versions);
            place.reset_at = reset_at;
            needs_save |= state.set(&self.name, partition, Some(place));
        }
        let must_submit = needs_save && !std::mem::replace(&mut state.is_save_due, true);
        drop(state);
        if must_submit {
            table.writer_queue.submit_after(SAVE_DELAY, |table, store| {
                // WAKE: this precedes the save, so an acknowledgement that it misses asks for the
                // next. Models: `acknowledgement_vs_save`.
                table.subscribers.state.lock().is_save_due = false;
                // The next acknowledgement reports a failure, and tries again.
                let _ = save(table, store);
            });
        }
        failure.map_or(Ok(()), |cause| Err(cause.into()))
    }

    /// Gives the name up, and has the writer thread save it at once.
    pub(crate) fn close(self) -> Saving {
        let table = Arc::clone(&self.table);
        drop(self);
        let saved = (table.writer_queue).submit(|table, store| Ok(save(table, store)?));
        Saving::new(vec![saved], Unavailable::Closed.into())
    }
}

impl Drop for SubscriberClaim {
    fn drop(&mut self) {
        let mut state = self.table.subscribers.state.lock();
        if let Some(named) = state.names.get_mut(&self.name) {
            named.is_in_use = false;
            named.waiters.clear();
        }
        for &partition in &self.provisional {
            // A copy that has become a replica has its source's places.
            if !self.table.epoch(partition).state.role.follows() {
                state.set(&self.name, partition, None);
            }
        }
        state.remove_unused();
        drop(state);
        if !self.provisional.is_empty() {
            drop(self.table.writer_queue.submit(save));
        }
    }
}

/// Records that a name's reader is about to be told to discard changes. The caller must then [`save`].
pub(crate) fn owe_rollback(
    table: &PartitionTable,
    name: &str,
    partition: PartitionId,
) -> Result<(), Unavailable> {
    let mut state = table.subscribers.state.lock();
    state.check_readable(table, name, partition)?;
    if let Some(mut place) = state.place(name, partition).cloned() {
        place.owes_rollback = true;
        if state.set(name, partition, Some(place)) {
            state.majority.require_version(partition);
        }
    }
    Ok(())
}

/// Returns the partition's [`reset_at`](crate::durability::NamesState::reset_at).
pub(crate) fn reset_at(table: &PartitionTable, partition: PartitionId) -> u64 {
    let replication = table.replication(partition).lock();
    replication.membership.names.reset_at
}

/// Records whether the partition lives on, once this copy is deleted. If so, its readers must keep
/// their data, since no other copy would learn that they had discarded it. The caller must then [`save`].
pub(crate) fn note_deletion(table: &PartitionTable, partition: PartitionId) {
    let mut state = table.subscribers.state.lock();
    let epoch = table.epoch(partition);
    if !matches!(epoch.status, EpochStatus::Absent) {
        let has_replicas = (state.watchers.get(&partition)).is_some_and(|it| !it.is_empty());
        for (name, mut place) in state.places_in(partition) {
            place.is_elsewhere = has_replicas || epoch.state.acting_role() != Role::Active;
            // Zero is a position in every history, but its reader may hold changes past it.
            place.owes_rollback |= !place.is_elsewhere && place.position.seqno() == Seqno::ZERO;
            state.set(&name, partition, Some(place));
        }
    }
}

/// Returns the subscribers, in the order of their names.
pub(crate) fn list(table: &PartitionTable) -> Vec<SubscriberInfo> {
    let state = table.subscribers.state.lock();
    let existing = state.names.iter().filter(|(_, named)| named.exists());
    let info = |(name, named): (&String, &Subscriber)| {
        let mut info = SubscriberInfo {
            name: name.clone(),
            is_in_use: named.is_in_use,
            acknowledged: BTreeMap::new(),
            lag_seqnos: 0,
            lost_partitions: Vec::new(),
        };
        for (&partition, place) in &named.places {
            let (seqno, reader) = (place.position.seqno(), place.position.reader_state());
            info.acknowledged.insert(partition, seqno);
            let lag = table.head(partition).high().0.saturating_sub(seqno.0);
            info.lag_seqnos = info.lag_seqnos.saturating_add(lag);
            let (epoch, bound) = table.rollback_for(partition, &reader);
            let must_resume = !named.is_in_use && seqno > Seqno::ZERO;
            let is_lost = (bound.is_some() && !epoch.may_yet_reach(&reader))
                || epoch.purged() > place.may_purge_through()
                || (must_resume && epoch.purged() > place.resumes_if_purged_through())
                || place.owes_rollback
                || place.predates(reset_at(table, partition))
                || named.is_given_up(partition);
            info.lost_partitions.extend(is_lost.then_some(partition));
        }
        info
    };
    existing.map(info).collect()
}

/// Removes a name from the active partitions, and blocks until that is durable.
pub(crate) fn remove(
    table: &PartitionTable,
    store: &dyn Store,
    name: &str,
) -> Result<Saving, SubscriberError> {
    check_name(name)?;
    let mut state = table.subscribers.state.lock();
    // A name whose drop could not be saved has only its record.
    let named = state.names.get(name);
    let named = named.ok_or_else(|| SubscriberError::Unknown(name.to_owned()))?;
    if named.is_in_use {
        return Err(SubscriberError::InUse(name.to_owned()));
    }
    let (mut active, mut elsewhere) = (Vec::new(), None);
    for &partition in named.places.keys() {
        match check_active(table, partition) {
            Ok(()) => active.push(partition),
            Err(cause @ Unavailable::NotActive { .. }) => elsewhere = elsewhere.or(Some(cause)),
            Err(cause) => return Err(cause.into()),
        }
    }
    (active.iter()).try_for_each(|&partition| state.check_replicas(table, partition))?;
    let mut confirmations = Vec::new();
    for partition in active {
        state.set(name, partition, None);
        state.ask_replicas(partition, &mut confirmations);
    }
    drop(state);
    save(table, store)?;
    match elsewhere {
        None => Ok(Saving::new(confirmations, SubscriberError::Unconfirmed)),
        Some(cause) => Err(SubscriberError::Elsewhere(cause)),
    }
}
