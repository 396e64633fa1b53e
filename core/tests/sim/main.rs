//! Runs the [simulation] of the engines, that of the [operator] and that of the [cluster] on etcd,
//! each over a range of seeds.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `SIM_FIRST_SEED` | Where to start | 0 |
//! | `SIM_SEEDS` | How many seeds to run | a quick batch |
//! | `SIM_FAILURES` | After how many failed seeds to stop | 10 |
//! | `SIM_TRACE` | If set, print every step of every seed | |

mod cluster;
mod common;
mod operator;
mod simulation;

use std::env;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use simulation::tracer::RarePathSet;
use simulation::{SimRng, Tracer};

/// This many seeds are enough to reach every rare path.
const QUICK_BATCH: u64 = 250;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| {
        (text.parse()).unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}"))
    })
}

fn trace_of<'a, P: RarePathSet>(
    run: impl Fn(SimRng<'a>, &mut Tracer<P>),
    rng: SimRng<'a>,
) -> String {
    let mut tracer = Tracer::default();
    tracer.trace = Some(String::new());
    run(rng, &mut tracer);
    tracer.trace.unwrap()
}

#[test]
fn every_seed_keeps_the_engines_invariants() {
    run_seeds("engines", simulation::run);
}

#[test]
fn every_seed_keeps_the_operators_rules() {
    run_seeds("operators", operator::run);
}

#[test]
fn every_seed_keeps_the_clusters_promises() {
    run_seeds("clusters", cluster::run);
}

/// Runs a batch of seeds. `filter` is the part of the test's name that the replay command shows.
fn run_seeds<P: RarePathSet>(filter: &str, run: impl Fn(SimRng<'static>, &mut Tracer<P>)) {
    let first = setting("SIM_FIRST_SEED", 0);
    let count = setting("SIM_SEEDS", QUICK_BATCH);
    let (mut tracer, began) = (Tracer::default(), Instant::now());
    let traces = env::var_os("SIM_TRACE").is_some();
    let mut failed = Vec::new();
    for seed in (0..count).map(|offset| first.wrapping_add(offset)) {
        tracer.trace = traces.then(String::new);
        let run = || run(SimRng::from_seed(seed), &mut tracer);
        let outcome = catch_unwind(AssertUnwindSafe(run));
        print!("{}", tracer.trace.take().unwrap_or_default());
        if outcome.is_err() {
            println!(
                "Seed {seed} failed. To replay it: SIM_FIRST_SEED={seed} SIM_SEEDS=1 SIM_TRACE=1 \
                 cargo test -p seqfeed --test sim {filter}"
            );
            failed.push(seed);
            if failed.len() as u64 == setting("SIM_FAILURES", 10) {
                break;
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    // Not `println!`, which the harness would hide.
    let time = began.elapsed();
    let summary = format!("\n{filter}, {count} seeds from {first}, in {time:.1?}:\n{tracer}\n");
    io::stdout().write_all(summary.as_bytes()).unwrap();
    if count >= QUICK_BATCH {
        let missed = Vec::from_iter(tracer.paths().filter(|&(_, count)| count == 0));
        assert!(missed.is_empty(), "never reached: {missed:?}");
    }
}

#[test]
fn a_seed_replays_step_for_step() {
    check_replay(simulation::run);
    check_replay(operator::run);
    check_replay(cluster::run);
}

fn check_replay<P: RarePathSet>(run: impl Fn(SimRng<'static>, &mut Tracer<P>)) {
    let traces = [0, 1, 2, 3, 4, 5].map(|seed| trace_of(&run, SimRng::from_seed(seed)));
    for (seed, trace) in (0..).zip(&traces) {
        let replay = trace_of(&run, SimRng::from_seed(seed));
        assert!(*trace == replay, "seed {seed} replays differently");
    }
    assert!(traces.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn bytes_replay_too_and_end_the_run_when_they_are_spent() {
    let mut bytes = [0; 4096];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let [none, few, all] = [0, 200, bytes.len()]
        .map(|len| trace_of(simulation::run, SimRng::from_bytes(&bytes[..len])));
    assert!(all == trace_of(simulation::run, SimRng::from_bytes(&bytes)));
    let writes = [none, few, all].map(|trace| trace.matches(" writes, ").count());
    assert!(writes[0] == 0 && writes[1] < writes[2], "{writes:?}");
}
