# What a promotion checks between its seals and its last step.
# File: cluster/commands/promote.rs
s/nodes.ask_all_again().await;/if MUTATED(misses_a_late_start) { nodes.refresh().await } else { & }/
s/require(open.iter().all(is_sealed)/& || MUTATED(activates_without_seals)/
