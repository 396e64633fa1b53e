# A subscription does not poll again after `prepare_to_sleep`.
# Files: subscription/mod.rs
# Models: publish_vs_sleep waker_replaced
s/^    streams.poll(pace)$/if MUTATED { return Poll::Pending; } &/
