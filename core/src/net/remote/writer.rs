//! The sending half of a `RemoteSubscription`, which sends resumes and heartbeats. The heartbeats
//! have their own thread, because a reader may block its whole runtime on one batch for any time,
//! and the server must not take it for dead.

use std::io;
use std::task::{Context, Waker};
use std::time::Duration;

use crate::dcp::wire::Frame;
use crate::net::protocol::RESUME;
use crate::net::socket::FrameWriter;
use crate::sync::{Arc, Mutex, thread};

pub(super) struct SubscriptionWriter {
    /// Taking the writer out closes this half of the connection, and ends the thread.
    output: Arc<Mutex<Option<FrameWriter>>>,
    thread: thread::JoinHandle<()>,
    has_unsent: bool,
}

impl SubscriptionWriter {
    pub(super) fn start(output: FrameWriter, interval: Duration) -> io::Result<Self> {
        let output = Arc::new(Mutex::new(Some(output)));
        let shared = Arc::clone(&output);
        let thread = thread::Builder::new()
            .name("seqfeed-beat".to_owned())
            .spawn(move || send_heartbeats(&shared, interval))?;
        Ok(Self {
            output,
            thread,
            has_unsent: false,
        })
    }

    pub(super) fn resume(&mut self, position: &[u8]) {
        if let Some(output) = &mut *self.output.lock() {
            queue(position, output);
            self.has_unsent = true;
        }
    }

    /// Sends queued resumes. The reading half reports any failure, after the events that have
    /// arrived.
    pub(super) fn flush(&mut self, context: &mut Context<'_>) {
        if self.has_unsent
            && let Some(output) = &mut *self.output.lock()
        {
            self.has_unsent = output.poll_flush(context).is_pending();
        }
    }
}

impl Drop for SubscriptionWriter {
    fn drop(&mut self) {
        self.output.lock().take();
        self.thread.thread().unpark();
    }
}

fn queue(position: &[u8], output: &mut FrameWriter) {
    let frame = Frame {
        value: position,
        ..Frame::request(RESUME, 0, 0)
    };
    let queued = frame.encode(&mut output.bytes);
    debug_assert!(queued.is_ok(), "a position is small");
}

fn send_heartbeats(output: &Mutex<Option<FrameWriter>>, interval: Duration) {
    loop {
        thread::park_timeout(interval);
        let Some(output) = &mut *output.lock() else {
            return;
        };
        if output.unsent_bytes() == 0 {
            queue(&[], output);
        }
        // Bytes that the socket does not take now are tried again at the next heartbeat.
        let _ = output.poll_flush(&mut Context::from_waker(Waker::noop()));
    }
}
