# An active copy takes writes at once after a restart.
# File: partition/lifecycle.rs
s/is_active && loaded.membership.has_other_copies()/!MUTATED(restarts_unconfirmed) \&\& &/
