//! The facade through which the crate uses atomics, cells, queues, arc-swap, threads and parking.
//!
//! `cfg(seqfeed_loom)` puts loom behind the facade, so that the models in `loom-tests`, and a host's
//! check with `stores::loom`, run the code that ships.
//!
//! `loom-tests/mutants.sh` reads two kinds of comment. An `ORDERING:` comment stands before
//! every ordering stronger than `Relaxed`, and a `WAKE:` comment before every notification. Each
//! names the models that fail without it.

#[cfg(seqfeed_loom)]
mod model;
#[cfg(not(seqfeed_loom))]
mod native;
mod parker;
#[cfg(seqfeed_loom)]
pub(crate) mod schedule;

#[cfg(seqfeed_loom)]
pub(crate) use model::*;
#[cfg(not(seqfeed_loom))]
pub(crate) use native::*;
pub(crate) use parker::Parker;

pub(crate) use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
pub(crate) use std::sync::{Arc, OnceLock};
// These are for code that no model runs. Loom has no scoped threads and no timed park.
#[cfg_attr(seqfeed_loom, allow(unused_imports))]
pub(crate) use std::thread;

use std::sync::PoisonError;

/// A number that orders no other memory: a statistic, a quota, a guess or a source of ids.
///
/// Loom does not see it, so it can neither hide a race nor multiply the schedules.
#[derive(Debug, Default)]
pub(crate) struct Counter(std::sync::atomic::AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Returns the value before the addition.
    pub(crate) fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed)
    }

    pub(crate) fn sub(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    /// Adds `amount` unless the sum would exceed `limit`.
    #[must_use]
    pub(crate) fn add_within(&self, amount: u64, limit: u64) -> bool {
        let sum = |value: u64| value.checked_add(amount).filter(|&sum| sum <= limit);
        self.0.fetch_update(Relaxed, Relaxed, sum).is_ok()
    }
}

/// A mutex for stores and for the engine's own writes. Neither a host's transaction nor the read
/// of a batch takes one.
///
/// The mutex ignores poisoning, because a host's panic in mid-transaction is an ordinary abort.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(PoisonMutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(PoisonMutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
