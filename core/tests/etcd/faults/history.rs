//! The record of a run: a file of JSON Lines, which stays unless the run removes it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use seqfeed::PartitionId;
use serde::{Deserialize, Serialize};

use crate::operator::Documents;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    Note(String),
    Request(Request),
    /// What the cluster holds at the end.
    Store(Documents),
}

/// One request to one node. Each value is a number, and a key's value only rises.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub node: usize,
    pub partition: PartitionId,
    pub key: String,
    pub began_micros: u64,
    pub ended_micros: u64,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// A document that does not exist is read as zero.
    Read(u64),
    Written {
        value: u64,
        uuid: u64,
        seqno: u64,
        /// The term in the node's status just afterwards, if it was still active on that branch.
        term: Option<u64>,
    },
    /// The node has said that this write has not happened.
    Refused { value: u64, why: String },
    /// This write may happen, even much later.
    Unknown { value: u64, why: String },
}

#[derive(Clone)]
pub struct History {
    file: Arc<Mutex<File>>,
    path: PathBuf,
    began: Instant,
}

impl History {
    pub fn create() -> Self {
        let mut builder = tempfile::Builder::new();
        let builder = builder.prefix("history-").suffix(".jsonl");
        let file = builder.tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (file, path) = file.keep().unwrap();
        Self {
            file: Arc::new(Mutex::new(file)),
            path,
            began: Instant::now(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn now_micros(&self) -> u64 {
        self.began.elapsed().as_micros() as u64
    }

    pub fn add(&self, record: &Record) {
        let line = serde_json::to_string(record).unwrap() + "\n";
        let mut file = self.file.lock().unwrap();
        file.write_all(line.as_bytes()).unwrap();
    }

    /// Also prints `text`. The time of day is for comparing with the nodes' logs.
    pub fn note(&self, text: String) {
        let now = humantime::format_rfc3339_millis(SystemTime::now());
        let line = format!("{now} {text}");
        println!("{line}");
        self.add(&Record::Note(line));
    }

    pub fn read(&self) -> Vec<Record> {
        let text = fs::read_to_string(&self.path).unwrap();
        (text.lines().map(|line| serde_json::from_str(line).unwrap())).collect()
    }

    pub fn remove(self) {
        fs::remove_file(self.path).unwrap();
    }
}
