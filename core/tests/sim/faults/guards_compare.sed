# What counts as a loss.
# File: cluster/compare.rs
s/holder.state.failover.has_branch(loss.branch) &&/(MUTATED(consent_for_any_history) || & true) \&\&/
s/held_through(holder, other) >= loss.keeps/(& || MUTATED(consent_for_any_loss))/
s/let certain = copy.committed.max(copy.inherited);/let certain = if MUTATED(commits_do_not_count) { copy.inherited } else if MUTATED(inherited_do_not_count) { copy.committed } else { copy.committed.max(copy.inherited) };/
s/match had_no_majority(copy, successor) {/match MUTATED(reopened_do_not_count) || had_no_majority(copy, successor) {/
s/wanted > held_through(holder, other)/& \&\& !MUTATED(plain_writes_do_not_count)/
# Rare, consent_for_any_loss: it takes a second source that has the branch and less of its data.
