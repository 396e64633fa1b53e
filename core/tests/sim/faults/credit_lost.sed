# What a stream had not finished when it stopped is never credited.
# File: dcp/consumer/inbound.rs
s/(stream.intake.stop(), /(stream.intake.stop() * u64::from(!MUTATED(credit_lost)), /
