# A close does not tell the writers of synchronous writes.
# File: partition/replication.rs
/fn close_replication/ s/$/ if MUTATED(close_forgets_writers) { return; }/
