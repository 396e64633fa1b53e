# A backfill that completes takes its stream to be ready already, and tells no one.
# File: backfill/scan.rs
/fn complete_backfill/,/^    }/ s/self.request.listener.ready.notify(self.partition());/if !MUTATED(mb_37468) { & }/
