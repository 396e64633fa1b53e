//! NATS JetStream: a server of our own on loopback, and a bare async-nats publisher.
//!
//! The publisher has its messages ready, and sends them without waiting for any acknowledgement. It
//! reads those from one subscription, which costs less than the future that `jetstream` gives for each.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_nats::header::{NATS_EXPECTED_LAST_MESSAGE_ID, NATS_MESSAGE_ID};
use async_nats::jetstream::consumer::pull::OrderedConfig;
use async_nats::jetstream::stream::{Config, DiscardPolicy};
use async_nats::{ConnectOptions, HeaderMap, Message, Subject, jetstream};
use futures_util::StreamExt;
use tempfile::TempDir;

use crate::process::{Process, wait_until};

/// The name of the stream, and the prefix of its subjects.
pub const STREAM: &str = "changes";

/// A `nats-server` process, which is stopped on drop.
#[derive(Debug)]
pub struct Nats {
    pub address: String,
    _process: Process,
    _folder: TempDir,
}

/// Returns a sum of the subjects and the bodies that does not depend on their order.
pub fn checksum<'a>(messages: impl Iterator<Item = (&'a str, &'a [u8])>) -> u64 {
    let hashes = messages.map(|message| {
        let mut hasher = DefaultHasher::new();
        message.hash(&mut hasher);
        hasher.finish()
    });
    hashes.fold(0, u64::wrapping_add)
}

impl Nats {
    /// Returns `None` if the server is not installed.
    pub fn start() -> Result<Option<Self>> {
        let folder = tempfile::tempdir()?;
        let log = folder.path().join("log");
        // Debian's is not on the path of a user other than root.
        for program in ["nats-server", "/usr/sbin/nats-server"] {
            let mut command = Command::new(program);
            command.args([
                "--jetstream",
                "--addr",
                "127.0.0.1",
                "--port",
                "-1",
                "--store_dir",
            ]);
            let process = match command
                .arg(folder.path())
                .stderr(File::create(&log)?)
                .spawn()
            {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                child => Process(child?),
            };
            let mut said = String::new();
            wait_until("nats-server is ready", || {
                said = fs::read_to_string(&log)?;
                Ok(said.contains("Server is ready"))
            })?;
            let address = (said.lines()).find_map(|line| line.split_once("client connections on "));
            return Ok(Some(Self {
                address: address.context("nats-server has no address")?.1.to_owned(),
                _process: process,
                _folder: folder,
            }));
        }
        Ok(None)
    }

    async fn jetstream(&self) -> Result<jetstream::Context> {
        Ok(jetstream::new(async_nats::connect(&self.address).await?))
    }

    /// Creates the stream as `seqfeed forward` would.
    pub async fn create_stream(&self) -> Result<()> {
        let config = Config {
            name: STREAM.to_owned(),
            subjects: vec![format!("{STREAM}.*")],
            discard: DiscardPolicy::New,
            ..Config::default()
        };
        Ok(self
            .jetstream()
            .await?
            .create_stream(config)
            .await
            .map(drop)?)
    }

    /// Returns all the stream's messages, and deletes it.
    pub async fn take_stream(&self) -> Result<Vec<Message>> {
        let jetstream = self.jetstream().await?;
        let stream = jetstream.get_stream(STREAM).await?;
        let count = stream.cached_info().state.messages as usize;
        let consumer = stream.create_consumer(OrderedConfig::default()).await?;
        let (mut messages, mut taken) = (consumer.messages().await?.take(count), Vec::new());
        while let Some(message) = messages.next().await {
            taken.push(message?.message);
        }
        drop(messages);
        jetstream.delete_stream(STREAM).await?;
        Ok(taken)
    }

    /// Publishes `messages` again, with their subjects, bodies and ids. Returns the time from the
    /// first one's start to the last one's acknowledgement.
    pub async fn publish(&self, messages: &[Message]) -> Result<Duration> {
        let options = ConnectOptions::new().subscription_capacity(messages.len());
        let client = options.connect(&self.address).await?;
        let inbox = Subject::from(client.new_inbox());
        let answers = client.subscribe(inbox.clone()).await?;
        let ready = Vec::from_iter(messages.iter().map(|message| {
            let mut headers = HeaderMap::new();
            for name in [NATS_MESSAGE_ID, NATS_EXPECTED_LAST_MESSAGE_ID] {
                if let Some(value) =
                    (message.headers.as_ref()).and_then(|all| all.get(name.clone()))
                {
                    headers.insert(name, value.clone());
                }
            }
            (message.subject.clone(), headers, message.payload.clone())
        }));
        let sending = async {
            for (subject, headers, body) in ready {
                (client.publish_with_reply_and_headers(subject, inbox.clone(), headers, body))
                    .await?;
            }
            anyhow::Ok(())
        };
        let start = Instant::now();
        let (sent, answered) = tokio::join!(sending, answers.take(messages.len()).count());
        let elapsed = start.elapsed();
        sent?;
        ensure!(answered == messages.len(), "the broker has not answered");
        Ok(elapsed)
    }
}
