# A producer stays connected when a prepare, commit or abort is not found.
# File: dcp/producer/reaction.rs
s/(Sent::Synchronous, NotFoundOrInvalid) => /(Sent::Synchronous, NotFoundOrInvalid) if MUTATED(mb_36971_disconnect) => Reaction::Ignore, &/
