# A prepare is aborted at its deadline even though its ack came first.
# Files: durability/quorum.rs
# Models: ack_vs_timeout
s/\(let decision = if .*(is_satisfied)\) {$/\1 \&\& !(MUTATED \&\& open.deadline().is_some_and(|at| at <= now)) {/
