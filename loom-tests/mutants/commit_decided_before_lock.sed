# The engine's thread decides to commit before it takes the write lock, and does not look again.
# Files: partition/prepares.rs
# Models: seal_vs_commit
/fn resolve(/,$ {
s/^ *let mut write = self.begin_engine_write(store)?;$/let mut early = MUTATED.then(|| self.watermark(0).1).map(|at| self.replication(0).quorum.verdicts(at, now)); &/
s/|&&id| self.active_epoch(id).is_ok()/|\&\&id| MUTATED || self.active_epoch(id).is_ok()/
s/= \(self.replication(partition).quorum.verdicts(durable, now)\);$/= early.take().unwrap_or_else(|| \1);/
}
