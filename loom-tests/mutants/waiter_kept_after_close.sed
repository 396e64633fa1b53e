# A prepare does not check for the close before it leaves its waiter in the quorum.
# Files: partition/engine_write.rs
# Models: prepare_vs_close
s/(!table.is_closed()).then(/(MUTATED || !table.is_closed()).then(/
