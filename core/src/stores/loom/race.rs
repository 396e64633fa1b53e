//! Runs *roles* against each other under loom. A role is a closure with a loom thread of its own,
//! and is unrelated to the role of a partition.
//!
//! The hosts' check and this project's own models both call [`RaceExplorer::explore`]. Roles need not
//! be `Send`, because all of loom's threads run on one OS thread.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::sync::Once;

use loom::thread::{self, JoinHandle};

use crate::sync::{Arc, Counter, schedule};

/// Loom's default of 1,000 is too few for opening an engine and running a backfill.
const MAX_BRANCHES: usize = 10_000;

type RaceRole = Box<dyn FnMut()>;

thread_local! {
    /// The roles that are not running. A thread with a stack size takes only what is `Send`, so it
    /// fetches its role from here. A panic leaks them, since they cannot be dropped outside loom.
    static ROLES: RefCell<ManuallyDrop<Vec<Option<RaceRole>>>> = RefCell::default();
    /// What the panic hook calls next on this OS thread.
    pub(super) static ON_PANIC: Cell<Option<fn(&str)>> = const { Cell::new(None) };
}

/// The threads of one schedule.
#[derive(Default)]
#[allow(missing_debug_implementations, reason = "it holds only closures")]
pub struct Race {
    roles: Vec<Option<RaceRole>>,
    afterwards: Option<Box<dyn FnOnce()>>,
}

impl Race {
    /// Adds a thread. What it captures is dropped after the race, and so adds no schedules.
    pub fn named_role(&mut self, name: impl Display + 'static, mut role: impl FnMut() + 'static) {
        self.roles.push(Some(Box::new(move || {
            schedule::name_thread(&name);
            role();
        })));
    }

    /// Runs `check` once every role has returned.
    pub fn afterwards(&mut self, check: impl FnOnce() + 'static) {
        self.afterwards = Some(Box::new(check));
    }

    fn run(self, first: usize, stack_bytes: Option<usize>) {
        let run_role = |index: usize| {
            let role = ROLES.with_borrow_mut(|roles| roles[index].take());
            let mut role = ManuallyDrop::new(role.expect("a role runs once"));
            role();
            let role = ManuallyDrop::into_inner(role);
            ROLES.with_borrow_mut(|roles| roles[index] = Some(role));
        };
        let others = (0..self.roles.len()).filter(|&index| index != first);
        ROLES.set(ManuallyDrop::new(self.roles));
        let threads = others.map(|index| spawn(stack_bytes, move || run_role(index)));
        let threads = Vec::from_iter(threads);
        run_role(first);
        threads.into_iter().for_each(join);
        let _finished = ManuallyDrop::into_inner(ROLES.take());
        schedule::name_thread("afterwards");
        if let Some(check) = self.afterwards {
            check();
        }
    }
}

fn spawn(stack_bytes: Option<usize>, work: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    let mut builder = thread::Builder::new();
    if let Some(bytes) = stack_bytes {
        // Loom's coroutines count in words, and an odd count makes them fill the stack first.
        builder = builder.stack_size((bytes / size_of::<usize>()) & !1);
    }
    builder.spawn(work).expect("loom's threads always start")
}

fn join(thread: JoinHandle<()>) {
    thread.join().expect("a panic ends the whole model");
}

/// How to explore a [`Race`].
#[derive(Clone, Copy, Debug)]
pub struct RaceExplorer {
    /// The most preemptions in a schedule, which `LOOM_MAX_PREEMPTIONS` can raise, or no bound.
    pub preemptions: Option<usize>,
    /// The size of each thread's stack, in place of loom's 32 KiB.
    pub stack_bytes: Option<usize>,
    /// Is given the message of the first panic, before that unwinds. It must not block.
    pub on_panic: fn(&str),
}

impl Default for RaceExplorer {
    fn default() -> Self {
        Self {
            preemptions: None,
            stack_bytes: None,
            on_panic: print_schedule,
        }
    }
}

impl RaceExplorer {
    /// Explores the race that `set_up` describes, and returns the number of schedules.
    ///
    /// Each role goes first in turn: loom misses some schedules when two threads each load and then
    /// write one atomic, and which ones depends on who goes first.
    pub fn explore(self, set_up: impl Fn(&mut Race) + Send + Sync + 'static) -> u64 {
        let mut builder = loom::model::Builder::new();
        builder.max_branches = builder.max_branches.max(MAX_BRANCHES);
        let raised = builder.preemption_bound.unwrap_or(0);
        builder.preemption_bound = self.preemptions.map(|least| least.max(raised));
        install_panic_hook();
        ON_PANIC.set(Some(self.on_panic));
        let shared = Arc::new((set_up, Counter::default(), Counter::default()));
        let (_, roles, schedules) = &*shared;
        for first in (0..).take_while(|&first| first < roles.get().max(1)) {
            let shared = Arc::clone(&shared);
            builder.check(move || {
                let shared = Arc::clone(&shared);
                let run = move || {
                    let ((set_up, roles, schedules), mut race) = (&*shared, Race::default());
                    schedule::reset();
                    schedules.add(1);
                    set_up(&mut race);
                    roles.set(race.roles.len() as u64);
                    race.run(first as usize, self.stack_bytes);
                };
                // The stack of loom's first thread cannot be set.
                match self.stack_bytes {
                    Some(_) => join(spawn(self.stack_bytes, run)),
                    None => run(),
                }
            });
        }
        ON_PANIC.set(None);
        schedule::reset();
        schedules.get()
    }
}

/// A panic under loom often aborts the process as it unwinds, so only a hook is sure to see it.
fn install_panic_hook() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if let Ok(Some(on_panic)) = ON_PANIC.try_with(Cell::take) {
                let payload = panic.payload();
                let formatted = payload.downcast_ref::<String>().map(String::as_str);
                let message = formatted.or(payload.downcast_ref().copied());
                let place = panic.location().map(|place| format!(" (at {place})"));
                on_panic(&[message.unwrap_or("no message"), &place.unwrap_or_default()].concat());
            }
            previous(panic);
        }));
    });
}

/// Writes around the test harness's capture, whose contents an abort would lose.
pub(super) fn print_schedule(message: &str) {
    let steps = numbered(&schedule::steps().lock());
    if !steps.is_empty() {
        let _ = writeln!(std::io::stderr(), "Failed: {message}\nThe schedule:{steps}");
    }
}

/// Puts each step on a new line, with its number.
pub(super) fn numbered(steps: &[String]) -> String {
    let line = |(number, step)| format!("\n{number:4}. {step}");
    (1..).zip(steps).map(line).collect()
}
