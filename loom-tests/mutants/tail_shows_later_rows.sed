# A view takes from the shared tail what was committed after its snapshot.
# Files: stores/map/tail.rs
# Models: switch_vs_commit_and_view
s/while version.row >= end_row {/while !MUTATED \&\& version.row >= end_row {/
