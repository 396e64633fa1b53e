# What a promotion checks before it lets named subscribers resume.
# File: cluster/election.rs
s/(was_active || had_majority)/(was_active || had_majority || MUTATED(names_resume_with_no_topology))/
s/winner.high >= names.given_through/(& || MUTATED(names_resume_before_topology))/
s/!related.any(is_later)/(& || MUTATED(names_resume_when_stale))/
# Rare, names_resume_with_no_topology: it takes a reader that is ahead of every replica at the crash.
# Rare, names_resume_before_topology: it takes a new topology, after which any reader may be misled.
# Rare, names_resume_when_stale: it takes a winner with more changes and older names than another copy.
