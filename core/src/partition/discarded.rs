//! The host's discard handler, which a replica calls before a rollback so that the host can save
//! the changes that will be lost. If the handler fails, the rollback does not happen.

use std::fmt;

use crate::change::{Change, OwnedEntry, PartitionId, Seqno};
use crate::cluster::{BranchOrigin, Report, RoleError};
use crate::engine_records::EngineRecords;
use crate::log::record;
use crate::store_api::{BoxError, Chunk, HostBox, Store, StoreError, View, call_host, with_causes};
use crate::sync::{Arc, Mutex};

const CHUNK_BYTES: usize = 256 << 10;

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

    /// Calls `visit` with the newest change of each key, in seqno order. Among them are synchronous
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

    /// Returns one chunk's records, and the seqno through which they cover the view.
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

type DiscardCallback = dyn Fn(Discarded<'_>) -> Result<(), BoxError> + Send + Sync;

/// The host's callback is neither called nor dropped under the mutex.
#[derive(Default)]
pub(crate) struct DiscardHandler(Mutex<Option<Arc<DiscardCallback>>>);

impl DiscardHandler {
    pub(crate) fn set(&self, callback: Arc<DiscardCallback>) {
        let earlier = self.0.lock().replace(callback);
        drop(earlier);
    }

    #[cfg(feature = "net")]
    pub(crate) fn is_set(&self) -> bool {
        self.0.lock().is_some()
    }

    pub(super) fn take(&self) -> Option<Arc<DiscardCallback>> {
        self.0.lock().take()
    }

    /// Calls the handler with the changes that `copy` holds above `bound`, if there are any. The
    /// caller must hold an `EngineWrite`.
    pub(super) fn call(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        copy: &Report,
        engine_records: &EngineRecords,
        bound: Seqno,
    ) -> Result<(), RoleError> {
        let handler = self.0.lock().clone();
        let Some(handler) = handler.filter(|_| copy.is_partial || copy.high > bound) else {
            return Ok(());
        };
        let result = call_host(|| {
            let mut view = HostBox::new(store.view(partition)?);
            let mut discarded = Discarded {
                partition,
                branch: copy.state.failover.oldest_uuid_with(view.high_seqno()),
                was_active: copy.state.origin == BranchOrigin::Own,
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
        result.map_err(|cause| match cause {
            StoreError::Failed(cause) => RoleError::NotSaved(with_causes(&*cause)),
            other => RoleError::NotSaved(other.to_string()),
        })
    }
}

impl fmt::Debug for DiscardHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DiscardHandler")
    }
}
