//! A host with a [`Store`] of its own, as the races drive it.

use std::rc::Rc;

use super::{HostOpener, OpenHost, PARTITION};
use crate::change::{Change, Seqno};
use crate::engine::Engine;
use crate::partition::{Durability, Partition};
use crate::store_api::{BoxError, Store};
use crate::sync::Arc;

/// A host that implements [`Store`], and calls `begin` and `publish` itself.
///
/// Each schedule has a new, empty one, which several of loom's threads call at once. Any method may
/// block on loom's locks. Only partition 0 is used.
#[allow(clippy::missing_errors_doc, reason = "any error fails the check")]
pub trait StoreHost: 'static {
    /// Returns the store, which is the same one at every call.
    fn store(&self) -> Arc<dyn Store>;

    /// Runs the real commit path for one put: lock, `begin`, stage, commit and `publish`. A host
    /// that offers no choice of durability may ignore `durability`.
    fn commit(
        &self,
        partition: &Partition,
        key: &[u8],
        value: &[u8],
        durability: Durability,
    ) -> Result<(), BoxError>;

    /// Runs the real path that makes buffered commits durable: `sync_point`, the sync and
    /// `mark_durable`. A host that syncs every commit has nothing to do.
    fn sync(&self, partition: &Partition) -> Result<(), BoxError>;

    /// The last seqno that a crash now would keep. That is the store's high seqno when its last
    /// finished sync *began*. A store with nothing to sync returns [`Seqno::MAX`].
    fn synced_seqno(&self) -> Seqno;
}

struct OpenStoreHost<H> {
    host: Rc<H>,
    engine: Engine,
    partition: Partition,
}

pub(super) fn opener(host: impl StoreHost) -> HostOpener {
    let host = Rc::new(host);
    Box::new(move |config| {
        let (engine, background) = Engine::open_unthreaded(host.store(), config)?;
        let open = OpenStoreHost {
            host: Rc::clone(&host),
            partition: engine.partition(PARTITION)?,
            engine,
        };
        Ok((Box::new(open), background))
    })
}

impl<H: StoreHost> OpenHost for OpenStoreHost<H> {
    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn commit(&self, key: &[u8], value: &[u8], durability: Durability) -> Result<(), BoxError> {
        self.host.commit(&self.partition, key, value, durability)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.host.sync(&self.partition)
    }

    fn is_durable(&self, change: &Change<'_>) -> bool {
        change.seqno() <= self.host.synced_seqno()
    }
}
