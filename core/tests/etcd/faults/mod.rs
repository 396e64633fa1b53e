//! Three nodes under a light load, through rounds of random faults. The history of the load is then
//! checked, and two runs of `tail --retry` are compared with the store.
//!
//! `SEQFEED_ROUNDS` and `SEQFEED_SEED` set the length and the faults. The timing is not repeatable.

// Each module uses only those before it.
mod history;

mod checker;
mod load;

mod testbed;

mod fault;

use std::time::Duration;

use fastrand::Rng;

use crate::support::*;
use crate::waiting::*;
use fault::Fault;
use history::{History, Record};
use testbed::Testbed;

/// A short run has one round for each kind of fault.
const DEFAULT_ROUNDS: u64 = Fault::KINDS as u64;

fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().expect(name))
}

/// Causes `faults`, and then ends them. `is_healthy` is about the cluster before them.
fn run_round(testbed: &mut Testbed, faults: &[Fault], is_healthy: bool, random: &mut Rng) {
    faults.iter().for_each(|fault| fault.begin(testbed));
    match faults {
        [fault] if is_healthy && fault.lost_node().is_some() && random.u8(..4) > 0 => {
            testbed.load.until_written_without(fault.lost_node());
        }
        // This is how long the faults last, which may be less than a lease or more.
        _ => std::thread::sleep(Duration::from_millis(random.u64(..2500))),
    }
    let mut faults = faults.to_vec();
    random.shuffle(&mut faults);
    faults.iter().for_each(|fault| fault.end(testbed));
}

#[test]
#[ignore = "needs etcd"]
fn no_acknowledged_write_is_lost_through_random_faults() {
    let rounds = setting("SEQFEED_ROUNDS").unwrap_or(DEFAULT_ROUNDS);
    let seed = setting("SEQFEED_SEED").unwrap_or_else(|| fastrand::u64(..));
    let (mut random, history) = (Rng::with_seed(seed), History::create());
    history.note(format!("SEQFEED_SEED={seed} SEQFEED_ROUNDS={rounds}"));
    println!("A failure keeps the history in {}", text(history.path()));

    let mut testbed = Testbed::start(&history, &mut random);
    let (addresses, folder) = (testbed.addresses(), tempfile::tempdir().unwrap());
    let position = folder.path().join("position");
    let mut tails = [
        Tail::start(&[&addresses, "--retry", "--position", text(&position)]),
        Tail::start(&[&addresses, "--retry", "--subscriber", "index"]),
    ];
    let (mut kinds, mut is_healthy) = (Vec::new(), true);
    for round in 1..=rounds {
        if kinds.is_empty() {
            kinds.extend(0..Fault::KINDS);
            random.shuffle(&mut kinds);
        }
        let mut faults = vec![Fault::choose(kinds.pop().unwrap(), &mut random)];
        while faults.len() < 3 && random.u8(..3) == 0 {
            let fault = Fault::choose(random.u8(..Fault::KINDS), &mut random);
            if faults.iter().all(|other| other.may_overlap(&fault)) {
                faults.push(fault);
            }
        }
        history.note(format!("round {round}: {faults:?}"));
        run_round(&mut testbed, &faults, is_healthy, &mut random);
        history.note("the faults have ended".to_owned());
        // Some rounds start while the cluster is still recovering from the last.
        is_healthy = round == rounds || random.u8(..4) > 0;
        if is_healthy {
            testbed.until_healed();
        }
        for tail in &mut tails {
            let exit = tail.running.0.try_wait().unwrap();
            assert_eq!(exit, None, "{}", tail.errors());
        }
    }

    let documents = testbed.settle();
    history.add(&Record::Store(documents.clone()));
    let summary = checker::check(&history.read()).unwrap_or_else(|found| panic!("{found}"));
    println!("{summary:?}");
    assert!(summary.reads > 0 && summary.terms > 0);
    assert!(summary.writes_of_unknown_term * 10 < summary.writes);
    for tail in tails {
        eventually(|| {
            let copy = Mirror::default().apply(&tail.lines()).documents();
            let mut keys = documents.keys().chain(copy.keys());
            let differing = keys.find(|&key| copy.get(key) != documents.get(key));
            require(differing.is_none(), (differing, tail.errors()))
        });
        tail.stop();
    }
    history.remove();
}
