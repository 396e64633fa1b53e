# Step 3: no `lost_through`, which is `whole_at` here. An emptied copy counts for what it holds.
# File: cluster/report.rs
s/Some(self.state.whole_at).filter(|_| self.knows_whole_at()/& \&\& !MUTATED(no_lost_through)/
