# A move does not take along the acknowledgements that have yet to be saved.
# Rare, names_left_by_move: it takes an acknowledgement between the start of the stream and the fence.
# File: dcp/producer/takeover.rs
s/self\.send_subscribers(partition);/if !MUTATED(names_left_by_move) { & }/
