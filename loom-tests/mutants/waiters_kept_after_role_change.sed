# A change of role does not interrupt the waiters of open prepares.
# Files: partition/roles.rs
# Models: role_change_vs_writer
s/let waiters = replication.quorum.step_down();$/let waiters = (!MUTATED).then(|| replication.quorum.step_down());/
