# A chain is replaced before the mark is synced, since a step that changes nothing syncs nothing.
# File: partition/roles.rs
s/let must_sync = /&!MUTATED(idle_step_does_not_sync) \&\& /
