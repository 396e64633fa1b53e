# A close forgets the stream at once, so what is still on its way is refused.
# File: dcp/consumer/inbound.rs
s/if matches!(state, State::Locating | State::Located) {/if MUTATED(mb_34850) || matches!(state, State::Locating | State::Located) {/
