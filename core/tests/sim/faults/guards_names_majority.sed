# A named reader is given what no majority has.
# File: partition/subscribers/majority.rs
s/it.has_saved(membership.names.held, through)/(& || MUTATED(names_ahead_of_majority))/
s/let is_versioned = versioning.is_none()/& || MUTATED(names_unversioned)/
# Rare, names_unversioned: it takes a winner that has missed a name's start, and no change.
