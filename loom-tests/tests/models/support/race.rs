//! Runs the roles of a model against each other. A role is a closure with a loom thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use loom::thread;
use seqfeed_loom::Background;

use super::Host;

/// Loom's default of 1,000 is too few for opening an engine and running a backfill.
const MAX_BRANCHES: usize = 10_000;

/// Which schedules to explore.
#[derive(Clone, Copy)]
pub enum Bound {
    Exhaustive,
    /// A schedule has at most this many preemptions. `LOOM_MAX_PREEMPTIONS` can raise the number.
    Preemptions(usize),
}

type RaceRole = Box<dyn FnMut()>;

/// The threads of one execution.
#[derive(Default)]
pub struct Race {
    roles: Vec<RaceRole>,
    afterwards: Option<Box<dyn FnOnce()>>,
}

impl Race {
    /// Adds a thread. What it captures is dropped after the race, and so adds no schedules.
    pub fn role(&mut self, role: impl FnMut() + 'static) {
        self.roles.push(Box::new(role));
    }

    /// Adds a thread that does the engine's work. Another role must close the engine.
    pub fn background(&mut self, background: Background) {
        let mut background = Some(background);
        self.role(move || background.take().expect("a role runs once").run());
    }

    /// Adds a thread that does the engine's work, and one that runs `role` and closes the engine.
    pub fn against_background(
        &mut self,
        host: Host,
        background: Background,
        mut role: impl FnMut(&Host) + 'static,
    ) {
        self.background(background);
        self.role(move || {
            role(&host);
            host.engine.close();
        });
    }

    /// Adds a thread that does one step of the engine's work, which must be waiting.
    pub fn background_step(&mut self, mut background: Background) {
        self.role(move || assert!(background.stepper().step(Instant::now())));
    }

    /// Runs `check` once every role has returned.
    pub fn afterwards(&mut self, check: impl FnOnce() + 'static) {
        self.afterwards = Some(Box::new(check));
    }

    fn run(mut self, on_main: usize) {
        let spawn = |mut role: RaceRole| {
            thread::spawn(move || {
                role();
                role
            })
        };
        let mut main_role = self.roles.remove(on_main);
        let threads: Vec<_> = self.roles.into_iter().map(spawn).collect();
        main_role();
        let joined = threads.into_iter().map(|thread| thread.join().unwrap());
        let _finished: Vec<RaceRole> = joined.collect();
        if let Some(check) = self.afterwards {
            check();
        }
    }
}

/// Explores the race that `set_up` describes, once with each role on the main thread: loom misses
/// some schedules when two threads each load and then write one atomic, and which ones depends on
/// who goes first.
pub fn model(bound: Bound, set_up: impl Fn(&mut Race) + Copy + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = builder.max_branches.max(MAX_BRANCHES);
    builder.preemption_bound = match bound {
        Bound::Exhaustive => None,
        Bound::Preemptions(least) => builder.preemption_bound.max(Some(least)),
    };
    let roles = Arc::new(AtomicUsize::new(1));
    let mut on_main = 0;
    while on_main < roles.load(Relaxed) {
        let roles = Arc::clone(&roles);
        builder.check(move || {
            let mut race = Race::default();
            set_up(&mut race);
            roles.store(race.roles.len(), Relaxed);
            race.run(on_main);
        });
        on_main += 1;
    }
}
