# What the health check reports.
# File: cluster/health.rs
s/_ if report.high < state.whole_at/& \&\& !MUTATED(healthy_when_behind)/
s/_ if report.is_partial/& \&\& !MUTATED(healthy_in_a_snapshot)/
s/(!report.absent_replicas().is_empty()/& \&\& !MUTATED(healthy_without_a_replica)/
s/if stream.is_active || peers.reaches_active/& || MUTATED(healthy_without_an_active)/
