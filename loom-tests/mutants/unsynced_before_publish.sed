# The engine asks for a sync of its write before it has published it.
# Files: partition/session.rs
# Models: prepare_vs_sync
s/^ *self.table.board(partition).unsynced = true;$/if !MUTATED { & }/
s/^ *publish(draft);$/if MUTATED { self.table.board(partition).unsynced = true; } &/
