# What a copy gives up.
# File: cluster/coordinator/rejoin.rs
# A copy that rejoins discards committed writes.
s/(may_discard && is_replaced)/((may_discard || MUTATED(rejoin_discards_commits)) \&\& is_replaced)/
# A copy is cleared that is needed: it has writes that the active copy lacks, or is in the chain.
s/(may_discard && !is_needed)/((may_discard || MUTATED(clears_the_last_copy)) \&\& !is_needed)/
s/active.membership.is_in_chain(name)/& \&\& !MUTATED(clears_a_chain_member)/
