//! The clients of a run. Each node has one for every partition, which asks it directly whatever its
//! role, so a node that has been replaced is always being asked.
//!
//! A client adds new keys, and reads and raises its partition's counter with a CAS. So the values of
//! a key have an order, whichever nodes took them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use seqfeed::net::{Client, ClientConfig, Condition, Content, Error, Refusal, Write, Written};
use seqfeed::{DurabilityLevel, PartitionId, Requirement, Role};
use tokio::task::JoinHandle;

use super::history::{History, Outcome, Record, Request};
use crate::cluster::{PARTITIONS, key_in};
use crate::waiting::*;

/// The longest pause between two requests of a client, which sets the load.
const MAX_PAUSE_MILLIS: u64 = 300;
/// A client whose write has no majority moves on after this.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

struct SharedLoad {
    history: History,
    addresses: Vec<String>,
    keys_made: AtomicU64,
    /// For each partition, the start and the node of the write that was acknowledged last.
    last_writes: Mutex<[Option<(u64, usize)>; PARTITIONS as usize]>,
    is_stopping: AtomicBool,
}

/// One connection to one node, for one partition.
struct Worker {
    shared: Arc<SharedLoad>,
    client: Client,
    node: usize,
    partition: PartitionId,
}

impl Worker {
    async fn connect(
        shared: &Arc<SharedLoad>,
        node: usize,
        partition: PartitionId,
    ) -> Result<Self, Error> {
        Ok(Self {
            client: Client::connect(&shared.addresses[node], &ClientConfig::new()).await?,
            shared: Arc::clone(shared),
            node,
            partition,
        })
    }

    fn record(&self, key: String, (began_micros, ended_micros): (u64, u64), outcome: Outcome) {
        self.shared.history.add(&Record::Request(Request {
            node: self.node,
            partition: self.partition,
            key,
            began_micros,
            ended_micros,
            outcome,
        }));
    }

    fn now(&self) -> u64 {
        self.shared.history.now_micros()
    }

    /// Returns the counter and the condition for raising it, or `None` if the node refuses.
    async fn read_counter(&mut self) -> Result<Option<(u64, Condition)>, Error> {
        let (key, began) = (key_in(self.partition, "counter"), self.now());
        let (value, condition) = match self.client.get(&key.as_str().into()).await {
            Ok(None) => (0, Condition::Absent),
            Ok(Some(document)) => {
                let text = String::from_utf8(document.content.value).unwrap();
                (text.parse().unwrap(), Condition::Cas(document.cas))
            }
            Err(Error::Document(_)) => return Ok(None),
            Err(cause) => return Err(cause),
        };
        self.record(key, (began, self.now()), Outcome::Read(value));
        Ok(Some((value, condition)))
    }

    async fn term_of(&mut self, written: Written) -> Option<u64> {
        let info = self
            .client
            .status([self.partition])
            .await
            .ok()?
            .remove(0)
            .info;
        let is_same = info.role == Some(Role::Active) && info.failover_log[0].uuid == written.uuid;
        is_same.then_some(info.term)
    }

    async fn write(&mut self, key: String, value: u64, condition: Condition) -> Result<(), Error> {
        let mut write = Write::set(key.as_str(), Content::new(value.to_string()));
        let requirement = Requirement::new(DurabilityLevel::Majority, Some(WRITE_TIMEOUT));
        (write.condition, write.durability) = (condition, Some(requirement));
        let began = self.now();
        let reply = self.client.write([&write]).await.map(|mut it| it.remove(0));
        let (times, why) = ((began, self.now()), format!("{reply:?}"));
        let outcome = match reply {
            Ok(Ok(written)) => {
                let place = usize::from(self.partition);
                self.shared.last_writes.lock().unwrap()[place] = Some((began, self.node));
                Outcome::Written {
                    value,
                    uuid: written.uuid,
                    seqno: written.seqno.0,
                    term: self.term_of(written).await,
                }
            }
            Err(_) | Ok(Err(Refusal::Ambiguous | Refusal::Failed(_))) => {
                Outcome::Unknown { value, why }
            }
            Ok(Err(_)) => Outcome::Refused { value, why },
        };
        self.record(key, times, outcome);
        reply.map(drop)
    }

    async fn step(&mut self, random: &mut Rng) -> Result<(), Error> {
        if random.u8(..3) == 0 {
            let number = self.shared.keys_made.fetch_add(1, Relaxed);
            let key = key_in(self.partition, &number.to_string());
            return self.write(key, 1, Condition::Absent).await;
        }
        match self.read_counter().await? {
            Some((value, condition)) if random.bool() => {
                let key = key_in(self.partition, "counter");
                self.write(key, value + 1, condition).await
            }
            _ => Ok(()),
        }
    }
}

async fn work(shared: Arc<SharedLoad>, node: usize, partition: PartitionId, mut random: Rng) {
    let mut kept = None;
    while !shared.is_stopping.load(Relaxed) {
        if kept.is_none() {
            kept = Worker::connect(&shared, node, partition).await.ok();
        }
        if let Some(worker) = &mut kept
            && worker.step(&mut random).await.is_err()
        {
            kept = None;
        }
        tokio::time::sleep(Duration::from_millis(random.u64(..MAX_PAUSE_MILLIS))).await;
    }
}

pub struct Load {
    shared: Arc<SharedLoad>,
    tasks: Vec<JoinHandle<()>>,
    idle: Vec<Worker>,
}

impl Load {
    pub fn start(history: &History, addresses: Vec<String>, random: &mut Rng) -> Self {
        let shared = Arc::new(SharedLoad {
            history: history.clone(),
            addresses,
            keys_made: AtomicU64::new(0),
            last_writes: Mutex::default(),
            is_stopping: AtomicBool::new(false),
        });
        let mut tasks = Vec::new();
        for node in 0..shared.addresses.len() {
            for partition in 0..PARTITIONS {
                let work = work(Arc::clone(&shared), node, partition, random.fork());
                tasks.push(RUNTIME.spawn(work));
            }
        }
        let idle = Vec::new();
        Self {
            shared,
            tasks,
            idle,
        }
    }

    /// Waits until each partition has acknowledged a new write, on any node but `lost`.
    #[track_caller]
    pub fn until_written_without(&self, lost: Option<usize>) {
        let now = self.shared.history.now_micros();
        eventually(|| {
            let last = *self.shared.last_writes.lock().unwrap();
            let is_new = |(began, node)| began > now && Some(node) != lost;
            let is_done = last.iter().all(|write| write.is_some_and(is_new));
            require(is_done, format_args!("no writes since {now}: {last:?}"))
        });
    }

    /// Opens connections to a node that is about to be paused. Its usual clients will each be stuck
    /// in a request that began too early to show a stale read.
    pub fn connect_readers(&mut self, node: usize) {
        let connect = |partition| block_on(Worker::connect(&self.shared, node, partition)).unwrap();
        self.idle.extend((0..PARTITIONS).map(connect));
    }

    /// Reads on those connections, so that the node finds the requests as it wakes.
    pub fn start_readers(&mut self, node: usize) {
        for mut worker in self.idle.extract_if(.., |it| it.node == node) {
            let read = async move { drop(worker.read_counter().await) };
            self.tasks.push(RUNTIME.spawn(read));
        }
    }

    /// Waits for the requests under way, so that the history has them all.
    pub fn stop(&mut self) {
        self.shared.is_stopping.store(true, Relaxed);
        (self.tasks.drain(..)).for_each(|task| block_on(task).unwrap());
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.tasks.iter().for_each(JoinHandle::abort);
    }
}
