# The bound of a rollback is one too low.
# File: history/rollback.rs
s/then_some(\(.*\))$/then_some(Seqno(\1.0.saturating_sub(MUTATED(rollback_too_low).into())))/
