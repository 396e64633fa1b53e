//! The simulation, with the fuzzer choosing its operations and its faults.

#![no_main]

#[path = "../../core/tests/sim/simulation/mod.rs"]
mod simulation;

use simulation::{SimRng, Tracer};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    simulation::run(SimRng::from_bytes(input), &mut Tracer::default());
});
