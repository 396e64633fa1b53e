# Whom an election believes, and whom it appoints.
# File: cluster/coordinator/elect.rs
# Step 2: a replica, or the old active copy, does not seal. Step 3: earlier terms' reports count.
s/copy.state.term >= self.assignment.term/& || (MUTATED(replica_does_not_seal) \&\& copy.follows()) || (MUTATED(old_active_does_not_seal) \&\& copy.is_active()) || MUTATED(earlier_reports_count)/
# Step 4: one replica suffices.
s/silent.count() <= self.map.places(chain) \/ 2/& + usize::from(MUTATED(one_replica_suffices))/
# Step 4: bare seqnos are compared.
s/!lacks_changes(candidate, copy)/if MUTATED(compares_bare_seqnos) { candidate.high >= copy.known_high() } else { & }/
s/copy.committed <= held_through(holder, copy)/(MUTATED(compares_bare_seqnos) \&\& copy.committed <= holder.high) || &/
# Step 4: an emptied copy is chosen.
s/candidate.is_whole()/(& || MUTATED(emptied_copy_is_chosen))/
# A copy is appointed while a node with a lease may still serve an earlier term.
s/if !due.is_empty()/& \&\& !MUTATED(elects_beside_a_lease)/
