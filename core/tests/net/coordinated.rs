//! A proxy that makes a manual node answer as a node of a cluster on etcd does, with a map that the
//! test sets.

#![allow(dead_code, reason = "two test programs share it")]

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use seqfeed::dcp::wire::{Opcode, Status};
use serde_json::{Value, json};

pub struct Coordinated {
    pub address: String,
    answers: Arc<Mutex<Answers>>,
}

#[derive(Default)]
struct Answers {
    cluster: String,
    /// This is empty until the cluster has formed.
    config: Vec<u8>,
    problems: Vec<String>,
}

impl Coordinated {
    pub fn to(cluster: &str, target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            answers: Arc::default(),
        };
        proxy.answers.lock().unwrap().cluster = cluster.to_owned();
        let (answers, target) = (Arc::downgrade(&proxy.answers), target.to_owned());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(answers) = answers.upgrade() else {
                    return;
                };
                let Ok(far) = TcpStream::connect(&target) else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let answers = Arc::clone(&answers);
                    thread::spawn(move || {
                        let _ = pass_on(&from, &to, &answers);
                        let _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        proxy
    }

    /// Has this node list `nodes`, and say that each partition is active on that index of them.
    pub fn set_map(&self, revision: u64, nodes: &[&str], active: &[usize]) {
        let nodes = Vec::from_iter(nodes.iter().map(|&address| {
            let (host, port) = address.rsplit_once(':').unwrap();
            let services = json!({"kv": port.parse::<u16>().unwrap()});
            json!({"hostname": host, "services": services, "thisNode": address == self.address})
        }));
        let chains = Vec::from_iter(active.iter().map(|node| json!([node, -1])));
        let config = json!({
            "revEpoch": 1, "rev": revision, "nodesExt": nodes,
            "vBucketServerMap": {"vBucketMap": chains},
        });
        self.answers.lock().unwrap().config = config.to_string().into_bytes();
    }

    pub fn add_problem(&self, problem: &str) {
        self.answers.lock().unwrap().problems.push(problem.into());
    }
}

fn pass_on(mut from: &TcpStream, mut to: &TcpStream, answers: &Mutex<Answers>) -> io::Result<()> {
    const RESPONSE: u8 = 0x81;
    const STATUS: Opcode = Opcode(0xed);
    const ADMIN: Opcode = Opcode(0xee);
    to.set_nodelay(true)?;
    loop {
        let mut header = [0; 24];
        from.read_exact(&mut header)?;
        let mut body = vec![0; u32::from_be_bytes(header[8..12].try_into().unwrap()) as usize];
        from.read_exact(&mut body)?;
        let answers = answers.lock().unwrap();
        match (header[0], Opcode(header[1])) {
            (RESPONSE, Opcode::CLUSTER_CONFIG) => {
                body = answers.config.clone();
                if body.is_empty() {
                    header[6..8].copy_from_slice(&Status::ETMPFAIL.0.to_be_bytes());
                }
            }
            (RESPONSE, STATUS) => {
                let mut status: Value = serde_json::from_slice(&body).unwrap();
                if status["partition_count"].is_number() {
                    status["cluster"] = json!(answers.cluster);
                }
                body = status.to_string().into_bytes();
            }
            (RESPONSE, ADMIN) => {
                let status = json!({
                    "name": answers.cluster, "copies": 2, "nodes": [], "partitions": [],
                    "problems": answers.problems,
                });
                body = status.to_string().into_bytes();
                header[6..8].fill(0);
            }
            _ => {}
        }
        drop(answers);
        header[8..12].copy_from_slice(&(body.len() as u32).to_be_bytes());
        to.write_all(&[&header[..], &body].concat())?;
    }
}
