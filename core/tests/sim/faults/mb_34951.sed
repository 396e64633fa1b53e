# The end of an earlier stream ends the one that has replaced it.
# File: dcp/consumer/messages.rs
s/(StreamMatch::OtherOpaque, StreamEnd) => /(StreamMatch::OtherOpaque, StreamEnd) if MUTATED(mb_34951) => MessageAction::Remove, &/
