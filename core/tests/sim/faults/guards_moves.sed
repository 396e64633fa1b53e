# What a move checks, and what it finishes.
# File: cluster/moves.rs
s/source.check_may_be_active(copies)?;/if !MUTATED(moves_from_behind) { & }/
s/require(!copies.iter().any(has_arrived)/& || MUTATED(moves_twice)/
s/!copy.is_named && (follows_the_source/!MUTATED(replicas_stay_behind) \&\& &/
