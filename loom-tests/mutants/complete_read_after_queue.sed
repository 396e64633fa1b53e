# "Complete" is read after the queue, so the last reply can arrive in between.
# Files: backfill/scan.rs
# Models: last_chunk_vs_complete
s/None if complete =>/None if (if MUTATED { self.scan.complete.load(Acquire) } else { complete }) =>/
