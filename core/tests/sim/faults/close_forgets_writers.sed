# A close does not tell the writers of synchronous writes.
# File: partition/board.rs
/fn close_board/ s/$/ if MUTATED { return; }/
