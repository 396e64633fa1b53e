//! A `seqfeed serve` process in a temporary folder, for the rows of this module.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use seqfeed::net::{Client, ClientConfig};
use tempfile::TempDir;

use crate::process::{Process, Usage, wait_until};

/// A node that has used no CPU for this long has finished its work in the background.
const QUIET_TIME: Duration = Duration::from_millis(200);

pub struct ServedNode {
    pub address: String,
    http: String,
    process: Process,
    _folder: TempDir,
}

/// Returns a command that takes no login and no TLS from the environment.
pub fn command(program: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    for name in ["SEQFEED_USER", "SEQFEED_PASSWORD", "SEQFEED_TLS_CA"] {
        command.env_remove(name);
    }
    command
}

impl ServedNode {
    pub fn start(program: &Path, options: &[&str]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut serve = command(program, &["serve", "--listen", "127.0.0.1:0"]);
        serve
            .args(options)
            .args(["--log", "error", "--data"])
            .arg(folder.path());
        let (mut process, mut line) = (Process(serve.spawn()?), String::new());
        BufReader::new(process.0.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
        let (address, http) = (line.trim().split_once(" is listening on "))
            .and_then(|(_, addresses)| addresses.split_once(", with HTTP on "))
            .context("the node did not start")?;
        Ok(Self {
            address: address.to_owned(),
            http: http.to_owned(),
            process,
            _folder: folder,
        })
    }

    /// Starts an active node, which is the first, and the two replicas of its topology.
    pub fn start_three(program: &Path) -> Result<[Self; 3]> {
        let active = Self::start(program, &["--name", "a"])?;
        let replica =
            |name| Self::start(program, &["--name", name, "--replica-of", &active.address]);
        let (b, c) = (replica("b")?, replica("c")?);
        let topology = command(program, &["topology", &active.address, "a", "b", "c"]).output()?;
        ensure!(
            topology.status.success(),
            "{}",
            topology.stderr.escape_ascii()
        );
        let nodes = [active, b, c];
        for node in &nodes {
            wait_until("a node is healthy", || {
                Ok(node.http_get("/health")?.contains("\"ok\""))
            })?;
        }
        Ok(nodes)
    }

    pub async fn connect(&self) -> Result<Client> {
        Ok(Client::connect(&self.address, &ClientConfig::new()).await?)
    }

    fn http_get(&self, path: &str) -> Result<String> {
        let (mut socket, mut response) = (TcpStream::connect(&self.http)?, String::new());
        write!(
            socket,
            "GET {path} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n"
        )?;
        socket.read_to_string(&mut response)?;
        Ok(response)
    }

    pub fn metric(&self, name: &str) -> Result<u64> {
        let (page, prefix) = (self.http_get("/metrics")?, format!("seqfeed_{name} "));
        let value = page.lines().find_map(|line| line.strip_prefix(&prefix));
        Ok(value
            .with_context(|| format!("the node has no metric {name}"))?
            .parse()?)
    }

    /// Returns what the node has used so far, once it has stopped working.
    pub fn usage_at_rest(&self) -> Result<Usage> {
        let mut last = Usage::of(self.process.0.id())?;
        wait_until("the node is idle", || {
            std::thread::sleep(QUIET_TIME);
            let earlier = std::mem::replace(&mut last, Usage::of(self.process.0.id())?);
            Ok(last == earlier)
        })?;
        Ok(last)
    }
}
