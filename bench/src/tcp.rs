//! Engines on loopback.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use seqfeed::net::{ClientConfig, RemoteSubscription, Server, ServerConfig};
use seqfeed::{Engine, Event, Request};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use crate::feed::{Feed, count};
use crate::work::{Tally, Work};

/// It runs on whichever thread waits for it.
pub fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// A server on one thread of its own, as Redis is. It stops when dropped.
#[derive(Debug)]
pub struct Served {
    pub address: String,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Served {
    pub fn start(engine: &Engine) -> Result<Self> {
        let (runtime, (stop, stopped)) = (runtime()?, oneshot::channel());
        let server = Server::new(engine, ServerConfig::new("source").allow_control())?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let address = listener.local_addr()?.to_string();
        runtime.spawn(server.serve(listener));
        let thread = thread::spawn(move || drop(runtime.block_on(stopped)));
        Ok(Self {
            address,
            running: Some((stop, thread)),
        })
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// A server whose log holds all of some work.
#[derive(Debug)]
pub struct Backlog {
    served: Served,
    feed: Feed,
    runtime: Runtime,
}

impl Backlog {
    pub fn start(work: &Work) -> Result<Self> {
        let feed = Feed::open(1)?;
        feed.write(work)?;
        Ok(Self {
            served: Served::start(&feed.engine)?,
            feed,
            runtime: runtime()?,
        })
    }

    /// A new client reads all of it.
    pub fn catch_up(&self, work: &Work) -> Result<Duration> {
        let start = Instant::now();
        let tally = self.runtime.block_on(async {
            let (client, request) = (ClientConfig::new(), Request::from_start().until_now());
            let mut feed =
                RemoteSubscription::connect(&self.served.address, &client, request).await?;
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
