//! The child processes of the cluster's demo: etcd and the nodes, with their data and their logs in
//! the demo's folder. They are killed however the demo ends, except by SIGKILL.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{env, io, mem};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use super::wait_for;
use crate::demo::folder;

const NO_ETCD: &str = "etcd is not on the PATH. Install it with `apt install etcd-server` or `brew install etcd`, or from https://etcd.io";

#[derive(Clone, Default)]
struct Children(Arc<Mutex<BTreeMap<&'static str, Child>>>);

impl Children {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<&'static str, Child>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// No child can start while the result is held.
    fn kill_all(&self) -> impl Sized {
        let mut children = self.lock();
        for child in children.values_mut() {
            let _ = child.kill().and_then(|()| child.wait());
        }
        children
    }
}

pub struct Processes {
    children: Children,
    folder: TempDir,
}

/// Returns a command with none of the user's settings, which could name a real cluster.
fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let bytes = name.as_encoded_bytes();
        if bytes.starts_with(b"ETCD_") || bytes.starts_with(b"SEQFEED_") {
            command.env_remove(name);
        }
    }
    command
}

/// Returns two URLs whose ports were free just now. etcd must be told its ports.
fn free_urls() -> io::Result<[String; 2]> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let (first, second) = (bind()?, bind()?);
    Ok([first.local_addr()?, second.local_addr()?].map(|address| format!("http://{address}")))
}

impl Processes {
    pub fn new() -> io::Result<Self> {
        let children = Children::default();
        let at_signal = children.clone();
        // The lock is kept until the exit, so the demo neither starts a child nor reports these kills.
        let folder = folder::create(move || mem::forget(at_signal.kill_all()))?;
        Ok(Self { children, folder })
    }

    /// Returns etcd's URL.
    pub async fn start_etcd(&self) -> Result<String> {
        let [url, peer_url] = free_urls()?;
        let mut etcd = command("etcd");
        etcd.args(["--name", "demo", "--data-dir"])
            .arg(self.folder.path().join("etcd"))
            .args(["--listen-client-urls", &url])
            .args(["--advertise-client-urls", &url])
            .args(["--listen-peer-urls", &peer_url])
            .args(["--initial-advertise-peer-urls", &peer_url])
            .args(["--initial-cluster", &format!("demo={peer_url}")]);
        match self.spawn("etcd", &mut etcd) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => bail!(NO_ETCD),
            spawned => spawned.context("cannot start etcd")?,
        }
        // Its own log shows that no other process has taken the port.
        (self.wait_for_log("etcd", "ready to serve client requests")).await?;
        Ok(url)
    }

    /// Starts a node, on the data that it had before if there is any. Returns its address.
    pub async fn start_node(&self, name: &'static str, options: &[&str]) -> Result<String> {
        let mut serve = command(env::current_exe()?);
        serve
            .args(["serve", "--name", name, "--data"])
            .arg(self.folder.path().join(name))
            .args(options);
        (self.spawn(name, &mut serve)).context("cannot start a node")?;
        let addresses = self.wait_for_log(name, " is listening on ").await?;
        let (address, _) = (addresses.split_once(',')).context("a node gave no address")?;
        Ok(address.to_owned())
    }

    /// Kills a child with SIGKILL.
    pub fn kill(&self, name: &str) -> Result<()> {
        self.check_running()?;
        let mut children = self.children.lock();
        let child = children.get_mut(name).context("it was not started")?;
        child.kill().and_then(|()| child.wait())?;
        children.remove(name);
        Ok(())
    }

    /// Fails if a child has ended by itself.
    pub fn check_running(&self) -> Result<()> {
        for (name, child) in self.children.lock().iter_mut() {
            if let Some(status) = child.try_wait()? {
                let log = self.read_log(name)?;
                let last_line = log.lines().last().unwrap_or("nothing");
                bail!("the process {name:?} has ended ({status}), and last said: {last_line}");
            }
        }
        Ok(())
    }

    fn log_path(&self, name: &str) -> PathBuf {
        self.folder.path().join(format!("{name}.log"))
    }

    fn read_log(&self, name: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.log_path(name))?).into_owned())
    }

    fn spawn(&self, name: &'static str, command: &mut Command) -> io::Result<()> {
        let mut children = self.children.lock();
        let log = File::create(self.log_path(name))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?);
        children.insert(name, command.stderr(log).spawn()?);
        Ok(())
    }

    /// Waits for a whole line with `text` in a child's log, and returns the rest of that line.
    async fn wait_for_log(&self, name: &str, text: &str) -> Result<String> {
        let find = async || {
            self.check_running()?;
            let log = self.read_log(name)?;
            let rest = log.split_once(text).and_then(|it| it.1.split_once('\n'));
            Ok(rest.map(|(line, _)| line.to_owned()))
        };
        wait_for(&format!("{name:?} to start"), find).await
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        // This precedes the removal of the folder, so no child can add a file to it.
        self.children.kill_all();
    }
}
