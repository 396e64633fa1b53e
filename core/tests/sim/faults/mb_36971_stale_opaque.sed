# A stale opaque gets KEY_ENOENT, on which a producer may disconnect.
# File: dcp/consumer/answer.rs
s/Answer::Reply(stale)/Answer::Reply(if MUTATED(mb_36971_stale_opaque) { no_stream(v7_statuses) } else { stale })/
