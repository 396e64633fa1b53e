//! The log, against a plain list of what was published.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    seqfeed_fuzz::log::run(input);
});
