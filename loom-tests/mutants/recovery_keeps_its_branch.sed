# A recovery starts no branch, so a reader is told to roll back only if it looks before the next publish.
# Files: partition/reload.rs
# Models: rollback_vs_publish
s/if (is_active && !state.unconfirmed) ||/if (!MUTATED \&\& is_active \&\& !state.unconfirmed) ||/
