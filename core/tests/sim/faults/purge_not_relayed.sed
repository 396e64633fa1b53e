# A purge between two views with the same end is kept from the replica.
# Rare: a quick batch of seeds does not reach it.
# File: dcp/producer/snapshots.rs
s/|| has_purged_more)/|| (has_purged_more \&\& !MUTATED))/
