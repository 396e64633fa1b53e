//! How far a round's writers have got. Readers stall by waiting on this, and not by sleeping.

use std::sync::{Condvar, Mutex};

pub struct Progress {
    /// The ticks so far, and the number of writers still running.
    state: Mutex<(usize, usize)>,
    moved: Condvar,
}

impl Progress {
    pub fn new(writers: usize) -> Self {
        Self {
            state: Mutex::new((0, writers)),
            moved: Condvar::new(),
        }
    }

    /// Waits for more ticks. If a stalled reader could block the writers, this would hang.
    pub fn stall(&self, ticks: usize) {
        let state = self.state.lock().unwrap();
        let until = state.0 + ticks;
        let is_early = |&mut (made, writers): &mut (usize, usize)| made < until && writers > 0;
        drop(self.moved.wait_while(state, is_early).unwrap());
    }

    pub fn tick(&self) {
        self.state.lock().unwrap().0 += 1;
        self.moved.notify_all();
    }

    /// Returns whether this was the last writer.
    pub fn finish(&self) -> bool {
        let mut state = self.state.lock().unwrap();
        state.1 -= 1;
        self.moved.notify_all();
        state.1 == 0
    }
}
