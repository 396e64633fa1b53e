//! Handing the host the changes that a rollback is about to discard.

use std::fmt;

use super::table::PartitionTable;
use crate::change::{Change, OwnedEntry, PartitionId, Seqno};
use crate::cluster::{Origin, Report, RoleError};
use crate::engine_records::EngineRecords;
use crate::log::record;
use crate::store_api::{BoxError, Chunk, Guarded, Store, StoreError, View, guard};
use crate::sync::Arc;

const CHUNK_BYTES: usize = 256 << 10;

type Callback = dyn Fn(Discarded<'_>) -> Result<(), BoxError> + Send + Sync;

#[derive(Clone)]
pub(super) struct Handler(Arc<Callback>);

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Handler")
    }
}

/// The changes of one partition that its new source lacks, and that a rollback will remove.
///
/// See [`Engine::on_discard`](crate::Engine::on_discard).
pub struct Discarded<'a> {
    partition: PartitionId,
    branch: u64,
    was_active: bool,
    bound: Seqno,
    view: &'a mut dyn View,
    /// The open prepares, in order.
    prepares: Vec<Arc<OwnedEntry>>,
    engine_records: &'a EngineRecords,
}

impl Discarded<'_> {
    /// The partition.
    pub fn partition(&self) -> PartitionId {
        self.partition
    }

    /// The uuid of the branch that the last of the changes was written on.
    pub fn branch(&self) -> u64 {
        self.branch
    }

    /// The last seqno that the source has too. All the changes are above it.
    pub fn bound(&self) -> Seqno {
        self.bound
    }

    /// The partition's high seqno before the rollback.
    pub fn high_seqno(&self) -> Seqno {
        self.view.high_seqno()
    }

    /// Whether this copy took the writes itself. Otherwise it had replicated them.
    pub fn was_active(&self) -> bool {
        self.was_active
    }

    /// The id and name of each collection. The source may have given one of these ids to another.
    pub fn collections(&self) -> impl Iterator<Item = (u32, &str)> {
        self.engine_records.manifest().live()
    }

    /// Shows `visit` the newest change of each key, in seqno order. Among them are synchronous
    /// writes that were prepared and never resolved. Blocks on the store.
    ///
    /// # Errors
    ///
    /// If the store fails, or `visit` does.
    pub fn for_each(
        mut self,
        mut visit: impl FnMut(Change<'_>) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let mut after = self.bound;
        while after < self.high_seqno() {
            let records;
            (records, after) = self.read(after)?;
            record::RecordReader(&records).try_for_each(|entry| visit(entry.change))?;
        }
        Ok(())
    }

    /// One chunk's records, and the seqno through which they cover the view.
    fn read(&mut self, after: Seqno) -> Result<(Vec<u8>, Seqno), BoxError> {
        let mut chunk = Chunk::new(after, self.high_seqno(), CHUNK_BYTES, &self.prepares);
        let scanned = self.view.scan(after, &mut chunk)?;
        Ok(chunk.finish(scanned)?)
    }
}

impl fmt::Debug for Discarded<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Discarded")
            .field("partition", &self.partition)
            .field("bound", &self.bound)
            .finish_non_exhaustive()
    }
}

impl PartitionTable {
    pub(crate) fn set_on_discard(
        &self,
        handler: impl Fn(Discarded<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) {
        let earlier = self.on_discard.lock().replace(Handler(Arc::new(handler)));
        drop(earlier);
    }

    #[cfg(feature = "net")]
    pub(crate) fn has_discard_handler(&self) -> bool {
        self.on_discard.lock().is_some()
    }

    /// Gives the host's handler what `copy` holds above `bound`, if that is anything. The caller
    /// must hold a session.
    pub(super) fn hand_over_discarded(
        &self,
        store: &dyn Store,
        (partition, copy): (PartitionId, &Report),
        engine_records: &EngineRecords,
        bound: Seqno,
    ) -> Result<(), RoleError> {
        let handler = self.on_discard.lock().clone();
        let Some(Handler(handler)) = handler.filter(|_| copy.is_partial || copy.high > bound)
        else {
            return Ok(());
        };
        let handed = guard(|| {
            let mut view = Guarded::new(store.view(partition)?);
            let mut discarded = Discarded {
                partition,
                branch: copy.state.failover.oldest_uuid_with(view.high_seqno()),
                was_active: copy.state.origin == Origin::Own,
                bound,
                view: &mut *view,
                prepares: engine_records.prepares().cloned().collect(),
                engine_records,
            };
            match bound >= discarded.high_seqno() || discarded.read(bound)?.0.is_empty() {
                true => Ok(()),
                false => handler(discarded),
            }
        });
        handed.map_err(|cause| match cause {
            StoreError::Failed(cause) => RoleError::NotSaved(cause.to_string()),
            other => RoleError::NotSaved(other.to_string()),
        })
    }
}
