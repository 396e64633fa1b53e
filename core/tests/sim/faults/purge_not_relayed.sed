# A purge between two views with the same end is kept from the replica.
# File: dcp/producer/snapshots.rs
s/|| has_purged_more)/|| (has_purged_more \&\& !MUTATED))/
