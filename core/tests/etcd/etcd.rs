//! Runs one member of etcd, on addresses and in a folder of its own.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Output, Stdio};

use crate::operator::free_address;
use crate::support::*;
use crate::waiting::{eventually, require};

pub struct Etcd {
    running: Option<Running>,
    folder: tempfile::TempDir,
    pub address: String,
    peer_url: String,
    /// The name and the peer URL of each member.
    members: String,
    pub scheme: &'static str,
    pub options: Vec<String>,
    pub control_options: Vec<String>,
}

/// Either program would take settings from the environment, and might then use another etcd.
fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env_clear().stdin(Stdio::null());
    command.env("PATH", std::env::var_os("PATH").unwrap());
    // etcd 3.4 refuses to run on Arm without this.
    if cfg!(target_arch = "aarch64") {
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    command
}

impl Etcd {
    /// Returns an etcd of one member, which has not been started.
    pub fn new() -> Self {
        let (address, peer_url) = (free_address(), format!("http://{}", free_address()));
        // With these, it elects itself soon after a start.
        let options = ["--heartbeat-interval=50", "--election-timeout=250"];
        Self {
            running: None,
            folder: tempfile::tempdir().unwrap(),
            members: format!("{address}={peer_url}"),
            address,
            peer_url,
            scheme: "http",
            options: options.map(String::from).into(),
            control_options: Vec::new(),
        }
    }

    pub fn started() -> Self {
        let mut etcd = Self::new();
        etcd.start();
        etcd
    }

    /// Starts an etcd of three members.
    pub fn trio() -> [Self; 3] {
        let mut all = [(); 3].map(|()| Self::new());
        let members = all.each_ref().map(|it| it.members.clone()).join(",");
        for member in &mut all {
            (member.members, member.options) = (members.clone(), Vec::new());
            member.spawn();
        }
        all.iter().for_each(Self::until_serving);
        all
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    pub fn start(&mut self) {
        self.spawn();
        self.until_serving();
    }

    /// Starts etcd, and does not wait for it.
    pub fn spawn(&mut self) {
        let mut command = program("etcd");
        command
            .args(["--name", &self.address])
            .args(["--data-dir", text(&self.folder.path().join("data"))])
            .args(["--listen-client-urls", &self.url()])
            .args(["--advertise-client-urls", &self.url()])
            .args(["--listen-peer-urls", &self.peer_url])
            .args(["--initial-advertise-peer-urls", &self.peer_url])
            .args(["--initial-cluster", &self.members])
            .args(&self.options);
        let log = File::create(self.folder.path().join("log")).unwrap();
        let child = command.stdout(Stdio::null()).stderr(log).spawn();
        self.running = Some(Running(child.expect("etcd must be on the PATH")));
    }

    fn until_serving(&self) {
        // etcdctl would wait a whole second to try again after a refused connection.
        until(|| std::net::TcpStream::connect(&self.address).is_ok());
        eventually(|| {
            let output = self.run_etcdctl(&["get", "nothing"]);
            require(output.status.success(), output)
        });
    }

    pub fn process(&self) -> &Running {
        self.running.as_ref().unwrap()
    }

    pub fn kill(&mut self) {
        assert_eq!(self.running.take().unwrap().0.try_wait().unwrap(), None);
    }

    /// Removes the data of an etcd that is not running.
    pub fn remove_data(&self) {
        fs::remove_dir_all(self.folder.path().join("data")).unwrap();
    }

    fn etcdctl(&self, arguments: &[&str]) -> Command {
        let mut command = program("etcdctl");
        command.args(["--endpoints", &self.url()]);
        command.args(&self.control_options).args(arguments);
        command
    }

    fn run_etcdctl(&self, arguments: &[&str]) -> Output {
        let output = self.etcdctl(arguments).output();
        output.expect("etcdctl must be on the PATH")
    }

    #[track_caller]
    pub fn control(&self, arguments: &[&str]) -> String {
        printed(self.run_etcdctl(arguments))
    }

    /// Returns the value of `key`, which need not be text.
    pub fn value(&self, key: &str) -> Vec<u8> {
        let mut output = self.run_etcdctl(&["get", key, "--print-value-only"]);
        assert_eq!(output.stdout.pop(), Some(b'\n'), "{output:?}");
        output.stdout
    }

    pub fn put(&self, key: &str, value: &[u8]) {
        let mut command = self.etcdctl(&["put", key]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut running = Running::start(command.stdin(Stdio::piped()));
        running.0.stdin.take().unwrap().write_all(value).unwrap();
        printed(running.finish());
    }

    /// Revokes the lease of the node `name`, so that a test need not wait for its end.
    pub fn end_lease_of(&self, name: &str) {
        let key = format!("/seqfeed/test/nodes/{name}");
        let found = json_lines(&self.control(&["get", &key, "--print-value-only"]));
        let lease = format!("{:x}", found[0]["lease"].as_u64().unwrap());
        self.control(&["lease", "revoke", &lease]);
    }

    /// Returns what this member says of itself.
    pub fn status(&self) -> serde_json::Value {
        let statuses = self.control(&["endpoint", "status", "--write-out=json"]);
        json_lines(&statuses)[0][0]["Status"].take()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            let end = lines[lines.len().saturating_sub(10)..].join("\n");
            eprintln!("The end of the log of etcd at {}:\n{end}", self.address);
        }
    }
}
