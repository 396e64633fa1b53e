//! `seqfeed forward`. The tests that need `nats-server` are ignored, and `.ci/nats` runs them.

mod access;
mod broker;
mod kills;
mod limits;
mod resuming;
mod unanswered;

use std::fs::{self, File};
use std::process::{Command, Output};

use serde_json::json;

use crate::support::*;
use broker::{Broker, SUBJECT};

/// The arguments of a `forward` that can be run many times.
struct Forwarder {
    arguments: Vec<String>,
    folder: tempfile::TempDir,
}

impl Forwarder {
    /// Keeps its position in a file, or with `is_named` under a name.
    fn new(nodes: &str, url: &str, is_named: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("position");
        let resume = match is_named {
            true => ["--subscriber", "nats"],
            false => ["--position", text(&file)],
        };
        let arguments = ["forward", nodes, "--nats", url, "--subject", SUBJECT];
        let arguments = Vec::from_iter(arguments.into_iter().chain(resume).map(String::from));
        Self { arguments, folder }
    }

    fn between(node: &Node, broker: &Broker) -> Self {
        Self::new(&node.address, &broker.address, false)
    }

    fn command(&self, options: &[&str]) -> Command {
        let mut command = command(&[]);
        command.args(&self.arguments).args(options);
        command
    }

    fn run_to_now(&self, options: &[&str]) -> Output {
        Running::start(self.command(options).arg("--to-now")).finish()
    }

    #[track_caller]
    fn catch_up(&self, options: &[&str]) {
        assert_eq!(printed(self.run_to_now(options)), "");
    }

    #[track_caller]
    fn fails(&self, options: &[&str], expected: &str) -> String {
        let message = error_message(self.run_to_now(options));
        assert!(message.contains(expected), "{message}");
        message
    }

    fn start(&self, options: &[&str]) -> Running {
        let log = File::create(self.folder.path().join("log")).unwrap();
        Running::start(self.command(options).stderr(log))
    }

    /// Returns what the run that was started last has said.
    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// Waits for `condition`, and fails if `running` exits meanwhile.
    #[track_caller]
    fn runs_until(&self, running: &mut Running, mut condition: impl FnMut() -> bool) {
        until(|| {
            assert_eq!(running.0.try_wait().unwrap(), None, "{}", self.log());
            condition()
        });
    }

    #[track_caller]
    fn until_it_says(&self, running: &mut Running, words: &str) {
        self.runs_until(running, || self.log().contains(words));
    }

    #[track_caller]
    fn assert_exits(&self, running: Running, code: i32) {
        assert_eq!(running.finish().status.code(), Some(code), "{}", self.log());
    }
}

#[test]
fn a_subject_with_a_wildcard_or_a_space_is_refused_and_so_is_a_run_with_no_position() {
    let address = crate::operator::free_address();
    let forward = ["forward", &address, "--nats", &address, "--subject"];
    for subject in ["", "a.*", "a.>", "a b", "a\r\nPUB", "a..b", "a.", "$JS.API"] {
        let arguments = [&forward[..], &[subject, "--subscriber", "s"]].concat();
        fails(&arguments, "give words of ASCII letters");
    }
    fails(
        &[&forward[..], &["a"]].concat(),
        "--position <FILE>|--subscriber <NAME>",
    );
}

#[test]
#[ignore = "it needs nats-server"]
fn the_bodies_are_the_lines_of_tail_and_no_key_reaches_a_subject() {
    let (node, broker) = (Node::active(), Broker::with(""));
    for key in ["a.b", "*", ">", "a b\r\nPUB x 0\r\n"] {
        node.put(key, "{\"n\": 1}");
    }
    let forwarder = Forwarder::between(&node, &broker);
    forwarder.catch_up(&[]);
    node.put("later", "text");
    forwarder.catch_up(&[]);
    forwarder.catch_up(&[]);
    let (mut bodies, tail) = (
        broker.replay().lines,
        ok(&["tail", &node.address, "--to-now"]),
    );
    let mut lines = Vec::from_iter(tail.lines());
    bodies.sort();
    lines.sort();
    assert_eq!(bodies, lines);
    let stream = broker.ask(async |it| it.get_stream(broker::STREAM).await.unwrap());
    assert_eq!(
        stream.cached_info().config.discard,
        broker::stream_config().discard
    );
}

#[test]
#[ignore = "it needs nats-server"]
fn it_takes_the_filters_and_the_formats_of_tail() {
    let node = Node::with(&["--partitions", "1", "--collection", "orders"]);
    let broker = Broker::with("");
    node.put("a1", "0");
    for key in ["a2", "b"] {
        ok(&["put", &node.address, key, "[1]", "--collection", "orders"]);
    }
    let filter = ["--collection", "orders", "--prefix", "a"];
    let format = ["--json-values", "--collection-names"];
    Forwarder::between(&node, &broker).catch_up(&[&filter[..], &format].concat());
    assert_eq!(broker.messages(), 1);
    let line = broker.line_at(1);
    let fields = ["key", "value", "collection_name"].map(|name| line[name].clone());
    assert_eq!(fields, [json!("a2"), json!([1]), json!("orders")]);
}

#[test]
#[ignore = "it needs nats-server"]
fn with_a_list_of_addresses_it_follows_a_move_and_outlasts_a_node() {
    let ((mut a, b), broker) = (Node::pair("4"), Broker::with(""));
    let nodes = format!("{},{}", a.address, b.address);
    let forwarder = Forwarder::new(&nodes, &broker.address, false);
    let mut running = forwarder.start(&[]);
    a.load_durably(0..20);
    forwarder.runs_until(&mut running, || broker.messages() == 20);
    ok(&["move", &a.address, &b.address]);
    a.stop();
    b.load_plainly(20..40);
    forwarder.runs_until(&mut running, || broker.messages() >= 40);
    running.signal("TERM");
    forwarder.assert_exits(running, 0);
    broker.replay().assert_equals(&b);
}
