//! A TCP proxy for any protocol, which can fail for some of its callers and not for others.
//!
//! A node has one address for all that call it, so a caller is known by the process that owns the
//! other end of its connection.
//!
//! A proxy ends TCP at each side, so it cannot drop packets. It holds bytes, and the end of a stream,
//! until it is repaired. The sender's system has them acknowledged, so only the program's own
//! timeouts notice. "One way" means that bytes are held in one direction, or that one of two nodes
//! cannot call the other. A real link that loses one direction would soon stall the other too.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::thread;

use crate::support::fresh_host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Every connection is closed, and so is each new one.
    Cut,
    /// Nothing passes, and nothing is closed.
    BlackHole,
    /// Nothing passes from the caller.
    NoRequests,
    /// Nothing passes to the caller.
    NoReplies,
}

#[derive(Clone, Copy, Debug)]
pub enum Caller {
    Anyone,
    Process(u32),
}

struct Connection {
    near: TcpStream,
    far: TcpStream,
    /// The caller's socket. Finding it is slow, so that waits until a rule names a process.
    socket: OnceLock<Option<PathBuf>>,
    /// The processes that have been asked about, and whether each is the caller.
    owners: Mutex<Vec<(u32, bool)>>,
}

#[derive(Default)]
struct ProxyState {
    rules: Vec<(Caller, Failure)>,
    connections: Vec<Weak<Connection>>,
    is_dropped: bool,
}

#[derive(Default)]
struct SharedProxy {
    state: Mutex<ProxyState>,
    changed: Condvar,
}

pub struct Proxy {
    pub address: String,
    shared: Arc<SharedProxy>,
}

/// Returns what `/proc` calls the socket at the other end of `stream`.
fn peer_socket(stream: &TcpStream) -> Option<PathBuf> {
    let hex = |address| match address {
        Ok(SocketAddr::V4(it)) => {
            let host = u32::from_ne_bytes(it.ip().octets());
            Some(format!("{host:08X}:{:04X}", it.port()))
        }
        _ => None,
    };
    let ends = format!("{} {}", hex(stream.peer_addr())?, hex(stream.local_addr())?);
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let row = table.lines().find(|row| row.contains(&ends))?;
    Some(format!("socket:[{}]", row.split_whitespace().nth(9)?).into())
}

impl Connection {
    fn is_from(&self, caller: Caller) -> bool {
        let Caller::Process(id) = caller else {
            return true;
        };
        let mut owners = self.owners.lock().unwrap();
        if !owners.iter().any(|&(known, _)| known == id) {
            let socket = self.socket.get_or_init(|| peer_socket(&self.near));
            let files = fs::read_dir(format!("/proc/{id}/fd")).into_iter().flatten();
            let mut targets = files.flatten().flat_map(|it| fs::read_link(it.path()));
            owners.push((id, targets.any(|target| Some(target) == *socket)));
        }
        owners.contains(&(id, true))
    }

    fn close(&self) {
        let _ = self.near.shutdown(Shutdown::Both);
        let _ = self.far.shutdown(Shutdown::Both);
    }
}

impl ProxyState {
    fn has(&self, failures: &[Failure], connection: &Connection) -> bool {
        (self.rules.iter())
            .any(|(caller, failure)| failures.contains(failure) && connection.is_from(*caller))
    }
}

impl SharedProxy {
    fn pass_on(&self, connection: &Connection, held_by: Failure) {
        let (mut from, mut to) = match held_by {
            Failure::NoRequests => (&connection.near, &connection.far),
            _ => (&connection.far, &connection.near),
        };
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 16 << 10];
        loop {
            let count = from.read(&mut buffer).unwrap_or(0);
            let is_held = |it: &mut ProxyState| it.has(&[Failure::BlackHole, held_by], connection);
            drop(self.changed.wait_while(self.state.lock().unwrap(), is_held));
            if count == 0 || to.write_all(&buffer[..count]).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }
}

impl Proxy {
    pub fn to(target: &str) -> Self {
        let listener = TcpListener::bind((fresh_host(), 0)).unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            shared: Arc::default(),
        };
        let (shared, target) = (Arc::clone(&proxy.shared), target.to_owned());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let far = TcpStream::connect(&target);
                let mut state = shared.state.lock().unwrap();
                if state.is_dropped {
                    return;
                }
                let Ok(far) = far else { continue };
                let connection = Arc::new(Connection {
                    near,
                    far,
                    socket: OnceLock::new(),
                    owners: Mutex::default(),
                });
                if state.has(&[Failure::Cut], &connection) {
                    continue;
                }
                state.connections.retain(|it| it.strong_count() > 0);
                state.connections.push(Arc::downgrade(&connection));
                for held_by in [Failure::NoRequests, Failure::NoReplies] {
                    let (shared, connection) = (Arc::clone(&shared), Arc::clone(&connection));
                    thread::spawn(move || shared.pass_on(&connection, held_by));
                }
            }
        });
        proxy
    }

    /// Adds a failure, which lasts until the repair.
    pub fn fail(&self, caller: Caller, failure: Failure) {
        let mut state = self.shared.state.lock().unwrap();
        state.rules.push((caller, failure));
        let open = state.connections.iter().flat_map(Weak::upgrade);
        (open.filter(|it| state.has(&[Failure::Cut], it))).for_each(|it| it.close());
    }

    /// Ends every failure. What was held arrives now, even if its sender has gone.
    pub fn repair(&self) {
        self.shared.state.lock().unwrap().rules.clear();
        self.shared.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.state.lock().unwrap().is_dropped = true;
        self.fail(Caller::Anyone, Failure::Cut);
        self.repair();
        // This wakes the thread that accepts, so that it ends.
        let _ = TcpStream::connect(&self.address);
    }
}

#[test]
fn a_failure_for_one_process_spares_the_others() {
    use crate::support::*;

    let node = Node::single();
    let proxy = Proxy::to(&node.address);
    let mut own = Raw::connect(&proxy.address);
    assert_eq!(own.role(0), 1);
    proxy.fail(Caller::Process(std::process::id()), Failure::Cut);
    assert!(own.receive().is_none());
    assert!(Raw::connect(&proxy.address).receive().is_none());
    ok(&["put", &proxy.address, "k", "v"]);
    proxy.repair();
    assert_eq!(Raw::connect(&proxy.address).role(0), 1);
}
