# A replica acknowledges a prepare that it has yet to persist.
# File: durability/quorum.rs
s/if open.needs(persists) /if (is_active || !MUTATED(ack_before_sync)) \&\& open.needs(persists) /
