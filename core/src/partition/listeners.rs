//! The readers that listen to each partition, and how writers wake them. Nothing here takes a lock.
//!
//! A reader that has caught up *arms* its listener, which sets a wait flag in the partition's log
//! head. A writer looks at the listeners only if it finds that flag, so a stalled reader costs it
//! nothing. A change to the whole partition wakes every listener, armed or not.

use super::epoch::Visibility;
use crate::change::PartitionId;
use crate::log::{Log, WaitFlags};
use crate::ready::ReadySet;
use crate::sync::{Arc, ArcSwap, AtomicBool, Relaxed};

/// The part of a subscription that writers touch.
#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) ready: ReadySet,
    pub(crate) visibility: Visibility,
    /// One for each partition. The operations on that partition's wait flags order the accesses.
    armed: Box<[AtomicBool]>,
}

impl Listener {
    pub(crate) fn new(partitions: u16, visibility: Visibility) -> Arc<Self> {
        Arc::new(Self {
            ready: ReadySet::new(partitions),
            visibility,
            armed: (0..partitions).map(|_| AtomicBool::new(false)).collect(),
        })
    }
}

#[derive(Debug)]
pub(crate) struct Listeners {
    log: Arc<Log>,
    by_partition: Box<[ArcSwap<Vec<Arc<Listener>>>]>,
}

impl Listeners {
    pub(super) fn new(partitions: u16, log: Arc<Log>) -> Self {
        let lists = (0..partitions).map(|_| ArcSwap::new(Arc::default()));
        let by_partition = lists.collect();
        Self { log, by_partition }
    }

    /// From now on, `listener` is woken by every change of epoch, and by the close.
    pub(crate) fn add(&self, partition: PartitionId, listener: &Arc<Listener>) {
        self.by_partition[usize::from(partition)]
            .rcu(|list| Vec::from_iter(list.iter().chain([listener]).cloned()));
        // WAKE: this writes the same atomic word as `wake_all`. So either that finds the new
        // listener, or the caller sees the change that it announces. Models: `subscribe_vs_create`.
        self.log.head(partition).set_wait_flags(WaitFlags::NONE);
    }

    pub(crate) fn remove(&self, partition: PartitionId, listener: &Arc<Listener>) {
        self.by_partition[usize::from(partition)].rcu(|list| {
            let others = list.iter().filter(|other| !Arc::ptr_eq(other, listener));
            others.cloned().collect::<Vec<_>>()
        });
    }

    /// Asks for a wake-up when more is visible. The caller must look once more afterwards.
    pub(crate) fn arm(&self, partition: PartitionId, listener: &Listener) {
        listener.armed[usize::from(partition)].swap(true, Relaxed);
        let flags = listener.visibility.wait_flags();
        self.log.head(partition).set_wait_flags(flags);
    }

    /// Wakes and disarms the listeners that wait for any of `flags`.
    #[cold]
    pub(super) fn wake_armed(&self, partition: PartitionId, flags: WaitFlags) {
        let flags = self.log.head(partition).take_wait_flags(flags);
        if flags == WaitFlags::NONE {
            return;
        }
        for listener in self.by_partition[usize::from(partition)].load().iter() {
            let armed = &listener.armed[usize::from(partition)];
            if flags.overlaps(listener.visibility.wait_flags()) && armed.load(Relaxed) {
                armed.swap(false, Relaxed);
                // WAKE: the reader had caught up, and may be asleep. Models: `publish_vs_sleep`.
                listener.ready.notify(partition);
            }
        }
    }

    /// Call this after a change of epoch or of membership, and after the close.
    pub(super) fn wake_all(&self, partition: PartitionId) {
        // WAKE: this writes the same atomic word as `add`. Models: `subscribe_vs_create`.
        let _ = self.log.head(partition).take_wait_flags(WaitFlags::NONE);
        for listener in self.by_partition[usize::from(partition)].load().iter() {
            // WAKE: every reader must see the change, armed or not. Models: `subscribe_vs_close`.
            listener.ready.notify(partition);
        }
    }
}
