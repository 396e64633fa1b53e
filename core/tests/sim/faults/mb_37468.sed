# A backfill that completes assumes that its stream is ready already, and does not notify it.
# File: backfill/scan.rs
/fn complete_backfill/,/^    }/ s/self.request.listener.ready.notify(self.partition());/if !MUTATED(mb_37468) { & }/
