//! A proxy that counts what nodes ask of etcd's JSON gateway.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::tcp::{RuntimeThread, runtime};

/// No body has either text, since JSON has no space outside its strings, and those are base64.
const REQUEST: &[u8] = b"POST /";
const RENEWAL: &[u8] = b"POST /v3/lease/keepalive";

/// What a proxy has passed on so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub requests: u64,
    /// Those of the requests that renew a lease.
    pub renewals: u64,
    /// Both directions count, with HTTP's headers and the events of watches.
    pub bytes: u64,
}

/// It runs on a thread of its own, and stops when dropped.
#[derive(Debug)]
pub struct CountingProxy {
    pub url: String,
    traffic: Arc<Mutex<Traffic>>,
    _thread: RuntimeThread,
}

impl CountingProxy {
    pub fn start(etcd: &str) -> Result<Self> {
        let (runtime, traffic) = (runtime()?, Arc::default());
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let url = format!("http://{}", listener.local_addr()?);
        let (etcd, counted) = (etcd.to_owned(), Arc::clone(&traffic));
        runtime.spawn(async move {
            while let Ok((node, _)) = listener.accept().await {
                tokio::spawn(relay(node, etcd.clone(), Arc::clone(&counted)));
            }
        });
        Ok(Self {
            url,
            traffic,
            _thread: RuntimeThread::start(runtime),
        })
    }

    pub fn traffic(&self) -> Traffic {
        *self.traffic.lock().expect("no holder panics")
    }
}

async fn relay(mut node: TcpStream, etcd: String, traffic: Arc<Mutex<Traffic>>) -> io::Result<()> {
    let mut etcd = TcpStream::connect(etcd).await?;
    node.set_nodelay(true).and(etcd.set_nodelay(true))?;
    let ((from_node, to_node), (from_etcd, to_etcd)) = (node.split(), etcd.split());
    let traffic = || traffic.lock().expect("no holder panics");
    let (mut requests, mut renewals) = (Matcher::new(REQUEST), Matcher::new(RENEWAL));
    let count_request = |bytes: &[u8]| {
        let mut traffic = traffic();
        traffic.requests += requests.count(bytes);
        traffic.renewals += renewals.count(bytes);
        traffic.bytes += bytes.len() as u64;
    };
    tokio::select! {
        ended = copy(from_node, to_etcd, count_request) => ended,
        ended = copy(from_etcd, to_node, |bytes| traffic().bytes += bytes.len() as u64) => ended,
    }
}

async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut count: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut bytes = Vec::with_capacity(64 << 10);
    while from.read_buf(&mut bytes).await? > 0 {
        to.write_all(&bytes).await?;
        count(&bytes);
        bytes.clear();
    }
    Ok(())
}

/// Finds a text in a stream, wherever its reads end. The text's first byte must not recur in it.
struct Matcher {
    text: &'static [u8],
    matched: usize,
}

impl Matcher {
    fn new(text: &'static [u8]) -> Self {
        Self { text, matched: 0 }
    }

    fn count(&mut self, bytes: &[u8]) -> u64 {
        let mut found = 0;
        for byte in bytes {
            self.matched = match self.text.get(self.matched) == Some(byte) {
                true => self.matched + 1,
                false => usize::from(self.text[0] == *byte),
            };
            found += u64::from(self.matched == self.text.len());
        }
        found
    }
}

#[test]
fn a_request_counts_once_however_it_is_split() {
    let stream = b"POST /v3/kv/range {\"key\":\"POST/\"}PPOST /POST /v3/watch";
    for size in 1..=stream.len() {
        let mut matcher = Matcher::new(REQUEST);
        let counts = stream.chunks(size).map(|bytes| matcher.count(bytes));
        assert_eq!(counts.sum::<u64>(), 3);
    }
}
