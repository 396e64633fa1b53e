# A view takes the journal from where the flush under way ends, before the manifest has switched.
# Files: stores/map/view.rs
# Models: switch_vs_commit_and_view
s/history.tail(manifest.first_unflushed)/history.tail(if MUTATED { manifest.flush_end } else { manifest.first_unflushed })/
