# A background thread does not check its queues again after `prepare_to_sleep`.
# Files: engine/background.rs
# Models: request_vs_idle_thread dropped_transaction_recovers
s/^ *block_on(stepper.deadline(), |waker| {$/let mut parked = false; &/
s/^ *match table.is_closed() || stepper.step(.*{$/if MUTATED \&\& !std::mem::replace(\&mut parked, true) { return Poll::Pending; } &/
