# How a node reconciles its copy with the others.
# File: cluster/reconcile.rs
s/(Some(term), _) if !state.role.follows()/& \&\& !MUTATED(ignores_a_peers_term)/
s/rivals.map(/rivals.filter(|_| !MUTATED(rivals_go_on)).map(/
s/(seqno > own.report.high.max(ours.whole_at)/& \&\& !MUTATED(forgets_that_it_is_behind)/
