# Step 4: an emptied copy is chosen. Its own last check would refuse that.
# File: cluster/step.rs
s/require(may_activate, RoleError::Changed)?;/&\n let accepts_loss = accepts_loss || MUTATED(emptied_copy_is_chosen);/
