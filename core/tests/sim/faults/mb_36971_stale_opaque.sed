# A stale opaque gets KEY_ENOENT, on which a producer may disconnect.
# File: dcp/consumer/messages.rs
s/MessageAction::Reply(stale)/MessageAction::Reply(if MUTATED(mb_36971_stale_opaque) { no_stream_status(v7_statuses) } else { stale })/
