//! Property tests of positions, through the public API. The codec's properties are in `wire`.

#[allow(unused_imports, reason = "no fault is injected here")]
#[cfg(feature = "memory")]
#[path = "../support/mod.rs"]
mod support;

#[cfg(feature = "memory")]
mod resuming;
mod saved;

use proptest::test_runner::{Config, RngSeed};

fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
