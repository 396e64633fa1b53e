# A takeover hands over from where it had caught up, and not from where its source was fenced.
# Files: dcp/producer/takeover.rs
# Models: takeover_vs_transaction
s/(high, TakeoverStage::Sending(before));$/(if MUTATED { position.seqno() } else { high }, TakeoverStage::Sending(before));/
