//! A server, fed arbitrary logins and requests.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    seqfeed_fuzz::login::run(input);
});
