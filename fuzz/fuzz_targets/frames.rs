//! The codec, fed arbitrary bytes in arbitrary pieces.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    seqfeed_fuzz::frames::run(input);
});
