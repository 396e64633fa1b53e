# Step 6: streams carry no term, or it is checked only after the rollback. The check of what the
# source lacks would stop that rollback too, so it also comes after.
# File: cluster/stream.rs
s/let is_stale = /&!MUTATED(streams_carry_no_term) \&\& /
/^pub(crate) fn roll_back/,/^}/ s/check_source(replica, source)?;/if !MUTATED(checked_after_the_rollback) { & }/
