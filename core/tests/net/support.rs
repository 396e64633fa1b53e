//! Nodes on loopback, and a proxy that can cut what passes through it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use seqfeed::net::{Client, ClientConfig, Error, Follower, FollowerConfig, Server, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Durability, Edit, Engine, PartitionInfo, Role, RoleError};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

pub use crate::raw::*;

pub const PARTITIONS: u16 = 4;

/// The future of a test runs on its own thread, so it may block.
pub fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(async {
        tokio::time::timeout(DEADLINE, test)
            .await
            .expect("the test hung")
    })
}

pub async fn until(mut is_met: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_met() {
        assert!(began.elapsed() < DEADLINE, "it never became so");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Whether a change of roles was refused for just these partitions, with this cause.
pub fn is_refused<T>(outcome: &Result<T, Error>, ids: &[u16], expected: &RoleError) -> bool {
    matches!(outcome, Err(Error::RoleChange { partitions, cause, .. }) if partitions == ids && cause == expected)
}

pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

pub fn config(role: Role) -> Config {
    Config::new().partitions(PARTITIONS).role(role)
}

pub struct Node {
    pub store: MemoryStore,
    pub engine: Arc<Engine>,
    pub server: Server,
    pub follower: Follower,
    pub address: String,
    pub serving: JoinHandle<()>,
}

impl Node {
    pub async fn on(
        name: &str,
        store: MemoryStore,
        config: Config,
        adjust: impl FnOnce(ServerConfig) -> ServerConfig,
    ) -> Self {
        let engine = Arc::new(Engine::open(store.clone(), config).unwrap());
        let follower = Follower::new(&engine, FollowerConfig::new(name)).unwrap();
        let server = Server::new(
            &engine,
            adjust(ServerConfig::new(name).follower(follower.clone())),
        )
        .unwrap();
        let (listener, address) = listen().await;
        let serving = tokio::spawn(futures_util::FutureExt::map(
            server.clone().serve(listener),
            Result::unwrap,
        ));
        Self {
            store,
            engine,
            server,
            follower,
            address,
            serving,
        }
    }

    pub async fn with(adjust: impl FnOnce(ServerConfig) -> ServerConfig) -> Self {
        Self::on("a", MemoryStore::new(), config(Role::Active), adjust).await
    }

    pub async fn new(name: &str, role: Role) -> Self {
        Self::on(
            name,
            MemoryStore::new(),
            config(role),
            ServerConfig::allow_control,
        )
        .await
    }

    /// Restarts the node as after a power cut, at another address.
    pub async fn restarted(self, name: &str) -> Self {
        let store = self.store.after_crash();
        drop(self);
        Self::on(
            name,
            store,
            config(Role::Active),
            ServerConfig::allow_control,
        )
        .await
    }

    pub async fn follow(&self, source: &str) {
        self.follower
            .follow(source, 0..self.engine.partition_count())
            .await
            .unwrap();
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.address, &ClientConfig::new())
            .await
            .unwrap()
    }

    pub fn raw(&self) -> Raw {
        Raw::connect(&self.address)
    }

    pub fn write<'a>(
        &self,
        partition: u16,
        edits: impl IntoIterator<Item = Edit<'a>>,
        durability: Durability,
    ) {
        self.store
            .write(
                &self.engine.partition(partition).unwrap(),
                edits,
                durability,
            )
            .unwrap();
    }

    pub fn put(&self, partition: u16, key: &str, value: &str) {
        self.write(
            partition,
            [Edit::put(key.as_bytes(), value.as_bytes())],
            Durability::Synced,
        );
    }

    /// Writes one key for each number, spread over the partitions.
    pub fn put_many(&self, numbers: std::ops::Range<u16>) {
        numbers.for_each(|n| self.put(n % PARTITIONS, &format!("key{n}"), &format!("{n:0100}")));
    }

    pub fn info(&self, partition: u16) -> PartitionInfo {
        self.engine.partition(partition).unwrap().info()
    }

    pub fn roles(&self) -> Vec<Option<Role>> {
        (0..PARTITIONS)
            .map(|partition| self.info(partition).role)
            .collect()
    }

    pub fn state(&self) -> BTreeMap<(u16, Vec<u8>), Vec<u8>> {
        let mut state = BTreeMap::new();
        for partition in 0..self.engine.partition_count() {
            self.store.for_each(partition, |change| {
                drop(state.insert((partition, change.key().to_vec()), change.value().to_vec()))
            });
        }
        state
    }

    pub async fn until_equal_to(&self, other: &Self) {
        until(|| self.state() == other.state()).await;
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.serving.abort();
        self.engine.close();
    }
}

/// Passes connections on to a node, until so many bytes have passed, in all and both ways.
pub struct Proxy {
    pub address: String,
    pub target: Arc<std::sync::Mutex<String>>,
    pub allowance: Arc<AtomicUsize>,
    pub transcript: Arc<std::sync::Mutex<Vec<u8>>>,
    task: JoinHandle<()>,
}

impl Proxy {
    pub async fn to(target: &str) -> Self {
        let (listener, address) = listen().await;
        let target = Arc::new(std::sync::Mutex::new(target.to_owned()));
        let (allowance, transcript) = (Arc::new(AtomicUsize::new(usize::MAX)), Arc::default());
        let shared = (
            Arc::clone(&target),
            Arc::clone(&allowance),
            Arc::clone(&transcript),
        );
        let task = tokio::spawn(async move {
            let mut tasks = tokio::task::JoinSet::new();
            while let Ok((mut near, _)) = listener.accept().await {
                let (target, allowance, transcript) = shared.clone();
                let target = target.lock().unwrap().clone();
                tasks.spawn(async move {
                    let Ok(mut far) = TcpStream::connect(target).await else {
                        return;
                    };
                    [&near, &far]
                        .iter()
                        .for_each(|stream| drop(stream.set_nodelay(true)));
                    let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
                    tokio::select! {
                        _ = pass(near_in, far_out, &allowance, &transcript) => {}
                        _ = pass(far_in, near_out, &allowance, &transcript) => {}
                    }
                });
            }
        });
        Self {
            address,
            target,
            allowance,
            transcript,
            task,
        }
    }
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    allowance: &AtomicUsize,
    transcript: &std::sync::Mutex<Vec<u8>>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let read = from.read(&mut buffer).await?;
        let left = allowance
            .fetch_update(SeqCst, SeqCst, |left| Some(left.saturating_sub(read)))
            .unwrap();
        transcript
            .lock()
            .unwrap()
            .extend_from_slice(&buffer[..read.min(left)]);
        to.write_all(&buffer[..read.min(left)]).await?;
        if read == 0 || read >= left {
            return Ok(());
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}
