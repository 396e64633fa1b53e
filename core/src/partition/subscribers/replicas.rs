//! How places pass from copy to copy. A producer *watches* each partition that it streams to one of
//! our own replicas, and sends all of that partition's places whenever some have changed. The replica
//! takes them in place of its own, so a name that its source has dropped goes there too.

use super::saving::SaveResult;
use super::{NamedPlaces, SubscriberError, SubscriberState, Subscribers};
use crate::change::PartitionId;
use crate::partition::listeners::Listener;
use crate::partition::table::PartitionTable;
use crate::ready::{OneshotReceiver, OneshotSender, oneshot};
use crate::sync::Arc;

/// Tells a drop that one replica has saved one partition without the name.
pub(crate) type Confirmation = OneshotSender<SaveResult>;

/// One replica's stream of one partition.
#[derive(Debug)]
pub(super) struct ReplicaWatcher {
    replica: String,
    /// Its producer's listener, which also identifies it.
    listener: Arc<Listener>,
    /// Whether the places have changed since the producer took them.
    pub(super) is_behind: bool,
    confirmations: Vec<Confirmation>,
}

impl SubscriberState {
    pub(super) fn places_in(&self, partition: PartitionId) -> NamedPlaces {
        let names = self.names.iter();
        names
            .filter_map(|(name, named)| Some((name.clone(), named.places.get(&partition)?.clone())))
            .collect()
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
        listener: &Arc<Listener>,
    ) -> NamedPlaces {
        let mut state = self.state.lock();
        let watchers = state.watchers.entry(partition).or_default();
        watchers.push(ReplicaWatcher {
            replica: replica.to_owned(),
            listener: Arc::clone(listener),
            is_behind: false,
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
        drop((state, removed));
    }

    /// Returns the places in `partition` if the watcher lacks them, and who waits for its replica.
    pub(crate) fn take_changed(
        &self,
        partition: PartitionId,
        listener: &Arc<Listener>,
    ) -> Option<(NamedPlaces, Vec<Confirmation>)> {
        let mut state = self.state.lock();
        let mut watchers = state.watchers.get_mut(&partition)?.iter_mut();
        let own = watchers.find(|it| it.is_behind && Arc::ptr_eq(&it.listener, listener))?;
        own.is_behind = false;
        let confirmations = std::mem::take(&mut own.confirmations);
        Some((state.places_in(partition), confirmations))
    }

    pub(super) fn notify_replicas(&self) {
        let mut behind = Vec::new();
        for (&partition, watchers) in &self.state.lock().watchers {
            let watchers = watchers.iter().filter(|watcher| watcher.is_behind);
            behind.extend(watchers.map(|watcher| (partition, Arc::clone(&watcher.listener))));
        }
        for (partition, listener) in behind {
            // WAKE: the producer must send the places. Models: `subscriber_vs_producer`.
            listener.ready.notify(partition);
        }
    }

    pub(crate) fn has_places_in(&self, partition: PartitionId) -> bool {
        let state = self.state.lock();
        (state.names.values()).any(|named| named.places.contains_key(&partition))
    }

    /// Whether the last save has failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    /// Gives a replica its source's places. The caller must then [save](super::save) them.
    pub(crate) fn replace(&self, partition: PartitionId, places: NamedPlaces) {
        let mut state = self.state.lock();
        for name in state.places_in(partition).keys() {
            if !places.contains_key(name) {
                state.set(name, partition, None);
            }
        }
        for (name, place) in places {
            match state.get_or_add(&name) {
                Some(_) => _ = state.set(&name, partition, Some(place)),
                None => tracing::error!(?name, "there is no room for a source's subscriber"),
            }
        }
    }
}
