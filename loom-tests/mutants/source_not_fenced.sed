# A change of role lets the host's transactions in again.
# Files: partition/roles.rs
# Models: takeover_vs_transaction
/fn install_state(/,/^}/ s/^ *lease.fence();$/if !MUTATED { & }/
