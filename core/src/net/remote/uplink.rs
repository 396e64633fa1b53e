//! What a subscriber sends to its server: resumes, and heartbeats.
//!
//! The heartbeats have a thread of their own. A reader may spend any time on one batch, and may
//! block its whole runtime meanwhile, and it must not be taken for dead.

use std::io;
use std::task::{Context, Waker};
use std::time::Duration;

use crate::dcp::wire::Frame;
use crate::net::control::RESUME;
use crate::net::socket::Outbox;
use crate::sync::{Arc, Mutex, thread};

pub(super) struct Uplink {
    /// Taking it closes this half of the connection, and ends the thread.
    outbox: Arc<Mutex<Option<Outbox>>>,
    thread: thread::JoinHandle<()>,
    has_unsent: bool,
}

impl Uplink {
    pub(super) fn start(outbox: Outbox, interval: Duration) -> io::Result<Self> {
        let outbox = Arc::new(Mutex::new(Some(outbox)));
        let shared = Arc::clone(&outbox);
        let thread = thread::Builder::new()
            .name("seqfeed-beat".to_owned())
            .spawn(move || beat(&shared, interval))?;
        Ok(Self {
            outbox,
            thread,
            has_unsent: false,
        })
    }

    pub(super) fn resume(&mut self, position: &[u8]) {
        if let Some(outbox) = &mut *self.outbox.lock() {
            queue(position, outbox);
            self.has_unsent = true;
        }
    }

    /// A failure is left for the reading half to report, after the events that have arrived.
    pub(super) fn flush(&mut self, context: &mut Context<'_>) {
        if self.has_unsent
            && let Some(outbox) = &mut *self.outbox.lock()
        {
            self.has_unsent = outbox.poll_flush(context).is_pending();
        }
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.outbox.lock().take();
        self.thread.thread().unpark();
    }
}

fn queue(position: &[u8], outbox: &mut Outbox) {
    let frame = Frame {
        value: position,
        ..Frame::request(RESUME, 0, 0)
    };
    let queued = frame.encode(&mut outbox.bytes);
    debug_assert!(queued.is_ok(), "a position is small");
}

fn beat(outbox: &Mutex<Option<Outbox>>, interval: Duration) {
    loop {
        thread::park_timeout(interval);
        let Some(outbox) = &mut *outbox.lock() else {
            return;
        };
        if outbox.unsent_bytes() == 0 {
            queue(&[], outbox);
        }
        // What the socket does not take now is tried again at the next beat.
        let _ = outbox.poll_flush(&mut Context::from_waker(Waker::noop()));
    }
}
