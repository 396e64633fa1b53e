# The bound of a rollback is one too high.
# File: history/rollback.rs
s/start\.min(shared)/start.min(Seqno(shared.0.saturating_add(MUTATED(rollback_too_high).into())))/
