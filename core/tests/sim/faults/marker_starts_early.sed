# A marker starts at the end of the last one, and not after it.
# File: dcp/producer/snapshots.rs
s/next_start = Seqno(seqno.0 + 1)/next_start = Seqno(seqno.0 + u64::from(!MUTATED(marker_starts_early)))/
