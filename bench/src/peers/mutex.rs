//! A queue under a mutex, with a condition variable that is signalled only for a reader that waits.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

use crate::pacing::Window;
use crate::workload::{Tally, Workload};

#[derive(Default)]
struct QueueState {
    messages: VecDeque<Vec<u8>>,
    reader_waits: bool,
}

#[derive(Default)]
struct Queue {
    state: Mutex<QueueState>,
    has_messages: Condvar,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, message: Vec<u8>) {
        let mut state = self.lock();
        state.messages.push_back(message);
        let must_wake = std::mem::take(&mut state.reader_waits);
        drop(state);
        if must_wake {
            self.has_messages.notify_one();
        }
    }

    fn wait_for_messages(&self) -> MutexGuard<'_, QueueState> {
        let waited = self.has_messages.wait_while(self.lock(), |state| {
            state.reader_waits = state.messages.is_empty();
            state.reader_waits
        });
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

/// The reader takes one message each time that it locks, as a DCP stream does from its queue.
pub fn round(work: &Workload) -> Result<Duration> {
    run(work, |queue, tally| {
        for _ in 0..256 {
            let message = queue.wait_for_messages().messages.pop_front();
            work.unpack(&message.unwrap_or_default(), tally);
        }
    })
}

/// The reader takes the whole queue each time.
pub fn swapped(work: &Workload) -> Result<Duration> {
    let mut taken = VecDeque::new();
    run(work, |queue, tally| {
        std::mem::swap(&mut queue.wait_for_messages().messages, &mut taken);
        for message in taken.drain(..) {
            work.unpack(&message, tally);
        }
    })
}

fn run(work: &Workload, mut read_some: impl FnMut(&Queue, &mut Tally) + Send) -> Result<Duration> {
    let (queue, window) = (Queue::default(), Window::default());
    let write = || {
        window.write(work, |first| {
            queue.push(work.packed(first));
            Ok(())
        })
    };
    work.time(write, |tallies| {
        while tallies[0].changes < work.changes {
            read_some(&queue, &mut tallies[0]);
            window.mark_read(tallies[0].changes);
        }
        Ok(())
    })
}
