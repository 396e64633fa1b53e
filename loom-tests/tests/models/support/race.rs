//! The bound of a model, and the roles that the models share. `stores::loom` runs them.

use std::panic::Location;
use std::time::Instant;

use seqfeed_loom::Background;
use seqfeed_loom::stores::loom::{Race, RaceExplorer};

use super::Host;

/// Which schedules to explore.
#[derive(Clone, Copy)]
pub enum Bound {
    Exhaustive,
    /// A schedule has at most this many preemptions. `LOOM_MAX_PREEMPTIONS` can raise the number.
    Preemptions(usize),
}

/// Explores the race that `set_up` describes. `race.sh` reads the line that this prints.
pub fn model(bound: Bound, set_up: impl Fn(&mut Race) + Send + Sync + 'static) {
    let explorer = RaceExplorer {
        preemptions: match bound {
            Bound::Exhaustive => None,
            Bound::Preemptions(most) => Some(most),
        },
        ..RaceExplorer::default()
    };
    println!("explored {} schedules", explorer.explore(set_up));
}

pub trait Roles {
    /// Adds a thread, which a failing schedule names by the line of this call.
    fn role(&mut self, role: impl FnMut() + 'static);

    /// Adds a thread that does the engine's work. Another role must close the engine.
    fn background(&mut self, background: Background);

    /// Adds a thread that does one step of the engine's work, which must be waiting.
    fn background_step(&mut self, background: Background);

    /// Adds a thread that does the engine's work, and one that runs `role` and closes the engine.
    #[track_caller]
    fn against_background(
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
}

impl Roles for Race {
    #[track_caller]
    fn role(&mut self, role: impl FnMut() + 'static) {
        self.named_role(Location::caller(), role);
    }

    fn background(&mut self, background: Background) {
        let mut background = Some(background);
        let run = move || background.take().expect("a role runs once").run();
        self.named_role("background", run);
    }

    fn background_step(&mut self, mut background: Background) {
        let step = move || assert!(background.stepper().step(Instant::now()));
        self.named_role("background", step);
    }
}
