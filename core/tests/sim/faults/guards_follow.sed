# What a copy checks before it becomes a replica.
# File: cluster/follow.rs
s/require(report.follows()/& || MUTATED(active_follows_unasked)/
s/Err(refusal) => Err(refusal),/Err(_) if MUTATED(rejoins_unchecked) => Ok(planned),\n&/
s/return require(copy.is_unused()/& || MUTATED(start_demotes_a_used_copy)/
