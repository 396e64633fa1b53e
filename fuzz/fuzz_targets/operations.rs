//! The simulation, with the fuzzer choosing its operations and its faults.

#![no_main]

#[path = "../../core/tests/sim/simulation/mod.rs"]
mod simulation;

use simulation::{Dice, Report};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    simulation::run(Dice::from_bytes(input), &mut Report::default());
});
