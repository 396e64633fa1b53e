//! Helpers for tests of several nodes: what an operator does to them, and checks afterwards.

#![allow(dead_code, reason = "two test programs share it")]

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::ops::Range;
use std::path::PathBuf;

use seqfeed::partition_of;

use crate::support::*;

pub type Documents = BTreeMap<String, String>;

/// Returns the documents that loading `ids` leaves.
pub fn numbered(ids: impl IntoIterator<Item = u32>) -> Documents {
    let document = |id: u32| (id.to_string(), format!("{{\"id\":{id}}}"));
    ids.into_iter().map(document).collect()
}

/// Returns an address at which nothing listens yet.
pub fn free_address() -> String {
    let listener = TcpListener::bind((fresh_host(), 0)).unwrap();
    listener.local_addr().unwrap().to_string()
}

/// Starts "a", "b" and "c", in one topology.
pub fn trio() -> (Node, Node, Node) {
    let a = Node::active();
    let [b, c] = ["b", "c"].map(|name| Node::replica(name, &a.address));
    a.set_topology(&["a", "b", "c"], &[&b, &c]);
    (a, b, c)
}

/// Starts "a" and "b", in one topology.
pub fn pair() -> (Node, Node) {
    let a = Node::active();
    let b = Node::replica("b", &a.address);
    a.set_topology(&["a", "b"], &[&b]);
    (a, b)
}

impl Node {
    /// Starts "a", with four partitions.
    pub fn active() -> Self {
        Self::with(&["--name", "a", "--partitions", "4"])
    }

    /// Starts a replica, and waits until it has made its first copy.
    pub fn replica(name: &str, source: &str) -> Self {
        let node = Self::with(&["--name", name, "--replica-of", source]);
        node.until_health("ok", "");
        node
    }

    /// Sets the topology, and waits until `replicas` have stored it.
    pub fn set_topology(&self, names: &[&str], replicas: &[&Self]) {
        ok(&[&["topology", &self.address], names].concat());
        let topology = serde_json::json!([names]);
        until(|| {
            replicas
                .iter()
                .all(|replica| replica.all_are("topology", topology.clone()))
        });
    }

    pub fn start_loading(&self, documents: &Documents, options: &[&str]) -> Running {
        let file = self.path("documents");
        let lines = documents.values().map(|value| format!("{value}\n"));
        fs::write(&file, String::from_iter(lines)).unwrap();
        let arguments = ["load", &self.address, text(&file), "--key", "id"];
        Running::start(command(&arguments).args(options))
    }

    pub fn load_durably(&self, ids: Range<u32>) {
        let load = self.start_loading(&numbered(ids), &["--durability", "majority"]);
        printed(load.finish());
    }

    pub fn load_plainly(&self, ids: Range<u32>) {
        let load = self.start_loading(&numbered(ids), &["--durability", "none"]);
        printed(load.finish());
    }

    #[track_caller]
    pub fn assert_holds(&self, ids: impl IntoIterator<Item = u32>) {
        let (held, expected) = (self.documents(), numbered(ids));
        assert!(
            held == expected,
            "{} documents, for {}",
            held.len(),
            expected.len()
        );
    }

    #[track_caller]
    pub fn assert_takes_no_write(&self) {
        for partition in 0..4 {
            let mut keys = (0..).map(|n| format!("k{n}"));
            let key = keys
                .find(|key| partition_of(key.as_bytes(), 4) == partition)
                .unwrap();
            let put = ["put", &self.address, &key, "v", "--durability", "none"];
            fails(&put, &format!(": partition {partition} "));
        }
    }

    /// Returns the error with which the node refuses to start.
    pub fn refuses_to_start(&self, options: &[&str]) -> String {
        error_message(Running::start(&mut self.serve_command(options)).finish())
    }

    pub fn sum(&self, field: &str) -> u64 {
        self.each(field).iter().map(|n| n.as_u64().unwrap()).sum()
    }

    /// Waits until `/health` has `status`, and says `problem`.
    pub fn until_health(&self, status: &str, problem: &str) {
        let expected_code = if ["ok", "degraded"].contains(&status) {
            200
        } else {
            503
        };
        let mut last = String::new();
        until(|| {
            let (code, body) = self.http_get("/health");
            let health = json_lines(&body).remove(0);
            if body != std::mem::replace(&mut last, body.clone()) {
                print!("{}: {body}", self.address);
            }
            let problems = health["problems"].as_array().unwrap().iter();
            let problems = String::from_iter(problems.map(|text| text.as_str().unwrap()));
            code == expected_code && health["status"] == status && problems.contains(problem)
        });
    }

    /// Returns a node that has not been started, with the folder that a crash of this one would
    /// leave.
    pub fn backup(&self) -> Self {
        let copy = Self::new();
        fs::create_dir(copy.path("data")).unwrap();
        self.pause();
        fs::copy(self.path(DATA), copy.path(DATA)).unwrap();
        self.process().signal("CONT");
        copy
    }

    pub fn restore(&self, backup: &Self) {
        fs::copy(backup.path(DATA), self.path(DATA)).unwrap();
    }

    pub fn rollback_files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("data/rollback"))
            .into_iter()
            .flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// Returns the documents in the node's rollback files.
    pub fn rolled_back(&self) -> Documents {
        let files = self.rollback_files().into_iter();
        let lines = String::from_iter(files.map(|file| fs::read_to_string(file).unwrap()));
        Mirror::default().apply(&lines).documents()
    }
}
