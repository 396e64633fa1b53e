//! Positions, partition state and records, with arbitrary contents.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    seqfeed_fuzz::saved_bytes::run(input);
});
