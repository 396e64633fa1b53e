//! Helpers that start real nodes as child processes, run commands, and check their output.

#![allow(dead_code, reason = "two test programs share it")]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use serde_json::Value;

pub use crate::process::*;
pub use crate::raw::*;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_seqfeed");
/// A node's file, in its folder.
pub const DATA: &str = "data/seqfeed.redb";

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    for name in ["SEQFEED_USER", "SEQFEED_PASSWORD", "SEQFEED_TLS_CA"] {
        command.env_remove(name);
    }
    command
}

pub fn with_input(arguments: &[&str], input: &[u8]) -> Output {
    let mut running = Running::start(command(arguments).stdin(Stdio::piped()));
    // A command that fails need not read it all.
    let _ = running.0.stdin.as_mut().unwrap().write_all(input);
    running.finish()
}

#[track_caller]
pub fn printed(output: Output) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn error_message(output: Output) -> String {
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
pub fn ok(arguments: &[&str]) -> String {
    printed(with_input(arguments, b""))
}

#[track_caller]
pub fn fails(arguments: &[&str], expected: &str) {
    let message = error_message(with_input(arguments, b""));
    assert!(message.contains(expected), "{message}");
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// A reader of `tail`, which keeps each key's partition and value.
#[derive(Default)]
pub struct Mirror(BTreeMap<String, (Value, String)>);

impl Mirror {
    pub fn apply(&mut self, printed: &str) -> &mut Self {
        for line in json_lines(printed) {
            let field = |name: &str| line[name].as_str().unwrap().to_owned();
            let partition = line["partition"].clone();
            match &*field("op") {
                "put" => _ = self.0.insert(field("key"), (partition, field("value"))),
                "delete" => _ = self.0.remove(&field("key")),
                "rollback" => self.0.retain(|_, (other, _)| *other != partition),
                "missing_versions" => {}
                other => panic!("{other}"),
            }
        }
        self
    }

    pub fn documents(&self) -> BTreeMap<String, String> {
        self.0
            .iter()
            .map(|(key, (_, value))| (key.clone(), value.clone()))
            .collect()
    }
}

/// A `tail` that prints to files.
pub struct Tail {
    pub running: Running,
    out: PathBuf,
    errors: PathBuf,
    _folder: tempfile::TempDir,
}

impl Tail {
    pub fn start(arguments: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [out, errors] = ["out", "errors"].map(|name| folder.path().join(name));
        let mut command = command(&[&["tail"], arguments].concat());
        command.stdout(File::create(&out).unwrap());
        Self {
            running: Running::start(command.stderr(File::create(&errors).unwrap())),
            out,
            errors,
            _folder: folder,
        }
    }

    pub fn lines(&self) -> String {
        let mut lines = fs::read_to_string(&self.out).unwrap();
        lines.truncate(lines.rfind('\n').map_or(0, |end| end + 1));
        lines
    }

    pub fn errors(&self) -> String {
        fs::read_to_string(&self.errors).unwrap()
    }

    #[track_caller]
    pub fn until_it_has(&mut self, documents: &BTreeMap<String, String>) {
        until(|| {
            assert_eq!(
                self.running.0.try_wait().unwrap(),
                None,
                "{}",
                self.errors()
            );
            Mirror::default().apply(&self.lines()).documents() == *documents
        });
    }

    pub fn stop(self) {
        self.running.signal("TERM");
        let code = self.running.finish().status.code();
        assert_eq!(
            code,
            Some(0),
            "{}",
            fs::read_to_string(self.errors).unwrap()
        );
    }
}

/// Returns a loopback host that no other node of any run has, so a restart finds its port free.
pub fn fresh_host() -> String {
    static NODES: AtomicU32 = AtomicU32::new(0);
    let node = NODES.fetch_add(1, Relaxed);
    let [_, _, high, low] = std::process::id().to_be_bytes();
    // A run has more nodes than one byte can number, so they take two bits of the first.
    let first = 128 | (node / 254 % 4) << 5 | u32::from(high) & 31;
    format!("127.{first}.{low}.{}", 1 + node % 254)
}

pub struct Node {
    running: Option<Running>,
    pub folder: tempfile::TempDir,
    pub address: String,
    pub http: String,
}

impl Node {
    /// Returns a node that has not been started.
    pub fn new() -> Self {
        let address = format!("{}:0", fresh_host());
        Self {
            running: None,
            folder: tempfile::tempdir().unwrap(),
            address,
            http: String::new(),
        }
    }

    pub fn with(options: &[&str]) -> Self {
        let mut node = Self::new();
        node.start(options);
        node
    }

    pub fn single() -> Self {
        Self::with(&["--name", "a", "--partitions", "1"])
    }

    /// Starts "a", which is active, and its replica "b", which it needs for a majority.
    pub fn pair(partitions: &str) -> (Self, Self) {
        let start =
            |options: [&str; 4]| Self::with(&[&options[..], &["--memory-mib", "2"]].concat());
        let a = start(["--name", "a", "--partitions", partitions]);
        let b = start(["--name", "b", "--replica-of", &a.address]);
        ok(&["topology", &a.address, "a", "b"]);
        (a, b)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn serve_command(&self, options: &[&str]) -> Command {
        let data = self.path("data");
        let mut command = command(&["serve", "--data", text(&data), "--listen", &self.address]);
        command.args(options);
        command
    }

    pub fn start(&mut self, options: &[&str]) {
        self.start_as(&mut self.serve_command(options));
    }

    pub fn start_as(&mut self, command: &mut Command) {
        self.spawn(command);
        self.until_listening();
    }

    /// Starts the node, and does not wait for it.
    pub fn spawn(&mut self, command: &mut Command) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path("log"))
            .unwrap();
        self.running = Some(Running::start(command.stdout(Stdio::piped()).stderr(log)));
    }

    pub fn until_listening(&mut self) {
        let mut line = String::new();
        BufReader::new(self.running.as_mut().unwrap().0.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        let addresses = line
            .split_once(" is listening on ")
            .and_then(|(_, rest)| rest.trim().split_once(", with HTTP on "));
        let (address, http) =
            addresses.unwrap_or_else(|| panic!("the node did not start: {}", self.log()));
        (self.address, self.http) = (address.to_owned(), http.to_owned());
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn process(&self) -> &Running {
        self.running.as_ref().unwrap()
    }

    /// Suspends the process until it is sent SIGCONT.
    pub fn pause(&self) {
        self.process().signal("STOP");
        let threads = || {
            fs::read_dir(format!("/proc/{}/task", self.process().0.id()))
                .unwrap()
                .flatten()
        };
        until(|| {
            threads().all(|thread| {
                fs::read_to_string(thread.path().join("stat"))
                    .is_ok_and(|stat| stat.contains(") T "))
            })
        });
    }

    /// Kills the node with SIGKILL. Panics if it has already exited.
    pub fn kill(&mut self) {
        let exited = self.running.take().unwrap().0.try_wait().unwrap();
        assert_eq!(exited, None, "{}", self.log());
    }

    /// Waits for the node to exit.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.running.take().unwrap().finish().status.code()
    }

    pub fn stop(&mut self) {
        self.process().signal("TERM");
        assert_eq!(printed(self.running.take().unwrap().finish()), "Stopped.\n");
    }

    pub fn put(&self, key: &str, value: &str) {
        ok(&["put", &self.address, key, value]);
    }

    /// Writes without waiting for a replica, even with a topology.
    pub fn put_plainly(&self, key: &str, value: &str) {
        ok(&["put", &self.address, key, value, "--durability", "none"]);
    }

    pub fn documents(&self) -> BTreeMap<String, String> {
        Mirror::default()
            .apply(&ok(&["tail", &self.address, "--to-now"]))
            .documents()
    }

    /// Returns one field of each partition's status.
    pub fn each(&self, field: &str) -> Vec<Value> {
        let status = json_lines(&ok(&["status", &self.address, "--json"])).remove(0);
        status["partitions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|partition| partition[field].clone())
            .collect()
    }

    pub fn all_are(&self, field: &str, value: impl Into<Value>) -> bool {
        let value = value.into();
        self.each(field).iter().all(|each| *each == value)
    }

    pub fn until_caught_up_with(&self, source: &Self) {
        until(|| {
            self.all_are("streaming", true)
                && self.each("durable_seqno") == source.each("high_seqno")
        });
    }

    pub fn until_synced(&self) {
        until(|| self.each("durable_seqno") == self.each("high_seqno"));
    }

    /// Returns the status code and the body.
    pub fn http_get(&self, path: &str) -> (u16, String) {
        let (mut stream, mut response) = (TcpStream::connect(&self.http).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: node\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        (
            response[9..12].parse().unwrap(),
            response.split_once("\r\n\r\n").unwrap().1.to_owned(),
        )
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The log of {}:\n{}", self.address, self.log());
        }
    }
}
