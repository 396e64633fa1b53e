//! `seqfeed tail --position FILE >> OUTPUT`, killed and run again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use crate::support::*;

pub struct Subscriber {
    position: PathBuf,
    output: PathBuf,
    mirror: Mirror,
    pub rollbacks: usize,
}

impl Subscriber {
    pub fn new(folder: &Node) -> Self {
        Self {
            position: folder.path("position"),
            output: folder.path("output"),
            mirror: Mirror::default(),
            rollbacks: 0,
        }
    }

    fn tail(&self, node: &Node) -> Command {
        let mut tail = command(&["tail", &node.address, "--position", text(&self.position)]);
        let output = File::options().create(true).append(true).open(&self.output);
        tail.stdout(output.unwrap());
        tail
    }

    pub fn follow(&self, node: &Node) -> Running {
        Running::start(&mut self.tail(node))
    }

    /// Runs `tail` a few times, and kills it each time just after one of its first saves or writes.
    pub fn kill_at_random(&self, node: &Node, random: &mut fastrand::Rng) {
        let traces = || {
            let length = fs::metadata(&self.output).map(|output| output.len());
            (fs::read(&self.position).ok(), length.ok())
        };
        for _ in 0..random.usize(1..4) {
            let (mut last, mut left, began) = (traces(), random.usize(1..5), Instant::now());
            let mut tail = Running::start(self.tail(node).arg("--to-now"));
            // This spins, since a pause between two polls would miss most of the moments.
            while left > 0 && tail.0.try_wait().unwrap().is_none() {
                assert!(began.elapsed() < DEADLINE, "it neither went on nor ended");
                let now = traces();
                left -= usize::from(now != last);
                last = now;
                std::thread::yield_now();
            }
        }
    }

    /// Runs `tail` to the end, and returns what a reader of all its output holds.
    pub fn catch_up(&mut self, node: &Node) -> BTreeMap<String, String> {
        printed(Running::start(self.tail(node).arg("--to-now")).finish());
        let lines = fs::read_to_string(&self.output).unwrap();
        fs::remove_file(&self.output).unwrap();
        self.rollbacks += lines.matches("\"rollback\"").count();
        self.mirror.apply(&lines).documents()
    }
}
