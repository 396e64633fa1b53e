//! A `seqfeed serve` process in a temporary folder, for the rows of this module.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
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
    program: PathBuf,
    options: Vec<String>,
    folder: TempDir,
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

/// Returns the process of a node that has started, its address, and that of its HTTP.
fn serve(
    program: &Path,
    address: &str,
    options: &[String],
    folder: &TempDir,
) -> Result<(Process, String, String)> {
    let mut serve = command(program, &["serve", "--listen", address]);
    serve
        .args(options)
        .args(["--log", "error", "--data"])
        .arg(folder.path());
    let (mut process, mut line) = (Process(serve.spawn()?), String::new());
    BufReader::new(process.0.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
    let (address, http) = (line.trim().split_once(" is listening on "))
        .and_then(|(_, addresses)| addresses.split_once(", with HTTP on "))
        .context("the node did not start")?;
    Ok((process, address.to_owned(), http.to_owned()))
}

impl ServedNode {
    pub fn start(program: &Path, options: &[&str]) -> Result<Self> {
        let options = Vec::from_iter(options.iter().map(|&option| option.to_owned()));
        let folder = tempfile::tempdir()?;
        let (process, address, http) = serve(program, "127.0.0.1:0", &options, &folder)?;
        Ok(Self {
            address,
            http,
            process,
            program: program.to_owned(),
            options,
            folder,
        })
    }

    /// Kills the node with SIGKILL.
    pub fn kill(&mut self) -> Result<()> {
        ensure!(self.process.0.try_wait()?.is_none(), "a node has exited");
        self.process.0.kill()?;
        Ok(self.process.0.wait().map(drop)?)
    }

    /// Sends the node SIGTERM, and waits until it has stopped.
    pub fn stop(&mut self) -> Result<()> {
        let child = &mut self.process.0;
        let kill = format!("kill -TERM {}", child.id());
        let sent = Command::new("sh").args(["-c", &kill]).status()?;
        ensure!(sent.success(), "a node cannot be signalled");
        wait_until("a node has stopped", || Ok(child.try_wait()?.is_some()))?;
        ensure!(child.wait()?.success(), "a node has failed to stop");
        Ok(())
    }

    /// Starts a node that has ended again, with the same address and data.
    pub fn restart(&mut self) -> Result<()> {
        (self.process, _, self.http) =
            serve(&self.program, &self.address, &self.options, &self.folder)?;
        Ok(())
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
