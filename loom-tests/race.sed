# Has the engine note each step of the wake-up protocol, for the schedule that race.sh prints. A note
# follows its operation with no switch of threads between them, and adds no schedules.
# Files: backfill/scan.rs ready/set.rs ready/waker_slot.rs
s/^ *self.replies.push(.*;$/& NOTE("sends a chunk");/
s/self.complete.store(true, .*;$/& NOTE("completes the backfill");/
s/^ *let complete = .*self.scan.complete.load(.*;$/& NOTE(if complete { "finds the backfill complete" } else { "finds the backfill not complete" });/
s/^ *let (reply, _refunded) = .*;$/& NOTE("takes the chunk");/
s/if \(self.flags.*raise() == Raised::MustQueue\) {$/let was_clear = \1; NOTE(if was_clear { "sets `items_ready`, and queues the stream" } else { "finds `items_ready` set, and wakes no one" }); if was_clear {/
s/^ *let partition = self.queue.pop()?;$/& NOTE("takes the stream from the ready queue");/
s/self.flags\[usize::from([a-z]*)\].clear();/& NOTE("clears `items_ready`");/
s/^ *parker.park(deadline);$/NOTE("parks"); &/
