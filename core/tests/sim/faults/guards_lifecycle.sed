# An active copy takes writes at once after a restart.
# File: partition/reload.rs
s/is_active && stored.membership.has_other_copies()/!MUTATED(restarts_unconfirmed) \&\& &/
