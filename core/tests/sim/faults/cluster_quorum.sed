# Step 4: a crashed active copy is believed. Here every crashed copy is believed, since it has synced
# what it acknowledged. So the fault is that the active copy counts itself before it has synced.
# File: durability/quorum.rs
s/open.prepare.seqno() > durable/& \&\& !(is_active \&\& MUTATED(crashed_active_is_believed))/
