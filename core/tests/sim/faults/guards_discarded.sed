# A rollback does not hand its changes to the host.
# File: partition/discarded.rs
s/let handler = self.on_discard.lock().clone()/&.filter(|_| !MUTATED(discards_unsaved))/
