//! Counts the rare paths that the soak's threads reach. The test fails if it misses any, so that it
//! cannot pass without exercising them.

use std::fmt;
use std::sync::atomic::AtomicU64;
// Anything stronger would order the threads, and hide their races from ThreadSanitizer.
use std::sync::atomic::Ordering::Relaxed;

macro_rules! paths {
    ($($(#[$doc:meta])* $path:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum RarePath {
            $($(#[$doc])* $path,)*
        }

        const ALL: &[RarePath] = &[$(RarePath::$path,)*];
    };
}

paths! {
    Transaction,
    Hole,
    Recovery,
    Subscription,
    /// A consistent point was checked against its summaries.
    ConsistentPoint,
    BatchFromMemory,
    /// A record larger than a segment was read from memory.
    LargeRecord,
    /// A stream that was reading from memory went back to the store.
    FallBack,
    Rollback,
    StallInSnapshot,
    /// A subscriber held more from memory than it may pin.
    SubscriptionPinLimit,
    /// Half of the budget was pinned.
    EnginePinLimit,
    BatchOnAnotherThread,
    ReplicaConnection,
    ReplicaRollback,
}

#[derive(Default)]
pub struct Paths([AtomicU64; ALL.len()]);

impl Paths {
    pub fn hit(&self, path: RarePath) {
        self.add(path, 1);
    }

    pub fn add(&self, path: RarePath, times: u64) {
        self.0[path as usize].fetch_add(times, Relaxed);
    }

    pub fn missed(&self) -> Vec<RarePath> {
        Vec::from_iter(ALL.iter().copied().filter(|&path| self.count(path) == 0))
    }

    fn count(&self, path: RarePath) -> u64 {
        self.0[path as usize].load(Relaxed)
    }
}

impl fmt::Display for Paths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ALL.iter()
            .try_for_each(|&path| writeln!(f, "{:>12} {path:?}", self.count(path)))
    }
}
