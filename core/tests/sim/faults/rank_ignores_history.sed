# Replicas are ranked by their prepared seqnos, whatever history those belong to.
# Rare, rank_ignores_history: a quick batch of seeds does not reach it.
# File: partition/info.rs
s/\.min(shared\.unwrap_or_default())/.min(if MUTATED(rank_ignores_history) { Seqno::MAX } else { shared.unwrap_or_default() })/
