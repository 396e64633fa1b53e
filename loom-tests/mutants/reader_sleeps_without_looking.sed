# A subscription does not poll again after `prepare_to_sleep`.
# Files: subscription/stream_set.rs
# Models: publish_vs_sleep waker_replaced
s/^ *self.poll(pace)$/if MUTATED { return Poll::Pending; } &/
