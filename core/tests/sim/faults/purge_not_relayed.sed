# A purge between two views with the same end is kept from the replica.
# Rare, purge_not_relayed: a quick batch of seeds does not reach it.
# File: dcp/producer/snapshots.rs
s/|| has_purged_more)/|| (has_purged_more \&\& !MUTATED(purge_not_relayed)))/
