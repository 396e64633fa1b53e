# `items_ready` stays set until the stream is found empty, so a notification in between is lost.
# Only the order of the steps is wrong: the pop still swaps the flag, and "complete" is never read stale.
# Files: backfill/scan.rs ready/set.rs subscription/stream_set.rs
# Models: backfill_race_bounded backfill_race_endless parked_bounded_stream_ends
s/^    queue: ArrayQueue<PartitionId>,$/& popped: crate::sync::Mutex<Vec<PartitionId>>,/
s/^ *queue: ArrayQueue::new(.*,$/& popped: Default::default(),/
s/^impl ReadySet {$/& pub(crate) fn clear_popped(\&self) { let ids = std::mem::take(\&mut *self.popped.lock()); for id in ids { self.flags[usize::from(id)].clear(); } }/
s/^ *self.flags\[usize::from(partition)\].clear();$/if MUTATED { let _ = self.flags[usize::from(partition)].raise(); self.popped.lock().push(partition); } else { & }/
s/^ *return match self.open {$/if MUTATED { self.shared.listener.ready.clear_popped(); } &/
s/let complete = \(self.scan.complete.load(.*)\);$/let complete = if MUTATED { self.scan.complete.fetch_or(false, Acquire) } else { \1 };/
s/^ *self.complete.store(true, .*;$/if MUTATED { self.complete.swap(true, Release); } else { & };/
