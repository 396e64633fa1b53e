# Replicas are ranked by their prepared seqnos, whatever history those belong to.
# Rare: a quick batch of seeds does not reach it.
# File: partition/info.rs
s/\.min(shared\.unwrap_or_default())/.min(if MUTATED { Seqno::MAX } else { shared.unwrap_or_default() })/
