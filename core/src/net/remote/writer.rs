//! The sending half of a `RemoteSubscription`, which sends resumes, acknowledgements and
//! heartbeats. The heartbeats have their own thread, because a reader may block its whole runtime
//! on one batch for any time, and the server must not take it for dead.

use std::io;
use std::task::{Context, Waker};
use std::time::Duration;

use super::codec;
use crate::dcp::wire::{Frame, Opcode};
use crate::history::Positions;
use crate::net::protocol::{ACKNOWLEDGE, RESUME};
use crate::net::socket::FrameWriter;
use crate::sync::{Arc, Mutex, thread};

struct SubscriptionOutput {
    frames: FrameWriter,
    /// Acknowledgements wait here while the socket is full, so that later ones replace them.
    acknowledged: Positions,
}

impl SubscriptionOutput {
    /// Queues a frame behind every acknowledgement so far.
    fn queue(&mut self, opcode: Opcode, value: &[u8]) {
        self.queue_acknowledged();
        queue(opcode, value, &mut self.frames);
    }

    fn queue_acknowledged(&mut self) {
        let positions = codec::encode_positions(std::mem::take(&mut self.acknowledged).iter());
        if !positions.is_empty() {
            queue(ACKNOWLEDGE, &positions, &mut self.frames);
        }
    }

    /// Returns whether the socket has not taken everything.
    fn flush(&mut self, context: &mut Context<'_>) -> bool {
        self.frames.poll_flush(context).is_pending() || {
            self.queue_acknowledged();
            self.frames.poll_flush(context).is_pending()
        }
    }
}

pub(super) struct SubscriptionWriter {
    /// Taking the writer out closes this half of the connection, and ends the thread.
    output: Arc<Mutex<Option<SubscriptionOutput>>>,
    thread: thread::JoinHandle<()>,
    has_unsent: bool,
}

impl SubscriptionWriter {
    pub(super) fn start(frames: FrameWriter, interval: Duration) -> io::Result<Self> {
        let output = Arc::new(Mutex::new(Some(SubscriptionOutput {
            frames,
            acknowledged: Positions::new(),
        })));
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

    /// The next [`flush`](Self::flush) sends the request.
    pub(super) fn queue(&mut self, opcode: Opcode, value: &[u8]) {
        if let Some(output) = &mut *self.output.lock() {
            output.queue(opcode, value);
            self.has_unsent = true;
        }
    }

    /// Sends `positions` now if the socket has room, and else with the next flush or heartbeat.
    pub(super) fn acknowledge(&mut self, positions: Positions) {
        if let Some(output) = &mut *self.output.lock() {
            output.acknowledged.extend(positions);
            self.has_unsent = output.flush(&mut Context::from_waker(Waker::noop()));
        }
    }

    /// Sends what is queued. The reading half reports any failure, after the events that have
    /// arrived.
    pub(super) fn flush(&mut self, context: &mut Context<'_>) {
        if self.has_unsent
            && let Some(output) = &mut *self.output.lock()
        {
            self.has_unsent = output.flush(context);
        }
    }
}

impl Drop for SubscriptionWriter {
    fn drop(&mut self) {
        self.output.lock().take();
        self.thread.thread().unpark();
    }
}

fn queue(opcode: Opcode, value: &[u8], output: &mut FrameWriter) {
    let frame = Frame {
        value,
        ..Frame::request(opcode, 0, 0)
    };
    let queued = frame.encode(&mut output.bytes);
    debug_assert!(queued.is_ok(), "positions are small");
}

fn send_heartbeats(output: &Mutex<Option<SubscriptionOutput>>, interval: Duration) {
    loop {
        thread::park_timeout(interval);
        let Some(output) = &mut *output.lock() else {
            return;
        };
        if output.frames.unsent_bytes() == 0 {
            output.queue(RESUME, &[]);
        }
        // Bytes that the socket does not take now are tried again at the next heartbeat.
        output.flush(&mut Context::from_waker(Waker::noop()));
    }
}
