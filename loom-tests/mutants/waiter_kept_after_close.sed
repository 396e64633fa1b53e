# A prepare does not check for the close before it leaves its writer on the board.
# Files: partition/session.rs
# Models: prepare_vs_close
s/take_if(|_| !table.is_closed());$/take_if(|_| MUTATED || !table.is_closed());/
