//! A partition's collections, kept as the last event of each: its creation or its drop.
//!
//! Writes are checked against the manifest, and backfill sends its events to readers.

use std::collections::BTreeMap;

use crate::change::{CollectionChange, EntryKind, OwnedEntry, Seqno};
use crate::sync::Arc;

/// Dropped collections count too, since a late reader must still be sent their drops.
pub(crate) const MAX_COLLECTIONS: usize = 4096;
pub(crate) const MAX_COLLECTION_NAME_BYTES: usize = 251;

#[derive(Clone, Debug, Default)]
pub(crate) struct Manifest {
    /// Each collection's last event.
    events: BTreeMap<u32, Arc<OwnedEntry>>,
    last_drop: Seqno,
    uid: u64,
}

impl Manifest {
    pub(crate) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub(crate) fn events(&self) -> impl Iterator<Item = &Arc<OwnedEntry>> {
        self.events.values()
    }

    pub(crate) fn last_change(&self, id: u32) -> Option<CollectionChange<'_>> {
        self.events.get(&id)?.entry().collection_change()
    }

    pub(crate) fn is_live(&self, id: u32) -> bool {
        matches!(self.last_change(id), Some(CollectionChange::Created { .. }))
    }

    /// Whether the collection is live, or is the default one, which needs no event to exist.
    pub(crate) fn has_collection(&self, id: u32) -> bool {
        id == 0 || self.is_live(id)
    }

    /// Returns `None` if the partition has not heard of the collection.
    pub(crate) fn is_dropped(&self, id: u32) -> Option<bool> {
        Some(matches!(
            self.events.get(&id)?.kind(),
            EntryKind::Dropped(_)
        ))
    }

    pub(crate) fn dropped_at(&self, id: u32) -> Option<Seqno> {
        let event = self.events.get(&id)?;
        matches!(event.kind(), EntryKind::Dropped(_)).then(|| event.seqno())
    }

    /// Returns the drops above `seqno`, in constant time if there is none.
    pub(crate) fn drops_after(&self, seqno: Seqno) -> impl Iterator<Item = &Arc<OwnedEntry>> {
        let events = (self.last_drop > seqno).then(|| self.events());
        (events.into_iter().flatten()).filter(move |event| {
            matches!(event.kind(), EntryKind::Dropped(_)) && event.seqno() > seqno
        })
    }

    /// Returns the id and name of each collection that has been created, and not dropped.
    pub(crate) fn live(&self) -> impl Iterator<Item = (u32, &str)> {
        self.events()
            .filter_map(|event| match event.entry().collection_change()? {
                CollectionChange::Created { id, name } => Some((id, name)),
                CollectionChange::Dropped { .. } => None,
            })
    }

    /// Returns the manifest's version, which rises with each event.
    pub(crate) fn uid(&self) -> u64 {
        self.uid
    }

    /// Returns how many more collections the partition can hear of.
    pub(crate) fn room(&self) -> usize {
        MAX_COLLECTIONS.saturating_sub(self.events.len())
    }

    pub(crate) fn has_room_for(&self, id: u32) -> bool {
        self.room() > 0 || self.events.contains_key(&id)
    }

    /// Returns the collection's previous event, which `event` replaces.
    pub(super) fn insert(&mut self, event: Arc<OwnedEntry>) -> Option<Arc<OwnedEntry>> {
        if matches!(event.kind(), EntryKind::Dropped(_)) {
            self.last_drop = self.last_drop.max(event.seqno());
        }
        if let EntryKind::Created(uid) | EntryKind::Dropped(uid) = event.kind() {
            self.uid = self.uid.max(uid);
        }
        self.events.insert(event.entry().collection(), event)
    }
}
