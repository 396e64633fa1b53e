# A producer's window stays full after a buffer ack.
# Files: dcp/producer/mod.rs
# Models: credit_vs_publish
s/^ *self.outbox.credit(bytes);$/if !MUTATED { & }/
