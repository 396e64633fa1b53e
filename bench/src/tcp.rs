//! Serves an engine on loopback, for the rows that read or replicate over TCP.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use seqfeed::net::{ClientConfig, RemoteSubscription, Server, ServerConfig};
use seqfeed::{Engine, Event, Request};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use crate::feed::{Feed, count};
use crate::workload::{Tally, Workload};

/// Returns a runtime that runs on whichever thread blocks on it.
pub fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// A thread that runs a runtime's tasks, from its start until it is dropped.
#[derive(Debug)]
pub struct RuntimeThread(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl RuntimeThread {
    pub fn start(runtime: Runtime) -> Self {
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || drop(runtime.block_on(stopped)));
        Self(Some((stop, thread)))
    }
}

impl Drop for RuntimeThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// A server on one thread of its own, as Redis is. It stops when dropped.
#[derive(Debug)]
pub struct LoopbackServer {
    pub address: String,
    _thread: RuntimeThread,
}

impl LoopbackServer {
    pub fn start(engine: &Engine) -> Result<Self> {
        let runtime = runtime()?;
        let server = Server::new(engine, ServerConfig::new("source").allow_control())?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let address = listener.local_addr()?.to_string();
        runtime.spawn(server.serve(listener));
        Ok(Self {
            address,
            _thread: RuntimeThread::start(runtime),
        })
    }
}

/// A server whose log holds a whole workload in memory.
#[derive(Debug)]
pub struct Backlog {
    server: LoopbackServer,
    feed: Feed,
    runtime: Runtime,
}

impl Backlog {
    pub fn start(work: &Workload) -> Result<Self> {
        let feed = Feed::open(1)?;
        feed.write(work)?;
        Ok(Self {
            server: LoopbackServer::start(&feed.engine)?,
            feed,
            runtime: runtime()?,
        })
    }

    /// Times a new client that reads the whole log.
    pub fn catch_up(&self, work: &Workload) -> Result<Duration> {
        let start = Instant::now();
        let tally = self.runtime.block_on(async {
            let (client, request) = (ClientConfig::new(), Request::from_start().until_now());
            let mut feed =
                RemoteSubscription::connect(&self.server.address, &client, request).await?;
            let mut tally = Tally::default();
            while let Some(Event::Batch(batch)) = feed.recv().await? {
                count(&batch, &mut tally);
            }
            anyhow::Ok(tally)
        })?;
        let elapsed = start.elapsed();
        ensure!(tally == work.expected(), "the server gave other changes");
        self.feed.check_no_backfill().map(|()| elapsed)
    }
}
