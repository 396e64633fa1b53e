# What makes a copy whole.
# File: cluster/report.rs
s/!self.is_partial && self.high >= self.state.whole_at/(!self.is_partial || MUTATED(whole_in_a_snapshot)) \&\& (self.high >= self.state.whole_at || MUTATED(whole_when_behind))/
