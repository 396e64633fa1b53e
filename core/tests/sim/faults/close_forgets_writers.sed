# A close does not interrupt the waiters of synchronous writes.
# File: partition/replication.rs
/fn close(/ s/$/ if MUTATED(close_forgets_writers) { return; }/
