# A consumer returns a message's credit when it queues the message, and not once the store has it.
# Files: dcp/consumer/commands.rs
# Models: credit_vs_apply
s/^ *self.queued.push((command, context));$/if MUTATED { self.window.release(credit); } &/
s/^ *self.window.release(context.credit);$/if !MUTATED { & }/
