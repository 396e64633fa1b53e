# Step 4: an emptied copy is chosen, for what it once had.
# File: cluster/compare.rs
s/false => holder.high,/false if MUTATED(emptied_copy_is_chosen) => holder.known_high(),\n&/
