# What a copy checks before it takes a step.
# File: cluster/step.rs
s/require(\*self == Self::of(report)/& || MUTATED(steps_are_unconditional)/
s/require(term > copy.state.term/& || MUTATED(grants_a_term_twice) \&\& term == copy.state.term/
/^fn seal/,/^}/ s/demote(copy, role);/if !MUTATED(seal_takes_writes) { & }/
s/require(copy.high <= high/& || MUTATED(steps_down_after_a_write)/
s/if copy.is_new() {/if copy.is_new() \&\& !MUTATED(whole_before_first_byte) {/
s/is_unchanged && copy.state.can_move_to(node)/MUTATED(hands_over_twice) || &/
s/saturating_add(has_terms.into())/saturating_add((has_terms \&\& !MUTATED(move_keeps_its_term)).into())/
s/u64::from(!copy.state.unconfirmed/& || MUTATED(restart_raises_its_term)/
s/term: report.state.term,/term: if MUTATED(grants_a_term_twice) { 0 } else { report.state.term },/
/Self::Activate {/,/Self::Follow/ s/require(copy.is_whole() || accepts_loss/& || MUTATED(promotes_a_partial_copy)/
s/copy.state.is_overruled = true,/copy.state.is_overruled = !MUTATED(confirms_during_a_promotion),/
