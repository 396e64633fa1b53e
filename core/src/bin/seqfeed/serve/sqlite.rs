//! `seqfeed serve --sqlite`: serves the feed of a SQLite database to remote subscribers.
//!
//! Its server has no documents and allows no control, so no client can change the database.

mod access;

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use seqfeed::Config;
use seqfeed::net::{Server, ServerConfig};
use seqfeed::stores::sqlite::SqliteFeed;
use tokio::runtime::Runtime;
use tokio::sync::watch;

use super::ServeArguments;
use super::http::{self, RunningNode, Served};
use super::metrics::Metrics;
use super::network::Network;
use super::startup::StartupMonitor;
use crate::output::print_line;
use crate::signals;
use crate::sqlite::Attachment;
use access::Protection;

pub fn run(path: &Path, arguments: &ServeArguments, runtime: Runtime) -> Result<()> {
    let feed = runtime.block_on(serve(path, arguments))?;
    drop(runtime);
    Arc::into_inner(feed).map_or(Ok(()), SqliteFeed::close)?;
    let _ = print_line("Stopped.");
    Ok(())
}

async fn serve(path: &Path, arguments: &ServeArguments) -> Result<Arc<SqliteFeed>> {
    let stop_request = pin!(signals::stop_request()?);
    let startup = StartupMonitor::begin()?;
    let network = Network::new(arguments)?;
    let protection = Protection::check(path, arguments, network.has_user())?;
    let (listener, http_listener) = network.listen().await?;
    let (address, http_address) = (listener.local_addr()?, http_listener.local_addr()?);
    let running = watch::Sender::new(None);
    tokio::spawn(http::serve(http_listener, running.subscribe()));

    startup.step("reading the database");
    let budget_bytes = (arguments.memory_mib as usize).saturating_mul(1 << 20);
    let attachment = Attachment {
        path,
        tables: &arguments.table,
        config: Config::new()
            .memory_budget_bytes(budget_bytes)
            .max_held_bytes(arguments.max_held.0),
        partitions: arguments.partitions,
        verify: false,
        resumed: None,
    };
    let feed = Arc::new(attachment.attach()?);
    check_only_named(&feed, &arguments.table)?;
    protection.save(feed.folder())?;
    let name = (arguments.name.clone()).unwrap_or_else(|| address.to_string());
    let mut config = network.configure(ServerConfig::new(&name));
    if arguments.allow_subscriber_drops {
        config = config.allow_subscriber_drops();
    }
    let server = Server::new(feed.engine(), config).context("cannot start")?;
    let serving = tokio::spawn(server.clone().serve(listener));
    drop(startup);
    running.send_replace(Some(RunningNode {
        served: Served::Sqlite {
            server: server.clone(),
            feed: Arc::clone(&feed),
        },
        metrics: Metrics::default(),
    }));
    // The parent process may have closed standard output.
    let _ = print_line(&format!(
        "Node {name:?} is listening on {address}, with HTTP on {http_address}"
    ));
    stop_request.await;
    running.send_replace(None);
    server.stop();
    serving.await??;
    Ok(feed)
}

/// A subscriber can read every table of the feed, also those that an earlier run has added.
fn check_only_named(feed: &SqliteFeed, named: &[String]) -> Result<()> {
    let is_named = |table: &String| named.iter().any(|name| name.eq_ignore_ascii_case(table));
    match feed.tables().iter().find(|table| !is_named(table)) {
        Some(other) if !named.is_empty() => bail!(
            "the feed also has table {other:?}, which subscribers could read; name it too, or first run `seqfeed watch --detach`"
        ),
        _ => Ok(()),
    }
}
