# A takeover hands over without the changes that came just before the fence.
# File: dcp/producer/takeover.rs
s/(high, TakeoverStage::Sending(before))/(if MUTATED(last_changes_not_sent) \&\& before == VbucketState::Active { position.seqno() } else { high }, TakeoverStage::Sending(before))/
