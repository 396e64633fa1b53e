# A promotion with no election lets named subscribers resume.
# File: cluster/step.rs
s/inherit_names(copy, false);/inherit_names(copy, MUTATED(names_resume_unelected));/
