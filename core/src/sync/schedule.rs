//! What each thread has done in the schedule that loom is running, so that a failure can show it.
//!
//! `stores::loom` starts a record for each schedule, and the engine adds to it with [`note`]. Loom's
//! threads share one OS thread, so they share the record. Outside a race, nothing is recorded.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::PoisonError;

use loom::thread::{self, ThreadId};

use super::{Arc, AtomicU64, Relaxed};

/// The steps of one schedule, each as its thread's name and what that did. Any OS thread may read them.
#[derive(Clone, Debug, Default)]
pub(crate) struct ScheduleSteps(Arc<std::sync::Mutex<Vec<String>>>);

impl ScheduleSteps {
    pub(crate) fn lock(&self) -> std::sync::MutexGuard<'_, Vec<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct ScheduleRecord {
    steps: ScheduleSteps,
    /// Only these threads' steps are recorded.
    names: Vec<(ThreadId, String)>,
    /// Every switch point writes to this atomic, which makes loom try any two in either order.
    switch: Option<Rc<AtomicU64>>,
}

thread_local!(static RECORD: RefCell<ScheduleRecord> = RefCell::default());

/// Returns the steps of whichever schedule this OS thread is running.
pub(crate) fn steps() -> ScheduleSteps {
    RECORD.with_borrow(|record| record.steps.clone())
}

/// Forgets the last schedule.
pub(crate) fn reset() {
    RECORD.with_borrow_mut(|record| {
        record.steps.lock().clear();
        record.names.clear();
        record.switch = None;
    });
}

/// Makes [`switch_point`] take effect for the rest of this schedule.
pub(crate) fn enable_switch_points() {
    RECORD.with_borrow_mut(|record| record.switch = Some(Rc::new(AtomicU64::new(0))));
}

/// Records the calling thread's steps under `name` from now on.
pub(crate) fn name_thread(name: impl Display) {
    let (id, name) = (thread::current().id(), name.to_string());
    RECORD.with_borrow_mut(|record| record.names.push((id, name)));
}

/// Records a step of the calling thread. Loom does not see this, so it adds no schedules.
pub(crate) fn note<T: Display>(step: impl FnOnce() -> T) {
    let name = RECORD.with_borrow(|record| {
        // After a deadlock, loom has no current thread to name.
        let is_recording = !record.names.is_empty() && !std::thread::panicking();
        let id = is_recording.then(thread::current)?.id();
        let (_, name) = record.names.iter().rfind(|(named, _)| *named == id)?;
        Some(name.clone())
    });
    if let Some(name) = name {
        let step = format!("{name}: {}", step());
        steps().lock().push(step);
    }
}

/// Lets loom run another thread here, ahead of code that it cannot see. It orders no memory.
pub(crate) fn switch_point() {
    if let Some(switch) = RECORD.with_borrow(|record| record.switch.clone()) {
        switch.fetch_add(1, Relaxed);
    }
}
