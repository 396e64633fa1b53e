//! A partition's collections.

use std::collections::BTreeMap;

use crate::change::{CollectionChange, Kind, OwnedEntry, Seqno};
use crate::sync::Arc;

/// Dropped ones count, since a late reader must still hear of them.
pub(crate) const MAX_COLLECTIONS: usize = 4096;
pub(crate) const MAX_COLLECTION_NAME_BYTES: usize = 251;

/// Each collection's last event.
#[derive(Clone, Debug, Default)]
pub(crate) struct Manifest(BTreeMap<u32, Arc<OwnedEntry>>);

impl Manifest {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn events(&self) -> impl Iterator<Item = &Arc<OwnedEntry>> {
        self.0.values()
    }

    pub(crate) fn last_change(&self, id: u32) -> Option<CollectionChange<'_>> {
        self.0.get(&id)?.entry().collection_change()
    }

    pub(crate) fn is_live(&self, id: u32) -> bool {
        matches!(self.last_change(id), Some(CollectionChange::Created { .. }))
    }

    pub(crate) fn dropped_at(&self, id: u32) -> Option<Seqno> {
        let event = self.0.get(&id)?;
        matches!(event.kind(), Kind::Dropped(_)).then(|| event.seqno())
    }

    /// The id and name of each collection that has been created, and not dropped.
    pub(crate) fn live(&self) -> impl Iterator<Item = (u32, &str)> {
        self.events()
            .filter_map(|event| match event.entry().collection_change()? {
                CollectionChange::Created { id, name } => Some((id, name)),
                CollectionChange::Dropped { .. } => None,
            })
    }

    /// Rises with each event.
    pub(crate) fn uid(&self) -> u64 {
        let uid = |event: &Arc<OwnedEntry>| match event.kind() {
            Kind::Created(uid) | Kind::Dropped(uid) => uid,
            _ => 0,
        };
        self.events().map(uid).max().unwrap_or(0)
    }

    pub(crate) fn has_room_for(&self, id: u32) -> bool {
        self.0.len() < MAX_COLLECTIONS || self.0.contains_key(&id)
    }

    /// Returns the event that it replaces.
    pub(super) fn insert(&mut self, event: Arc<OwnedEntry>) -> Option<Arc<OwnedEntry>> {
        self.0.insert(event.entry().collection(), event)
    }
}
