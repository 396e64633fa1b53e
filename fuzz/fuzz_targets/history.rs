//! A feed, attached to a damaged history of format 2.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    seqfeed_fuzz::history::run(input);
});
