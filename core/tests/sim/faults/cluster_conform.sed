# What a node does to agree with the map. The same names in cluster_elect.sed let an election count
# a copy that these leave unsealed.
# File: cluster/coordinator/conform.rs
# Step 2: a replica, or the old active copy, does not seal.
s/} else if assignment.is_vacant/} else if assignment.is_vacant \&\& ((MUTATED(replica_does_not_seal) \&\& copy.follows()) || (MUTATED(old_active_does_not_seal) \&\& copy.is_active())) {\n None\n&/
s/seal.filter(|_| accepts_loss/& || MUTATED(replica_does_not_seal) || MUTATED(old_active_does_not_seal) || MUTATED(earlier_reports_count)/
# Step 4: an emptied copy is chosen.
s/(copy.is_whole() || accepts_loss/& || MUTATED(emptied_copy_is_chosen)/
# Step 5: the candidate trusts its report from before a crash. A seal syncs the copy, so here only a
# lost store can make that report false. The appointed copy is not tested again.
s/assignment.loss_term == assignment.term/& || MUTATED(appointment_outlives_a_restart)/
# A node serves before it has stopped the copies that have been replaced.
s/if stale.iter().all(/if MUTATED(serves_after_a_failed_step) || stale.iter().all(/
s/copy.role() == Some(Role::Pending)/& \&\& !MUTATED(late_takeover_serves)/
s/(copy.state.is_sealed() ||/(copy.state.is_sealed() \&\& !MUTATED(late_activation_serves) ||/
