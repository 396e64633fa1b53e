# A purge does not wait for a named subscriber.
# File: partition/subscribers/holds.rs
s/if oldest(Seqno::ZERO)\.is_none() {/if oldest(Seqno::ZERO).is_none() || MUTATED(names_not_held) {/
