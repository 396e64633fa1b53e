# A map's transaction holds its own write lock while it waits for the engine's.
# Files: stores/map/feed.rs
# Models: commit_with_vs_writer_thread
s/^ *let engine_lock = EngineLock::take(.*$/let early = MUTATED.then(|| committer.lock(None)); & drop(early);/
