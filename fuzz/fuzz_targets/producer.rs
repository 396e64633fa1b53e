//! A producer, fed arbitrary messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    seqfeed_fuzz::producer::run(input);
});
