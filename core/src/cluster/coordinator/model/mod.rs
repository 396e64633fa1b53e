//! An exhaustive test of moves and changes of chain, on one partition and within small bounds.
//!
//! Every decision is made by the functions that the coordinator and the engine call. Only the data,
//! the network and the registry are abstract. There is no clock: a term may start at any moment, any
//! node may be silent, and a replaced copy acknowledges writes until it is sealed. A node acts on
//! any map that is no older than its last, and a decision may take effect at any later time.
//!
//! The model leaves out plain writes, partial snapshots, streams from a replica, restored backups,
//! a new partition and an operator's acceptance of loss. One decision reads its reports at one
//! moment, and a delayed decision is dropped as soon as it would be refused.
//!
//! `SEQFEED_MODEL=large` selects larger bounds, which need `--profile checked` and a few gigabytes.
//! `--nocapture` shows the counts of states and the traces.

// Each module uses only those before it.
mod shared;

mod copy;
mod registry;
mod state;

mod decisions;
mod invariants;

mod scenario;

mod engine;

mod duties;

mod search;

use decisions::Weakening;
use invariants::Violation;
use registry::MapEdit;
use scenario::{Bounds, Model, Scenario};
use state::{Event, State};

const fn scenario(nodes: u8, copies: u8, targets: &'static [&'static [u8]]) -> Scenario {
    Scenario {
        nodes,
        copies,
        targets,
        retired: None,
    }
}

const MOVE: Scenario = scenario(3, 3, &[&[1, 0, 2]]);
const REPLACE_ONE_OF_THREE: Scenario = scenario(4, 3, &[&[0, 1, 3]]);
const REPLACE_ONE_OF_TWO: Scenario = scenario(3, 2, &[&[0, 2]]);
const MOVE_THE_ONLY_COPY: Scenario = scenario(2, 1, &[&[1]]);
const CHANGE_BACK: Scenario = scenario(3, 2, &[&[0, 2], &[0, 1]]);
const DROP_RETIRED: Scenario = Scenario {
    retired: Some(2),
    ..scenario(3, 3, &[&[0, 1]])
};

/// The bounds on terms, writes, crashes, delayed decisions and aborted changes.
type Limits = [u8; 5];

fn model(scenario: Scenario, [terms, writes, crashes, delayed, aborts]: Limits) -> Model {
    let bounds = Bounds {
        terms,
        writes,
        crashes,
        delayed,
        aborts,
    };
    Model {
        scenario,
        bounds,
        weakening: None,
    }
}

/// Checks the invariants in every state within each of the bounds.
fn check(scenario: Scenario, small: &[Limits], large: &[Limits]) {
    let is_large = std::env::var("SEQFEED_MODEL").is_ok_and(|it| it == "large");
    check_writes_go_on(model(scenario, small[0]));
    for &limits in if is_large { large } else { small } {
        let (model, start) = (model(scenario, limits), std::time::Instant::now());
        let violation = |state: &State| Violation::ALL.into_iter().find(|it| it.is_in(state));
        let mut has_ended = false;
        let outcome = model.search(
            model.first_state(),
            |_| true,
            |state| {
                has_ended = has_ended
                    || (state.terms[usize::from(model.bounds.terms) - 1].is_some()
                        && model.has_reached_target(state));
                violation(state).is_some()
            },
        );
        if let Some((state, trace)) = outcome.found {
            panic!(
                "{:?} in {model:?}:\n{}",
                violation(&state),
                trace.join("\n")
            );
        }
        println!(
            "{:?}: {} states in {:.1?}",
            model.bounds,
            outcome.states,
            start.elapsed()
        );
        assert!(has_ended, "the last term never has the target: {model:?}");
    }
}

/// Checks that the target can be reached with a write acknowledged on the way, and another after.
fn check_writes_go_on(mut model: Model) {
    model.bounds = Bounds {
        crashes: 0,
        delayed: 0,
        ..model.bounds
    };
    let (mut state, target) = (model.first_state(), model);
    let mut reach = |goal: &str, allows_writes: bool, is_wanted: &dyn Fn(&State) -> bool| {
        model.bounds.writes = state.spent.writes + u8::from(allows_writes);
        // The target changes only once the first change is under way.
        let is_allowed = |event: &Event| match event {
            Event::Map(edit) => *edit != MapEdit::Vacate && !allows_writes,
            _ => true,
        };
        let found = model.search(state, is_allowed, is_wanted).found;
        (state, _) = found.unwrap_or_else(|| panic!("{goal} is out of reach: {model:?}"));
    };
    let acknowledged = |state: &State| {
        state
            .terms
            .iter()
            .flatten()
            .map(|it| it.source.committed())
            .max()
    };
    let is_changing = |state: &State| {
        let (assignment, topology) = (
            state.map.assignment(),
            &state.copy(0).report.membership.topology,
        );
        assignment.destination.is_some()
            || topology.as_ref().is_some_and(|it| it.chains().count() == 2)
    };
    reach("a change", true, &|it| {
        is_changing(it) && it.spent.writes == 0
    });
    reach("a write during it", true, &|it| {
        is_changing(it) && acknowledged(it) == Some(2)
    });
    reach("the target", false, &|it| target.has_reached_target(it));
    reach("a write after it", true, &|it| {
        target.has_reached_target(it) && acknowledged(it) == Some(3)
    });
}

#[test]
fn a_move_among_three_copies() {
    check(
        MOVE,
        &[[3, 1, 0, 0, 0], [3, 0, 1, 0, 0], [3, 0, 0, 1, 0]],
        &[[3, 1, 1, 1, 0], [3, 2, 0, 1, 0], [4, 1, 0, 0, 0]],
    );
}

#[test]
fn one_of_three_copies_is_replaced() {
    check(
        REPLACE_ONE_OF_THREE,
        &[[2, 1, 0, 0, 0], [2, 0, 1, 0, 0], [2, 0, 0, 1, 1]],
        &[[2, 1, 1, 1, 0], [2, 1, 0, 1, 1], [3, 1, 0, 0, 0]],
    );
}

#[test]
fn one_of_two_copies_is_replaced() {
    check(
        REPLACE_ONE_OF_TWO,
        &[[2, 1, 0, 1, 1], [2, 1, 1, 0, 0]],
        &[
            [2, 2, 1, 1, 1],
            [2, 1, 2, 0, 0],
            [2, 1, 0, 2, 1],
            [3, 1, 0, 1, 0],
        ],
    );
}

#[test]
fn the_only_copy_moves_to_another_node() {
    check(
        MOVE_THE_ONLY_COPY,
        &[[3, 1, 0, 0, 0], [3, 0, 1, 0, 0], [3, 0, 0, 1, 0]],
        &[[3, 1, 1, 1, 0], [3, 2, 0, 1, 1], [4, 1, 0, 0, 0]],
    );
}

#[test]
fn the_target_changes_back() {
    check(
        CHANGE_BACK,
        &[[2, 1, 0, 0, 0], [2, 0, 0, 1, 0]],
        &[
            [2, 1, 0, 1, 1],
            [2, 1, 1, 0, 0],
            [2, 0, 1, 1, 1],
            [3, 1, 0, 0, 0],
        ],
    );
}

#[test]
fn a_retired_node_is_dropped() {
    check(
        DROP_RETIRED,
        &[[2, 1, 0, 1, 0], [2, 0, 1, 1, 0]],
        &[[2, 2, 1, 2, 0], [3, 1, 1, 0, 0]],
    );
}

#[test]
fn each_weakened_rule_fails() {
    use {Violation::*, Weakening::*};
    for (weakening, scenario, limits, violation) in [
        (NoMark, REPLACE_ONE_OF_TWO, [2, 1, 0, 0, 0], LostWrite),
        (NoSync, REPLACE_ONE_OF_TWO, [2, 1, 1, 0, 0], LostWrite),
        (
            SyncOnlyOnChange,
            REPLACE_ONE_OF_TWO,
            [2, 0, 0, 0, 0],
            TooFewCopies,
        ),
        (
            OldChainDroppedFirst,
            REPLACE_ONE_OF_TWO,
            [2, 1, 0, 0, 0],
            LostWrite,
        ),
        (NoReservedTerm, MOVE, [2, 0, 0, 0, 0], TwoActives),
        (
            ElectOnNextChain,
            REPLACE_ONE_OF_TWO,
            [2, 1, 0, 0, 0],
            LostWrite,
        ),
        (OneReportTooFew, DROP_RETIRED, [2, 1, 0, 0, 0], LostWrite),
    ] {
        let model = Model {
            weakening: Some(weakening),
            ..model(scenario, limits)
        };
        let outcome = model.search(model.first_state(), |_| true, |it| violation.is_in(it));
        let Some((_, trace)) = outcome.found else {
            panic!("{weakening:?} never leads to {violation:?}")
        };
        println!(
            "{weakening:?}: {violation:?} after {} states\n  {}",
            outcome.states,
            trace.join("\n  ")
        );
    }
}
