# The writer thread decides to commit before it takes the write lock, and does not check again.
# Files: partition/resolve.rs
# Models: seal_vs_commit
/fn resolve_due(/,/^}/ {
s/^ *let mut write = EngineWrite::begin(table, store)?;$/let mut early = MUTATED.then(|| table.watermark(0).1).map(|at| table.replication(0).lock().quorum.decide(at, now)); &/
s/if table.active_epoch(partition).is_err()/if !MUTATED \&\& table.active_epoch(partition).is_err()/
s/= \(replication.lock().quorum.decide(durable, now)\);$/= early.take().unwrap_or_else(|| \1);/
}
