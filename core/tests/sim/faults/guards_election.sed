# What a promotion or a confirmation checks.
# File: cluster/election.rs
s/Some(active) if !accepts_loss/& \&\& !MUTATED(promotes_beside_an_active)/
s/candidate.check_lacks_nothing(copies)?;/if !MUTATED(promotes_from_behind) { & }/
s/require(candidate.report.is_whole()/& || MUTATED(promotes_a_partial_copy)/
s/(silent.len() > chain.len() \/ 2/& \&\& !MUTATED(promotes_a_minority)/
s/copy.report.is_witness &&/(copy.report.is_witness || MUTATED(restarted_copy_is_a_witness)) \&\&/
s/|other| other.report.state.unconfirmed/& \&\& !MUTATED(confirms_beside_a_rival)/
s/report.is_open && report.knows_whole_at()/MUTATED(empty_copy_votes) || &/
