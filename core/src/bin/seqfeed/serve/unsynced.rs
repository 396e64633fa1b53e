//! The keys that have a plain write queued, or committed and not yet synced. `host` adds them, and
//! `commit` removes them.
//!
//! Any other key has the same value in the store's newest snapshot as it will have once the queue
//! is empty, and no plain write that a crash could undo. So its read need not wait in the queue.

use std::collections::HashMap;
use std::collections::hash_map::Entry::Occupied;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

use seqfeed::net::Key;

/// If two keys share a hash, a read only waits when it need not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyHash(u64);

#[derive(Default)]
pub struct UnsyncedKeys {
    hasher: RandomState,
    /// How many writes each key has. It is bounded, since each write is in the queue or in the
    /// group that is being committed. It is in shards, so that a thread which is descheduled with a
    /// lock held stops few reads.
    writes: [Mutex<HashMap<KeyHash, u32>>; 32],
}

impl UnsyncedKeys {
    /// Call this before the write is queued, and [`remove`](Self::remove) its result afterwards.
    pub fn add(&self, key: &Key) -> KeyHash {
        let hash = self.hash(key);
        *self.lock(hash).entry(hash).or_default() += 1;
        hash
    }

    /// Call this once the write is synced or refused, or the node has failed.
    pub fn remove(&self, hash: KeyHash) {
        if let Occupied(mut writes) = self.lock(hash).entry(hash) {
            *writes.get_mut() -= 1;
            if *writes.get() == 0 {
                writes.remove();
            }
        }
    }

    /// Runs `work` unless `key` has a write. None can be added meanwhile, so `work` must be brief.
    pub fn unless_listed<T>(&self, key: &Key, work: impl FnOnce() -> T) -> Option<T> {
        let hash = self.hash(key);
        let writes = self.lock(hash);
        (!writes.contains_key(&hash)).then(work)
    }

    fn hash(&self, key: &Key) -> KeyHash {
        KeyHash(self.hasher.hash_one(key))
    }

    fn lock(&self, hash: KeyHash) -> MutexGuard<'_, HashMap<KeyHash, u32>> {
        let shard = &self.writes[hash.0 as usize % self.writes.len()];
        shard.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
