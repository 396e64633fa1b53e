# An adoption starts the term that a lost map has reserved for a move, or goes on promoting after
# another has formed the cluster.
# File: cluster/coordinator/adopt.rs
s/term.saturating_add(TERM_GAP)/term.saturating_add(if MUTATED(adoption_reuses_a_term) { 1 } else { TERM_GAP })/
s/match self.registry.latest().map {/&\n _ if MUTATED(adoption_goes_on) => self.transport.apply(node, steps).await,/
