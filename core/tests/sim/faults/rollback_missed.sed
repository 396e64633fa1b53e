# A reader that is one seqno past the end of its branch is let go on.
# File: history/rollback.rs
s/(end > shared)\.then_some/(end.0 > shared.0.saturating_add(MUTATED(rollback_missed).into())).then_some/
