# A change of role does not tell the writers of open prepares.
# Files: partition/roles.rs
# Models: role_change_vs_writer
s/let waiters = board.quorum.disown();$/let waiters = (!MUTATED).then(|| board.quorum.disown());/
