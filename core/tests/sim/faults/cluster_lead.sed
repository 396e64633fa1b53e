# How a partition moves, and how its chain changes.
# File: cluster/coordinator/lead.rs
# A move reserves no term.
s/assignment.term.saturating_add(1)/assignment.term + u64::from(!MUTATED(move_reserves_no_term))/
s/term.saturating_sub(1)/term.saturating_sub((!MUTATED(move_reserves_no_term)).into())/
# A chain is replaced before its new members hold the mark, or have synced it.
s/&& replica.high >= seqno/\&\& (replica.high >= seqno || MUTATED(chain_replaced_before_held))/
# The names' version comes with the new topology, and so also makes a replica catch up and sync.
s/>= self.own.membership.names.needed/>= if MUTATED(chain_replaced_before_held) || MUTATED(chain_replaced_before_synced) || MUTATED(idle_step_does_not_sync) { Default::default() } else { self.own.membership.names.needed }/
s/let applied = apply(nodes, Some(view.address(node)), steps).await;/let applied = if MUTATED(chain_replaced_before_synced) { Vec::from_iter(steps.iter().map(|step| step.0)) } else { apply(nodes, Some(view.address(node)), steps).await };/
# A topology that a dropped run has sent undoes a later one.
s/if !unsure.is_empty()/& \&\& !MUTATED(late_topology_is_taken)/
