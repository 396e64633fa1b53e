//! The migration of a damaged redb or fjall database of format 1.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    seqfeed_fuzz::migration::run(input);
});
