# The end of an earlier stream ends the one that has replaced it.
# File: dcp/consumer/answer.rs
s/(Situation::OtherOpaque, StreamEnd) => /(Situation::OtherOpaque, StreamEnd) if MUTATED(mb_34951) => Answer::Remove, &/
