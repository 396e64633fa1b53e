//! How places pass from copy to copy. A producer *watches* each partition that it streams to one of
//! our own replicas, and sends all of that partition's places whenever some have changed. The replica
//! takes them in place of its own, so it drops any name that its source has dropped.
//!
//! The replica answers a message once it has saved that, and all the changes that came before it. So a
//! reader that waits for a majority has the producer send one behind the changes that it wants.

use super::majority::notify_readers;
use super::saving::SaveResult;
use super::{NamedPlaces, SubscriberError, SubscriberState, Subscribers};
use crate::change::{PartitionId, Seqno};
use crate::durability::NamesVersion;
use crate::partition::listeners::Listener;
use crate::partition::roles::StateChange;
use crate::partition::table::PartitionTable;
use crate::ready::{OneshotReceiver, OneshotSender, oneshot};
use crate::sync::Arc;

/// Tells `drop_subscriber` that one replica has saved one partition without the name.
type Confirmation = OneshotSender<SaveResult>;

/// How much a replica has been sent, or has saved.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReplicaProgress {
    pub(crate) version: NamesVersion,
    /// The end of the last whole snapshot.
    pub(crate) through: Seqno,
}

/// A message that awaits the replica's answer.
#[derive(Debug)]
pub(crate) struct PlacesMessage {
    /// The places to send, unless the replica can keep those that it has.
    pub(crate) places: Option<NamedPlaces>,
    progress: ReplicaProgress,
    drops: Vec<Confirmation>,
}

/// One replica's stream of one partition.
#[derive(Debug)]
pub(super) struct ReplicaWatcher {
    pub(super) replica: String,
    /// The newest branch of the history that the stream has.
    pub(super) branch: u64,
    /// Its producer's listener, which also identifies it.
    listener: Arc<Listener>,
    /// Whether the places have changed since the producer took them.
    pub(super) is_behind: bool,
    /// Whether a save has begun since they changed. They are sent only then, so that many
    /// acknowledgements share one message.
    is_due: bool,
    /// The version of the last places that the producer took.
    sent_version: NamesVersion,
    saved: Option<ReplicaProgress>,
    confirmations: Vec<Confirmation>,
}

impl ReplicaWatcher {
    pub(super) fn has_saved(&self, version: NamesVersion, through: Seqno) -> bool {
        (self.saved).is_some_and(|saved| saved.version >= version && saved.through >= through)
    }
}

impl SubscriberState {
    pub(super) fn places_in(&self, partition: PartitionId) -> NamedPlaces {
        let names = self.names.iter();
        names
            .filter_map(|(name, named)| Some((name.clone(), named.places.get(&partition)?.clone())))
            .collect()
    }

    pub(super) fn watching_listeners(&self, partition: PartitionId) -> Vec<Arc<Listener>> {
        let watchers = self.watchers.get(&partition).into_iter().flatten();
        watchers.map(|it| Arc::clone(&it.listener)).collect()
    }

    fn watcher(
        &mut self,
        partition: PartitionId,
        listener: &Arc<Listener>,
    ) -> Option<&mut ReplicaWatcher> {
        let mut watchers = self.watchers.get_mut(&partition)?.iter_mut();
        watchers.find(|watcher| Arc::ptr_eq(&watcher.listener, listener))
    }

    /// Fails if a replica of the partition's topology could not be told of a drop.
    pub(super) fn check_replicas(
        &self,
        table: &PartitionTable,
        partition: PartitionId,
    ) -> Result<(), SubscriberError> {
        let topology = (table.replication(partition).lock().membership.topology).clone();
        let watchers = self.watchers.get(&partition).map_or(&[][..], Vec::as_slice);
        let mut replicas = topology.iter().flat_map(|topology| topology.replicas());
        match replicas.find(|&name| !watchers.iter().any(|watcher| watcher.replica == name)) {
            Some(name) => Err(SubscriberError::ReplicaAbsent(name.to_owned())),
            None => Ok(()),
        }
    }

    /// Has each replica confirm the next places that it is sent.
    pub(super) fn ask_replicas(
        &mut self,
        partition: PartitionId,
        receivers: &mut Vec<OneshotReceiver<SaveResult>>,
    ) {
        for watcher in self.watchers.get_mut(&partition).into_iter().flatten() {
            let (sender, receiver) = oneshot();
            watcher.confirmations.push(sender);
            receivers.push(receiver);
        }
    }
}

impl Subscribers {
    /// Returns the places in `partition`. From now on `listener` is notified when they have changed.
    pub(crate) fn watch(
        &self,
        partition: PartitionId,
        replica: &str,
        (branch, sent_version): (u64, NamesVersion),
        listener: &Arc<Listener>,
    ) -> NamedPlaces {
        let mut state = self.state.lock();
        let watchers = state.watchers.entry(partition).or_default();
        watchers.push(ReplicaWatcher {
            replica: replica.to_owned(),
            listener: Arc::clone(listener),
            branch,
            is_behind: false,
            is_due: false,
            sent_version,
            saved: None,
            confirmations: Vec::new(),
        });
        state.places_in(partition)
    }

    /// Undoes [`watch`](Self::watch). A drop that waits for the replica then fails.
    pub(crate) fn unwatch(&self, partition: PartitionId, listener: &Arc<Listener>) {
        let mut state = self.state.lock();
        let watchers = state.watchers.entry(partition).or_default();
        let own = |watcher: &mut ReplicaWatcher| Arc::ptr_eq(&watcher.listener, listener);
        let removed = Vec::from_iter(watchers.extract_if(.., own));
        let readers = state.waiting_listeners(partition);
        drop((state, removed));
        notify_readers(readers, partition);
    }

    /// Returns the next message for a replica that has been `sent` so much, if one is due. Also returns
    /// whether a reader waits for later changes. With `is_urgent`, changed places wait for no save.
    pub(crate) fn next_message(
        &self,
        partition: PartitionId,
        listener: &Arc<Listener>,
        sent: ReplicaProgress,
        is_urgent: bool,
    ) -> (Option<PlacesMessage>, bool) {
        let mut state = self.state.lock();
        let wanted = Vec::from_iter(state.waiters(partition).map(|waiter| waiter.through));
        let Some(own) = state.watcher(partition, listener) else {
            return (None, false);
        };
        let has_places =
            (own.is_behind && (own.is_due || is_urgent)) || own.sent_version != sent.version;
        let would_help =
            |&through: &Seqno| through <= sent.through && !own.has_saved(sent.version, through);
        let is_awaited = wanted.iter().any(|&through| through > sent.through);
        if !has_places && !wanted.iter().any(would_help) {
            return (None, is_awaited);
        }
        let mut drops = Vec::new();
        if has_places {
            (own.is_behind, own.is_due, own.sent_version) = (false, false, sent.version);
            drops = std::mem::take(&mut own.confirmations);
        }
        let message = PlacesMessage {
            places: has_places.then(|| state.places_in(partition)),
            progress: sent,
            drops,
        };
        (Some(message), is_awaited)
    }

    /// Records the replica's answer. One that could not save the places still counts for a reader, since
    /// it has saved that it lacks their version.
    pub(crate) fn note_answer(
        &self,
        partition: PartitionId,
        listener: &Arc<Listener>,
        message: PlacesMessage,
        has_saved_places: bool,
    ) {
        let mut state = self.state.lock();
        if let Some(own) = state.watcher(partition, listener) {
            own.saved = Some(message.progress);
        }
        let readers = state.waiting_listeners(partition);
        drop(state);
        notify_readers(readers, partition);
        for confirmation in message.drops.into_iter().filter(|_| has_saved_places) {
            confirmation.send(Ok(()));
        }
    }

    pub(super) fn notify_replicas(&self) {
        let mut behind = Vec::new();
        for (&partition, watchers) in &mut self.state.lock().watchers {
            for watcher in watchers.iter_mut().filter(|watcher| watcher.is_behind) {
                watcher.is_due = true;
                behind.push((partition, Arc::clone(&watcher.listener)));
            }
        }
        for (partition, listener) in behind {
            // WAKE: the producer must send the places. Models: `subscriber_vs_producer`.
            listener.ready.notify(partition);
        }
    }

    /// Whether the last save has failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    /// Gives a replica its source's places, and returns whether it had room for all. The caller must
    /// then [save](super::save) them.
    pub(crate) fn replace(&self, partition: PartitionId, places: NamedPlaces) -> bool {
        let (mut state, mut has_all) = (self.state.lock(), true);
        for name in state.places_in(partition).keys() {
            if !places.contains_key(name) {
                state.set(name, partition, None);
            }
        }
        for (name, place) in places {
            if state.get_or_add(&name).is_none() {
                tracing::error!(?name, "there is no room for a source's subscriber");
                has_all = false;
            }
            state.set(&name, partition, Some(place));
        }
        has_all
    }

    /// Whether a replica has anything to do for the `places` that start a stream.
    pub(crate) fn would_replace(&self, partition: PartitionId, places: &NamedPlaces) -> bool {
        !places.is_empty() || !self.state.lock().places_in(partition).is_empty()
    }
}

/// Returns the change that a replica saves once it has tried to save its source's places of `version`.
pub(crate) fn take_from_source(version: NamesVersion, is_saved: bool) -> StateChange {
    Box::new(move |copy, _| {
        let names = &mut copy.membership.names;
        match is_saved {
            true => names.hold(version),
            false => names.needed = names.needed.max(version),
        }
        Ok(())
    })
}
