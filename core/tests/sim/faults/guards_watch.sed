# A new replica counts as whole while its node starts. guards_step.sed has the rest of this fault.
# File: cluster/commands/watch.rs
s/let is_due = own.report.follows()/let is_due = !MUTATED(whole_before_first_byte) \&\& own.report.follows()/
