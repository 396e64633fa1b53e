# What a replica checks before it discards history, and what it records when it adopts another.
# File: cluster/stream.rs
s/require(!is_stale/& || MUTATED(follows_an_older_term)/
s/require(is_related || is_empty/& || MUTATED(follows_a_stranger)/
s/require(lack.is_none()/& || MUTATED(follows_a_lagging_replica)/
s/require(has_durable/& || MUTATED(drops_durable_writes)/
s/require(has_replaced(source, replica)/& || MUTATED(drops_own_writes)/
s/let is_later = /&!MUTATED(ignores_a_replicas_term) \&\& /
s/mark_incomplete_until(replica, whole_at);/if !MUTATED(whole_after_rollback) { & }/
/^pub(crate) fn adopt/,/^}/ {
    s/let whole_at = match is_copying {/&\n true if MUTATED(whole_in_first_copy) => Seqno::ZERO,/
    s/false => source.durable_through(),/false if MUTATED(whole_without_durable_writes) => Seqno::ZERO,\n&/
    s/accepted_loss: None,/accepted_loss: replica.state.accepted_loss.filter(|_| MUTATED(consent_lasts)),/
}
s/&& source.durable_through() > replica.high/& \&\& !MUTATED(whole_after_new_chain)/
s/membership.topology = source.membership.topology;/if !MUTATED(replica_has_no_chain) { & }/
s/&mut membership.peers, source.membership.peers/&.into_iter().filter(|_| !MUTATED(replica_has_no_peers)).collect()/
s/is_granted && is_current/MUTATED(takes_over_ungranted) || &/
s/require(lacks(replica, source).is_none()/& || MUTATED(takes_over_early)/
# Rare, takes_over_ungranted: no sound source hands over without its grant.
# Rare, takes_over_early: no sound source hands over before its last change.
