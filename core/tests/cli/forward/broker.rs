//! A `nats-server` as a child process, and a reader of its stream.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use async_nats::ConnectOptions;
use async_nats::jetstream::consumer::{DeliverPolicy, pull::OrderedConfig};
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::{Config, DiscardPolicy};
use async_nats::jetstream::{self, Context};
use futures_util::StreamExt;
use serde_json::Value;

use crate::operator::free_address;
use crate::support::*;

pub const SUBJECT: &str = "db.changes";
pub const STREAM: &str = "db_changes";

/// Returns the settings with which `forward` would create the stream.
pub fn stream_config() -> Config {
    Config {
        name: STREAM.to_owned(),
        subjects: vec![format!("{SUBJECT}.*")],
        discard: DiscardPolicy::New,
        ..Config::default()
    }
}

pub struct Broker {
    running: Option<Running>,
    folder: tempfile::TempDir,
    pub address: String,
}

impl Broker {
    /// Returns a broker that has not been started.
    pub fn new() -> Self {
        Self {
            running: None,
            folder: tempfile::tempdir().unwrap(),
            address: free_address(),
        }
    }

    pub fn with(settings: &str) -> Self {
        let mut broker = Self::new();
        broker.start(settings);
        broker
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `settings` are lines of its configuration file.
    pub fn start(&mut self, settings: &str) {
        let (file, log, store) = (self.path("conf"), self.path("log"), self.path("store"));
        let common = format!(
            "listen: {:?}\njetstream {{ store_dir: {store:?} }}",
            self.address
        );
        fs::write(&file, format!("{common}\n{settings}\n")).unwrap();
        let mut command = Command::new("nats-server");
        command
            .arg("-c")
            .arg(file)
            .stderr(File::create(&log).unwrap());
        let running = self.running.insert(Running::start(&mut command));
        until(|| {
            let log = fs::read_to_string(&log).unwrap();
            assert_eq!(running.0.try_wait().unwrap(), None, "{log}");
            log.contains("Server is ready")
        });
    }

    pub fn kill(&mut self) {
        assert_eq!(self.running.take().unwrap().0.try_wait().unwrap(), None);
    }

    /// Waits for the process to exit.
    pub fn wait(&mut self) {
        self.running.take().unwrap().finish();
    }

    pub fn signal(&self, name: &str) {
        self.running.as_ref().unwrap().signal(name);
    }

    pub fn ask<T>(&self, question: impl AsyncFnOnce(Context) -> T) -> T {
        block_on(async {
            let client = ConnectOptions::new().connect(&self.address).await.unwrap();
            let mut context = jetstream::new(client);
            context.set_timeout(DEADLINE);
            tokio::time::timeout(DEADLINE, question(context))
                .await
                .unwrap()
        })
    }

    pub fn create(&self, config: Config) {
        self.ask(async |it| drop(it.create_stream(config).await.unwrap()));
    }

    pub fn update(&self, config: Config) {
        self.ask(async |it| drop(it.update_stream(config).await.unwrap()));
    }

    pub fn delete(&self) {
        self.ask(async |it| assert!(it.delete_stream(STREAM).await.unwrap().success));
    }

    /// Returns how many messages the stream holds, or zero if there is no stream.
    pub fn messages(&self) -> u64 {
        let stream = self.ask(async |it| it.get_stream(STREAM).await);
        stream.map_or(0, |stream| stream.cached_info().state.messages)
    }

    pub fn message_at(&self, sequence: u64) -> StreamMessage {
        self.ask(async |it| {
            let stream = it.get_stream(STREAM).await.unwrap();
            stream.get_raw_message(sequence).await.unwrap()
        })
    }

    pub fn line_at(&self, sequence: u64) -> Value {
        serde_json::from_slice(&self.message_at(sequence).payload).unwrap()
    }

    pub fn replay(&self) -> Replay {
        let mut replay = Replay::default();
        replay.catch_up(self);
        replay
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(work)
}

/// A consumer. It checks that each partition's seqnos rise, so that no change is late or repeated.
#[derive(Default)]
pub struct Replay {
    sequence: u64,
    seqnos: BTreeMap<u64, u64>,
    mirror: Mirror,
    pub lines: Vec<String>,
    pub rollbacks: usize,
}

impl Replay {
    /// Reads the messages that are new. No message may have been removed before it was read.
    pub fn catch_up(&mut self, broker: &Broker) -> &Self {
        broker.ask(async |context| {
            let stream = context.get_stream(STREAM).await.unwrap();
            let config = OrderedConfig {
                deliver_policy: DeliverPolicy::ByStartSequence {
                    start_sequence: self.sequence + 1,
                },
                ..OrderedConfig::default()
            };
            let count = stream.cached_info().state.messages as usize - self.lines.len();
            let consumer = stream.create_consumer(config).await.unwrap();
            let mut messages = consumer.messages().await.unwrap().take(count);
            while let Some(message) = messages.next().await {
                let message = message.unwrap();
                self.sequence = message.info().unwrap().stream_sequence;
                self.apply(&message.subject, str::from_utf8(&message.payload).unwrap());
            }
        });
        self
    }

    fn apply(&mut self, subject: &str, body: &str) {
        let line: Value = serde_json::from_str(body).unwrap();
        let [partition, seqno] = ["partition", "seqno"].map(|name| line[name].as_u64().unwrap());
        assert_eq!(subject, format!("{SUBJECT}.{partition}"));
        let last = self.seqnos.insert(partition, seqno).unwrap_or(0);
        match line["op"] == "rollback" {
            true => self.rollbacks += 1,
            false => assert!(last < seqno, "after seqno {last} comes {body}"),
        }
        self.mirror.apply(body);
        self.lines.push(body.to_owned());
    }

    #[track_caller]
    pub fn assert_equals(&self, node: &Node) {
        let (replayed, stored) = (self.mirror.documents(), node.documents());
        let mut keys = stored.keys().chain(replayed.keys());
        let differing = keys.find(|&key| replayed.get(key) != stored.get(key));
        assert_eq!(differing, None, "the stream differs from the store");
    }
}
