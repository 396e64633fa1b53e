# Step 6: the term is checked only after the rollback. The source would refuse the request first.
# File: dcp/producer/replica.rs
s/let may_follow = /&MUTATED(checked_after_the_rollback) || /
