# The engine asks for a sync of its write before it has published it.
# Files: partition/engine_write.rs
# Models: prepare_vs_sync
s/^ *self.table.replication(partition).lock().unsynced = true;$/if !MUTATED { & }/
s/^ *update.publish();$/if MUTATED { self.table.replication(partition).lock().unsynced = true; } &/
