# How the map is changed, and when a node serves.
# File: cluster/coordinator/context.rs
# Step 5: no compare-and-swap. An assignment is replaced whatever has become of it.
s/if current == view.assignment(\*partition) &&/if MUTATED(no_compare_and_swap) || current == view.assignment(*partition) \&\&/
# A swap ignores the nodes that have registered since its read.
s/if registry.swap(&snapshot, &map)/if registry.swap(\&Snapshot { revision: if MUTATED(swap_ignores_registrations) { u64::MAX } else { snapshot.revision }, ..Snapshot::clone(\&snapshot) }, \&map)/
# A node serves under a new lease before it has conformed.
s/self.memory.lock().conformed_under == Some(lease)/MUTATED(serves_before_conforming) || &/
