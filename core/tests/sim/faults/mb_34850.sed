# A close forgets the stream at once, so what is still on its way is refused.
# File: dcp/consumer/stream.rs
s/if matches!($/if MUTATED(mb_34850) || matches!(/
