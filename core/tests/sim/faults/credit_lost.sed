# What a stream had not finished when it stopped is never credited.
# File: dcp/consumer/stream.rs
s/(stream.buffer.stop(), /(stream.buffer.stop() * u64::from(!MUTATED(credit_lost)), /
