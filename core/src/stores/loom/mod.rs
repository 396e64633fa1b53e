//! Races a host's commit path against a backfill, a reader, a sync and other writers, under
//! [loom](https://docs.rs/loom). It exists only with `RUSTFLAGS="--cfg seqfeed_loom"`, which also
//! puts loom behind all of the engine's atomics and locks.
//!
//! Implement [`StoreHost`] or [`MapHost`], and give it to a [`RaceCheck`]. The manual's `loom.md` has
//! an example of each, and says what is and is not checked.

// Each module uses only those before it.
#[cfg_attr(not(feature = "internals"), allow(unreachable_pub))]
mod race;

mod failure;

mod map_host;
mod store_host;

mod races;

mod check;

pub use check::RaceCheck;
pub use failure::{CommitRule, RaceFailure};
pub use map_host::MapHost;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub use race::{Race, RaceExplorer};
pub use store_host::StoreHost;

/// Loom's locks and atomics, in the version that the engine is built on.
pub use loom::sync;

use crate::change::{Change, PartitionId};
use crate::engine::{Background, Config, Engine};
use crate::partition::Durability;
use crate::store_api::BoxError;

/// The one partition that the races use.
const PARTITION: PartitionId = 0;

/// Lets loom run other threads here, and then records `what` as the calling thread's next step.
///
/// Call it before each operation that loom cannot see, such as a commit to a real database. Hold no
/// lock of `std`'s across it. Outside a [`RaceCheck`] it does nothing.
pub fn step(what: &str) {
    crate::sync::switch_point();
    crate::sync::note(|| what);
}

/// Either kind of host, with an engine open on it.
trait OpenHost {
    fn engine(&self) -> &Engine;

    fn commit(&self, key: &[u8], value: &[u8], durability: Durability) -> Result<(), BoxError>;

    fn sync(&self) -> Result<(), BoxError>;

    /// Whether a crash now would keep `change`.
    fn is_durable(&self, change: &Change<'_>) -> bool;

    /// Leaves the storage ready for the next schedule.
    fn clean_up(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

/// Opens an engine on one schedule's host. Each call finds what the engine before it has left.
type HostOpener = Box<dyn Fn(Config) -> Result<(Box<dyn OpenHost>, Background), BoxError>>;
