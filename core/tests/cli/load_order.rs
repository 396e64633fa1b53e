//! What `seqfeed load` sends and when, to a server whose answers the test decides.

#![cfg(feature = "memory")]

use std::io::Write as _;
use std::ops::Range;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use seqfeed::net::{
    Answer, Document, Documents, Key, Refusal, Server, ServerConfig, Write, Written,
};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Engine, Seqno};
use tokio::runtime::Runtime;
use tokio::sync::watch;

use crate::support::*;

/// Decides on a write from its key and the number of writes that came before it.
type Decide = Box<dyn Fn(&str, usize) -> Result<(), Refusal> + Send + Sync>;

struct ScriptedHost {
    decide: Decide,
    /// The key and value of each write that has arrived, and whether it was accepted.
    writes: Arc<Mutex<Vec<(String, String, bool)>>>,
    /// How many of the writes may be answered.
    answered: watch::Receiver<usize>,
}

impl Documents for ScriptedHost {
    fn get(&self, _: Key) -> Answer<Document> {
        Box::pin(async { Err(Refusal::NotFound) })
    }

    fn write(&self, write: Write) -> Answer<Written> {
        let [key, value] = [write.key.bytes, write.content.unwrap().value]
            .map(|bytes| String::from_utf8(bytes).unwrap());
        let mut writes = self.writes.lock().unwrap();
        let (number, mut answered) = (writes.len(), self.answered.clone());
        let outcome = (self.decide)(&key, number);
        writes.push((key, value, outcome.is_ok()));
        Box::pin(async move {
            let _ = answered.wait_for(|&count| count > number).await;
            outcome.map(|()| Written::new(1, Seqno(1), 1))
        })
    }
}

/// A load from standard input, whose server answers nothing until it is told to.
struct ScriptedLoad {
    load: Running,
    writes: Arc<Mutex<Vec<(String, String, bool)>>>,
    answered: watch::Sender<usize>,
    _server: (Runtime, Engine),
}

impl ScriptedLoad {
    fn start(
        options: &[&str],
        decide: impl Fn(&str, usize) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Self {
        let (writes, answered) = (Arc::default(), watch::Sender::new(0));
        let host = ScriptedHost {
            decide: Box::new(decide),
            writes: Arc::clone(&writes),
            answered: answered.subscribe(),
        };
        let (runtime, engine) = (
            Runtime::new().unwrap(),
            Engine::open(MemoryStore::new(), Config::new()).unwrap(),
        );
        let address = runtime.block_on(async {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap().to_string();
            let server = Server::new(&engine, ServerConfig::new("a").documents(host)).unwrap();
            tokio::spawn(server.serve(listener));
            address
        });
        let mut load = command(&["load", &address, "-", "--durability", "none"]);
        Self {
            load: Running::start(load.args(options).stdin(Stdio::piped())),
            writes,
            answered,
            _server: (runtime, engine),
        }
    }

    /// Returns once the load has parsed all of `lines`: it has read past them, into more blank lines
    /// than the pipe and its own buffers hold.
    fn feed(&mut self, lines: &str) {
        let blank_lines = (" ".repeat(4095) + "\n").repeat(512);
        let input = self.load.0.stdin.as_mut().unwrap();
        input.write_all(lines.as_bytes()).unwrap();
        input.write_all(blank_lines.as_bytes()).unwrap();
    }

    fn until_received(&self, count: usize) {
        until(|| self.writes.lock().unwrap().len() >= count);
    }

    /// Answers all, and returns the load's output and the keys and values that were accepted.
    fn finish(self) -> (std::process::Output, Vec<(String, String)>) {
        self.answered.send_replace(usize::MAX);
        let output = self.load.finish();
        let writes = std::mem::take(&mut *self.writes.lock().unwrap());
        let accepted = writes
            .into_iter()
            .filter(|(_, _, is_accepted)| *is_accepted);
        (
            output,
            accepted.map(|(key, value, _)| (key, value)).collect(),
        )
    }
}

fn documents(ids: Range<u32>) -> String {
    String::from_iter(ids.map(|id| format!("{{\"id\":{id}}}\n")))
}

/// Leaves the third write, of the key "2", unanswered, and sends `later` in a round of its own.
fn overlap_rounds(load: &mut ScriptedLoad, later: &str) {
    load.feed(&documents(0..1));
    load.until_received(1);
    load.feed(&documents(1..3));
    load.answered.send_replace(1);
    load.until_received(3);
    load.feed(later);
    load.answered.send_replace(2);
    load.until_received(3 + later.lines().count());
}

#[test]
fn a_round_is_sent_while_the_one_before_is_unanswered() {
    let mut load = ScriptedLoad::start(&["--key", "id"], |_, _| Ok(()));
    overlap_rounds(&mut load, &documents(3..5000));
    assert_eq!(printed(load.finish().0), "Loaded 5000 documents.\n");
}

#[test]
fn a_refused_write_is_repeated_unless_a_later_round_has_replaced_it() {
    let is_refused = |number| [2, 10].contains(&number);
    let decide = move |_: &str, number| {
        if is_refused(number) {
            Err(Refusal::Busy)
        } else {
            Ok(())
        }
    };
    let mut load = ScriptedLoad::start(&["--key", "id"], decide);
    let newer = r#"{"id":2,"is":"newer"}"#;
    overlap_rounds(&mut load, &format!("{}{newer}\n", documents(3..5000)));
    let (output, accepted) = load.finish();
    assert!(printed(output).starts_with("Loaded 5001 documents; 1 of them"));
    let values = |id: &str| {
        let of_key = accepted.iter().filter(|(key, _)| key == id);
        Vec::from_iter(of_key.map(|(_, value)| value.as_str()))
    };
    assert_eq!(values("2"), [newer]);
    assert_eq!(values("10"), [r#"{"id":10}"#]);
}

#[test]
fn a_failure_in_one_round_is_named_though_the_next_has_been_written() {
    let decide = |key: &str, _| {
        if key == "2" {
            Err(Refusal::Failed("no".into()))
        } else {
            Ok(())
        }
    };
    let mut load = ScriptedLoad::start(&["--key", "id"], decide);
    overlap_rounds(&mut load, &documents(3..5000));
    let message = error_message(load.finish().0);
    // The first line is followed by 512 blank ones.
    assert!(
        message.contains("line 515: no. Loaded 2 documents before that line"),
        "{message}"
    );
}

/// Loads "start", and then one round of so many lines, which go round 10,000 keys.
fn large_round(
    lines: u32,
    options: &[&str],
    decide: fn(&str, usize) -> Result<(), Refusal>,
) -> (std::process::Output, Vec<(String, String)>) {
    let mut load = ScriptedLoad::start(options, decide);
    let line =
        |key: &str, value| format!(r#"{{"op":"put","key":"{key}","value":"{value:05}"}}"#) + "\n";
    load.feed(&line("start", 0));
    load.until_received(1);
    load.feed(&String::from_iter(
        (0..lines).map(|n| line(&format!("{:04}", n * 7919 % 10_000), n)),
    ));
    load.finish()
}

#[test]
fn a_large_round_is_sent_in_the_order_of_its_keys_and_each_keys_values_keep_theirs() {
    let (output, accepted) = large_round(20_000, &["--key", "key"], |_, _| Ok(()));
    assert!(printed(output).starts_with("Loaded 20001 documents; 10000 of them"));
    assert_eq!(accepted.len(), 20_001);
    assert!(accepted[1..].is_sorted());
}

#[test]
fn changes_and_a_load_in_order_are_not_sorted() {
    for options in [&["--from-tail"][..], &["--key", "key", "--in-order"]] {
        let (output, accepted) = large_round(20_000, options, |_, _| Ok(()));
        printed(output);
        let keys = accepted[1..]
            .iter()
            .map(|(key, _)| key.parse::<u32>().unwrap());
        assert!(keys.eq((0..20_000).map(|n| n * 7919 % 10_000)));
    }
}

#[test]
fn a_sorted_round_that_fails_counts_only_the_lines_before_the_first_unwritten_one() {
    // The round starts with the keys 0000, 7919, 5838, 3757, 1676 and 9595.
    let decide = |key: &str, _| match key.parse::<u32>() {
        Ok(9000..) => Err(Refusal::Failed("no".into())),
        _ => Ok(()),
    };
    let message = error_message(large_round(20_000, &["--key", "key"], decide).0);
    assert!(
        message.contains("line 519: no. Loaded 6 documents before that line"),
        "{message}"
    );
}

#[test]
fn a_sorted_round_that_fails_before_it_is_all_sent_names_the_refused_line() {
    let decide = |key: &str, _| match key {
        "0001" => Err(Refusal::Failed("no".into())),
        _ => Ok(()),
    };
    let message = error_message(large_round(40_000, &["--key", "key"], decide).0);
    assert!(
        message.contains("line 8193: no. Loaded 2 documents before line 515"),
        "{message}"
    );
}
