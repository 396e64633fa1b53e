# A replica keeps a name that its source has dropped.
# File: partition/subscribers/replicas.rs
s/if !places\.contains_key(name) {/if !places.contains_key(name) \&\& !MUTATED(names_kept_by_replica) {/
