//! A TCP proxy in front of a node, which a test can cut, stall or make drop frames.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use seqfeed::dcp::wire::Opcode;

use crate::support::*;

/// The request with which one node asks another about its partitions.
pub const REPORTS: Opcode = Opcode(0xef);

/// A frame on its way through a link, in either direction.
pub struct LinkFrame<'a> {
    /// Connections are numbered in the order in which they were made.
    pub connection: usize,
    pub is_from_the_node: bool,
    pub opcode: Opcode,
    /// The partition field, which means nothing in a reply.
    pub partition: u16,
    pub body: &'a [u8],
}

pub enum FrameAction {
    Pass,
    Discard,
    /// The frame and all behind it wait until the link is repaired.
    Hold,
    /// Every connection is closed, and so is each new one until the link is repaired.
    Cut,
}

type Rule = Box<dyn FnMut(&LinkFrame<'_>) -> FrameAction + Send>;

#[derive(Default)]
struct LinkState {
    rule: Option<Rule>,
    is_cut: bool,
    is_holding: bool,
    is_dropped: bool,
    streams: Vec<TcpStream>,
}

impl LinkState {
    fn cut(&mut self) {
        self.is_cut = true;
        for stream in self.streams.drain(..) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

#[derive(Default)]
struct SharedLink {
    state: Mutex<LinkState>,
    repaired: Condvar,
}

pub struct Link {
    pub address: String,
    shared: Arc<SharedLink>,
}

impl Link {
    pub fn to(node: &Node) -> Self {
        let listener = TcpListener::bind((fresh_host(), 0)).unwrap();
        let link = Self {
            address: listener.local_addr().unwrap().to_string(),
            shared: Arc::default(),
        };
        let (shared, target) = (Arc::clone(&link.shared), node.address.clone());
        thread::spawn(move || {
            for (connection, near) in listener.incoming().flatten().enumerate() {
                let mut state = shared.state.lock().unwrap();
                if state.is_dropped {
                    return;
                }
                if !state.is_cut
                    && let Ok(far) = TcpStream::connect(&target)
                {
                    for (from, to, is_from_the_node) in [(&near, &far, false), (&far, &near, true)]
                    {
                        let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                        let shared = Arc::clone(&shared);
                        thread::spawn(move || {
                            let _ = shared.pass_on(&from, &to, (connection, is_from_the_node));
                            let _ = to.shutdown(Shutdown::Both);
                        });
                    }
                    state.streams.retain(|stream| stream.peer_addr().is_ok());
                    state.streams.extend([near, far]);
                }
            }
        });
        link
    }

    /// Calls `rule` on each frame from now on, to decide what happens to it.
    pub fn set_rule(&self, rule: impl FnMut(&LinkFrame<'_>) -> FrameAction + Send + 'static) {
        self.shared.state.lock().unwrap().rule = Some(Box::new(rule));
    }

    /// Lets the node send `count` more frames with `opcode`, and holds the later ones.
    pub fn hold_after(&self, count: usize, opcode: Opcode) {
        self.after(count, opcode, || FrameAction::Hold);
    }

    /// As `hold_after`, but the next such frame cuts the link.
    pub fn cut_after(&self, count: usize, opcode: Opcode) {
        self.after(count, opcode, || FrameAction::Cut);
    }

    fn after(&self, count: usize, opcode: Opcode, verdict: fn() -> FrameAction) {
        let mut seen = 0;
        self.set_rule(move |frame| {
            let counts = frame.is_from_the_node && frame.opcode == opcode;
            seen += usize::from(counts);
            if counts && seen > count {
                verdict()
            } else {
                FrameAction::Pass
            }
        });
    }

    pub fn cut(&self) {
        self.shared.state.lock().unwrap().cut();
    }

    pub fn until_holding(&self) {
        until(|| self.shared.state.lock().unwrap().is_holding);
    }

    /// Lets everything pass again.
    pub fn repair(&self) {
        let mut state = self.shared.state.lock().unwrap();
        (state.rule, state.is_cut, state.is_holding) = (None, false, false);
        self.shared.repaired.notify_all();
    }
}

impl SharedLink {
    fn pass_on(
        &self,
        mut from: &TcpStream,
        mut to: &TcpStream,
        (connection, is_from_the_node): (usize, bool),
    ) -> io::Result<()> {
        to.set_nodelay(true)?;
        loop {
            let mut frame = vec![0; 24];
            from.read_exact(&mut frame)?;
            let body_bytes = u32::from_be_bytes(frame[8..12].try_into().unwrap());
            frame.resize(24 + body_bytes as usize, 0);
            from.read_exact(&mut frame[24..])?;
            let passing = LinkFrame {
                connection,
                is_from_the_node,
                opcode: Opcode(frame[1]),
                partition: u16::from_be_bytes([frame[6], frame[7]]),
                body: &frame[24..],
            };
            let mut state = self.state.lock().unwrap();
            match state
                .rule
                .as_mut()
                .map_or(FrameAction::Pass, |rule| rule(&passing))
            {
                FrameAction::Pass => drop(state),
                FrameAction::Discard => continue,
                FrameAction::Hold => {
                    state.is_holding = true;
                    drop(self.repaired.wait_while(state, |state| state.is_holding));
                }
                FrameAction::Cut => {
                    state.cut();
                    return Ok(());
                }
            }
            to.write_all(&frame)?;
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock().unwrap();
        state.cut();
        (state.is_dropped, state.is_holding) = (true, false);
        self.shared.repaired.notify_all();
        drop(state);
        // This wakes the thread that accepts, so that it ends.
        let _ = TcpStream::connect(&self.address);
    }
}
