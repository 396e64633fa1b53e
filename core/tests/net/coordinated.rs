//! A proxy that makes a manual node answer as a node of a cluster on etcd does, with a map that the
//! test sets.

#![allow(dead_code, reason = "two test programs share it")]

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use seqfeed::dcp::wire::{Opcode, Status};
use serde_json::json;

pub struct Coordinated {
    pub address: String,
    /// This is `None` until the cluster has formed.
    config: Arc<Mutex<Option<Vec<u8>>>>,
}

impl Coordinated {
    pub fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            config: Arc::default(),
        };
        let (config, target) = (Arc::downgrade(&proxy.config), target.to_owned());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(config) = config.upgrade() else {
                    return;
                };
                let Ok(far) = TcpStream::connect(&target) else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let config = Arc::clone(&config);
                    thread::spawn(move || {
                        let _ = pass_on(&from, &to, &config);
                        let _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        proxy
    }

    /// Has this node list `nodes`, and say that each partition is active on that index of them.
    pub fn set_map(&self, cluster: &str, revision: u64, nodes: &[&str], active: &[usize]) {
        let nodes = Vec::from_iter(nodes.iter().map(|&address| {
            let (host, port) = address.rsplit_once(':').unwrap();
            let services = json!({"kv": port.parse::<u16>().unwrap()});
            json!({"hostname": host, "services": services, "thisNode": address == self.address})
        }));
        let chains = Vec::from_iter(active.iter().map(|node| json!([node, -1])));
        let config = json!({
            "cluster": cluster, "revEpoch": 1, "rev": revision, "nodesExt": nodes,
            "vBucketServerMap": {"vBucketMap": chains},
        });
        *self.config.lock().unwrap() = Some(config.to_string().into_bytes());
    }
}

fn pass_on(
    mut from: &TcpStream,
    mut to: &TcpStream,
    config: &Mutex<Option<Vec<u8>>>,
) -> io::Result<()> {
    const RESPONSE: u8 = 0x81;
    to.set_nodelay(true)?;
    loop {
        let mut header = [0; 24];
        from.read_exact(&mut header)?;
        let mut body = vec![0; u32::from_be_bytes(header[8..12].try_into().unwrap()) as usize];
        from.read_exact(&mut body)?;
        if header[..2] == [RESPONSE, Opcode::CLUSTER_CONFIG.0] {
            body = config.lock().unwrap().clone().unwrap_or_default();
            if body.is_empty() {
                header[6..8].copy_from_slice(&Status::ETMPFAIL.0.to_be_bytes());
            }
            header[8..12].copy_from_slice(&(body.len() as u32).to_be_bytes());
        }
        to.write_all(&[&header[..], &body].concat())?;
    }
}
