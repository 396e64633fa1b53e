# A rollback does not hand its changes to the host.
# File: partition/discarded.rs
s/let handler = self.0.lock().clone()/&.filter(|_| !MUTATED(discards_unsaved))/
