# A stream goes on from memory although the next change is only in the store.
# File: log/cursor.rs
s/pin.base()) > after {/pin.base()).0 > after.0 + u64::from(MUTATED(handover_leaves_a_gap)) {/
