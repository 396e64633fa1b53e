# Which copies a write needs, and which are kept.
# File: cluster/coordinator/map.rs
# The old chain is dropped as soon as the next is recorded.
s/^        Topology::try_from(chains)/        if MUTATED(old_chain_dropped_early) \&\& chains.len() == 2 { chains.remove(0); }\n&/
# A chain has no vacancies, so its majority shrinks with it.
s/nodes.len().max(self.layout.copies.into())/if MUTATED(majority_shrinks) { nodes.len() } else { & }/
