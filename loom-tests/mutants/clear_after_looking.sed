# `items_ready` stays set until the stream is found empty, so a notification in between is lost.
# The pop still swaps the flag, so that only the order of the steps is wrong, and no load is stale.
# Files: ready/set.rs subscription/stream_set.rs
# Models: backfill_race_bounded backfill_race_endless parked_bounded_stream_ends
s/^    queue: ArrayQueue<PartitionId>,$/& popped: crate::sync::Mutex<Vec<PartitionId>>,/
s/^ *queue: ArrayQueue::new(.*,$/& popped: Default::default(),/
s/^impl ReadySet {$/& pub(crate) fn clear_popped(\&self) { let ids = std::mem::take(\&mut *self.popped.lock()); for id in ids { self.flags[usize::from(id)].clear(); } }/
s/^ *self.flags\[usize::from(partition)\].clear();$/if MUTATED { let _ = self.flags[usize::from(partition)].raise(); self.popped.lock().push(partition); } else { & }/
s/^ *return match self.open {$/if MUTATED { self.shared.listener.ready.clear_popped(); } &/
