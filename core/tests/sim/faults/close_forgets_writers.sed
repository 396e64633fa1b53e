# A close does not tell the writers of synchronous writes.
# File: partition/posting.rs
/fn close_board/ s/$/ if MUTATED(close_forgets_writers) { return; }/
