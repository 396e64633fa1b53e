//! etcd: three members of our own on loopback, written to through the leader's gRPC API. The rows
//! of a cluster use it as their nodes' etcd.

mod grpc;
mod proxy;

pub use proxy::CountingProxy;

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::{env, io};

use anyhow::{Result, bail, ensure};
use tempfile::TempDir;

use crate::process::{Process, wait_until};
use grpc::{Method, number_at, push_bytes};

/// Why a row is skipped if [`Etcd::start`] finds no etcd.
pub const NO_ETCD: &str = "etcd is not installed";
const MEMBERS: usize = 3;
/// These put off etcd's housekeeping, and leave the sync of its log, which makes a write durable.
const SETTINGS: [&str; 4] = [
    "--snapshot-count=100000000",
    "--backend-batch-interval=1s",
    "--backend-batch-limit=100000",
    "--quota-backend-bytes=8589934592",
];
/// Where a reply has its member's id, the store's revision, and in a status the leader's id.
const MEMBER_FIELD: [u64; 2] = [1, 2];
const REVISION_FIELD: [u64; 2] = [1, 3];
const LEADER_FIELD: [u64; 1] = [4];
/// Where the reply to a range has its first key's version and value.
const VERSION_FIELD: [u64; 2] = [2, 4];
const VALUE_FIELD: [u64; 2] = [2, 5];

/// The members' processes, which are stopped on drop.
#[derive(Debug)]
pub struct Etcd {
    pub addresses: Vec<String>,
    _members: Vec<Process>,
    _folder: TempDir,
}

impl Etcd {
    /// Starts etcd with its default settings. Returns `None` if it is not installed.
    pub fn start() -> Result<Option<Self>> {
        Self::start_with(|command| command)
    }

    /// As [`start`](Self::start), with the settings under which it takes puts fastest.
    pub fn start_tuned() -> Result<Option<Self>> {
        Self::start_with(|command| command.env("GOGC", "800").args(SETTINGS))
    }

    fn start_with(configure: fn(&mut Command) -> &mut Command) -> Result<Option<Self>> {
        let listeners = (0..2 * MEMBERS).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
        let listeners = listeners.collect::<io::Result<Vec<_>>>()?;
        let addresses = listeners
            .into_iter()
            .map(|listener| Ok(listener.local_addr()?.to_string()));
        let mut addresses = addresses.collect::<Result<Vec<_>>>()?;
        let peers = addresses.split_off(MEMBERS);
        let cluster = Vec::from_iter((0..MEMBERS).map(|id| format!("m{id}=http://{}", peers[id])));
        let (folder, mut members) = (tempfile::tempdir()?, Vec::new());
        let log = |id| folder.path().join(format!("m{id}.log"));
        for id in 0..MEMBERS {
            let mut command = Command::new("etcd");
            // etcd takes settings from the environment too, which could name another cluster.
            command
                .env_clear()
                .envs(env::var_os("PATH").map(|path| ("PATH", path)));
            configure(&mut command)
                .arg(format!("--name=m{id}"))
                .arg(format!("--initial-cluster={}", cluster.join(",")))
                .arg(format!("--listen-peer-urls=http://{}", peers[id]))
                .arg(format!(
                    "--initial-advertise-peer-urls=http://{}",
                    peers[id]
                ))
                .arg(format!("--listen-client-urls=http://{}", addresses[id]))
                .arg(format!("--advertise-client-urls=http://{}", addresses[id]))
                .current_dir(&folder)
                .stderr(File::create(log(id))?);
            match command.spawn() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                member => members.push(Process(member?)),
            }
        }
        // Wait for each member's own log line, so that nothing is sent to another process that may
        // have taken its port.
        wait_until("etcd has started", || {
            let mut is_ready = true;
            for (id, member) in members.iter_mut().enumerate() {
                let log = fs::read_to_string(log(id))?;
                ensure!(member.0.try_wait()?.is_none(), "etcd has exited:\n{log}");
                is_ready &= log.contains("ready to serve client requests");
            }
            Ok(is_ready)
        })?;
        Ok(Some(Self {
            addresses,
            _members: members,
            _folder: folder,
        }))
    }

    /// Returns the leader's address, and its store's revision, which each put raises by one.
    pub async fn leader(&self) -> Result<(&str, u64)> {
        for address in &self.addresses {
            let mut status = Method::connect(address, "/etcdserverpb.Maintenance/Status").await?;
            let status = status.call(&[]).await?;
            if number_at(&status, &MEMBER_FIELD)? == number_at(&status, &LEADER_FIELD)? {
                return Ok((address, number_at(&status, &REVISION_FIELD)?));
            }
        }
        bail!("etcd has no leader")
    }

    /// Returns the size of a key's value, and how often the key has been written.
    pub async fn size_and_version(&self, key: &str) -> Result<(u64, u64)> {
        let mut range = Method::connect(&self.addresses[0], "/etcdserverpb.KV/Range").await?;
        let mut request = Vec::new();
        push_bytes(&mut request, 1, key.as_bytes());
        let reply = range.call(&request).await?;
        let field = |path: [u64; 2]| number_at(&reply, &path);
        Ok((field(VALUE_FIELD)?, field(VERSION_FIELD)?))
    }
}

#[derive(Debug)]
pub struct EtcdClient(Method);

impl EtcdClient {
    pub async fn connect(address: &str) -> Result<Self> {
        Ok(Self(
            Method::connect(address, "/etcdserverpb.KV/Put").await?,
        ))
    }

    pub async fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let mut request = Vec::new();
        push_bytes(&mut request, 1, key);
        push_bytes(&mut request, 2, value);
        self.0.call(&request).await.map(drop)
    }
}
