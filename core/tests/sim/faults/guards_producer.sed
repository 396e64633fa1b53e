# What a source does about its replicas.
# File: dcp/producer/replica.rs
s/if !self.claim_name(instance)/& \&\& !MUTATED(clone_streams)/
s/self.remembers_peers && is_new(address)/& \&\& !MUTATED(forgets_its_replicas)/
s/fn update_report(.*/&\n if MUTATED(new_chain_not_sent) { return; }/
