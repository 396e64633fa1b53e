//! Writers that know which values each key may have after a crash.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use seqfeed::net::{Client, ClientConfig, Content, Key, Refusal, Write};
use seqfeed::{DurabilityLevel, Requirement};

use crate::support::{Node, until};

const KEYS: usize = 400;

/// A key's value, or `None` if the key is deleted.
type KeyValue = Option<String>;

#[derive(Clone, Debug)]
struct History {
    /// The key's last acknowledged value, and those that were tried after it with no clear reply.
    since_acknowledged: Vec<KeyValue>,
    /// The same, starting from the last value that a replica is known to have.
    since_replicated: Vec<KeyValue>,
}

impl History {
    fn settled(state: KeyValue) -> Self {
        Self {
            since_acknowledged: vec![state.clone()],
            since_replicated: vec![state],
        }
    }
}

pub struct Model {
    keys: Vec<History>,
    random: fastrand::Rng,
    versions: u64,
    has_durable_writes: bool,
    pub acknowledged: usize,
}

pub struct Load {
    writer: JoinHandle<Model>,
    is_over: Arc<AtomicBool>,
    acknowledged: Arc<AtomicUsize>,
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(work)
}

impl Model {
    pub fn new(seed: u64, has_durable_writes: bool) -> Self {
        Self {
            keys: vec![History::settled(None); KEYS],
            random: fastrand::Rng::with_seed(seed),
            versions: 0,
            has_durable_writes,
            acknowledged: 0,
        }
    }

    /// Writes to every node that answers, so that it finds a partition wherever that has moved.
    pub fn start(mut self, nodes: &[&Node]) -> Load {
        let addresses = Vec::from_iter(nodes.iter().map(|node| node.address.clone()));
        let (is_over, acknowledged) = (
            Arc::new(AtomicBool::new(false)),
            Arc::new(AtomicUsize::new(0)),
        );
        let shared = (Arc::clone(&is_over), Arc::clone(&acknowledged));
        let writer = thread::spawn(move || {
            block_on(async {
                let mut clients = Vec::new();
                for address in addresses {
                    clients.extend(Client::connect(&address, &ClientConfig::new()).await);
                }
                let before = self.acknowledged;
                while !shared.0.load(SeqCst) && !clients.is_empty() {
                    let index = self.random.usize(..clients.len());
                    if !self.write_some(&mut clients[index]).await {
                        clients.remove(index);
                    }
                    shared.1.store(self.acknowledged - before, SeqCst);
                }
            });
            self
        });
        Load {
            writer,
            is_over,
            acknowledged,
        }
    }

    /// Whether the node is still there.
    async fn write_some(&mut self, client: &mut Client) -> bool {
        let (first, has_durable) = (
            self.random.usize(..KEYS),
            self.has_durable_writes && self.random.bool(),
        );
        let mut planned = Vec::new();
        for key in (first..first + self.random.usize(1..60)).map(|key| key % KEYS) {
            self.versions += 1;
            let padding = if self.random.u8(..20) == 0 {
                20_000
            } else {
                200
            };
            let state = (self.random.u8(..6) > 0).then(|| {
                format!(
                    "{}{}",
                    self.versions,
                    ".".repeat(self.random.usize(..padding))
                )
            });
            let mut write = match &state {
                Some(value) => Write::set(key.to_string(), Content::new(value.as_str())),
                None => Write::delete(key.to_string()),
            };
            // A write that waits for a dead replica should not hold up the test.
            let majority =
                Requirement::new(DurabilityLevel::Majority, Some(Duration::from_millis(500)));
            write.durability = (has_durable && self.random.bool()).then_some(majority);
            planned.push((key, state, write));
        }
        let outcomes = client
            .write(planned.iter().map(|(.., write)| write))
            .await
            .ok();
        for (index, (key, state, write)) in planned.into_iter().enumerate() {
            let history = &mut self.keys[key];
            match outcomes.as_ref().map(|outcomes| &outcomes[index]) {
                Some(Ok(_)) => {
                    self.acknowledged += 1;
                    history.since_acknowledged.clear();
                    if write.durability.is_some() {
                        history.since_replicated.clear();
                    }
                }
                None | Some(Err(Refusal::Ambiguous | Refusal::Failed(_))) => {}
                Some(Err(_)) => continue,
            }
            history.since_acknowledged.push(state.clone());
            history.since_replicated.push(state);
        }
        outcomes.is_some()
    }

    /// Reads every key from the store, and checks that no acknowledged write has been lost; after a
    /// failover, no majority write. The replica, if there is one, must then catch up.
    pub fn check(&mut self, node: &Node, has_failed_over: bool) -> BTreeMap<String, String> {
        let mut documents = BTreeMap::new();
        block_on(async {
            let mut client = Client::connect(&node.address, &ClientConfig::new())
                .await
                .unwrap();
            for (key, history) in self.keys.iter_mut().enumerate() {
                let document = client.get(&Key::from(key.to_string())).await.unwrap();
                let state = document.map(|read| String::from_utf8(read.content.value).unwrap());
                let allowed = if has_failed_over {
                    &history.since_replicated
                } else {
                    &history.since_acknowledged
                };
                let version = |state: &KeyValue| {
                    state
                        .as_ref()
                        .map(|value| value.trim_end_matches('.').to_owned())
                };
                assert!(
                    allowed.contains(&state),
                    "key {key} has {:?}, not one of {:?}",
                    version(&state),
                    Vec::from_iter(allowed.iter().map(version))
                );
                documents.extend(state.clone().map(|value| (key.to_string(), value)));
                *history = History::settled(state);
            }
        });
        documents
    }
}

impl Load {
    pub fn acknowledged(&self) -> usize {
        self.acknowledged.load(SeqCst)
    }

    pub fn until_acknowledged(&self, count: usize) {
        until(|| self.acknowledged() >= count);
    }

    pub fn stop(self) -> Model {
        self.is_over.store(true, SeqCst);
        self.writer.join().unwrap()
    }
}
