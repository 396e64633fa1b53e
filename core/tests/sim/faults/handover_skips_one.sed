# A stream that comes to memory starts one change too late.
# File: log/cursor.rs
s/record.seqno <= after)/record.seqno.0 <= after.0 + u64::from(MUTATED(handover_skips_one)))/
