# A producer checks for a new chain before it reads a batch, and not before it sends the batch.
# Files: dcp/producer/mod.rs
# Models: topology_then_publish
s/^ *self.update_reports();$/if MUTATED { self.connection.flush(out); self.release(out, max_len); } &/
