# What a node does by itself about the other copies.
# File: cluster/review.rs
s/(Some(term), _) if !state.role.follows()/& \&\& !MUTATED(ignores_a_peers_term)/
s/^fn settle(.*/&\n if MUTATED(rivals_go_on) { return None; }/
s/(seqno > own.report.high.max(ours.whole_at)/& \&\& !MUTATED(forgets_that_it_is_behind)/
