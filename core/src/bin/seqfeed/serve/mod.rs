//! `seqfeed serve`: a small host on redb.

mod arguments;
mod commit;
mod folder;
mod host;
mod http;
mod metrics;
mod rejoin;
mod settings;

pub use arguments::Arguments;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use redb::{Database, TableDefinition};
use seqfeed::net::{Client, ClientConfig, Follower, FollowerConfig, Server, ServerConfig};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, MAX_PARTITIONS, Role};
use tokio::net::TcpListener;

use crate::access::server_tls;
use crate::output::{counted, say, warn};
use crate::signals;
use host::Host;
use settings::{Settings, SettingsTable};

const DEFAULT_COLLECTION: &str = "_default";

pub fn run(arguments: Arguments) -> Result<()> {
    tracing_subscriber::fmt()
        .with_max_level(arguments.log)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
    let runtime = tokio::runtime::Runtime::new()?;
    // This thread opens the store and closes it. The runtime's own never call it.
    let (feed, committer) = runtime.block_on(serve(arguments))?;
    drop(runtime);
    committer
        .join()
        .map_err(|_| anyhow!("the thread that writes has failed"))?;
    feed.sync().context("the last sync failed")?;
    let _ = say("Stopped.");
    Ok(())
}

fn resolve(address: &str, has_user: bool) -> Result<Vec<SocketAddr>> {
    let resolved = address
        .to_socket_addrs()
        .with_context(|| format!("cannot listen on {address:?}, as HOST:PORT"))?;
    let resolved = Vec::from_iter(resolved);
    let is_private = resolved
        .iter()
        .all(|address| address.ip().to_canonical().is_loopback());
    ensure!(
        is_private || has_user,
        "{address} is not a loopback address; give --user and a password to listen there"
    );
    Ok(resolved)
}

async fn listen(addresses: &[SocketAddr]) -> Result<TcpListener> {
    let listener = TcpListener::bind(addresses).await;
    listener.with_context(|| {
        format!(
            "cannot listen on {}",
            addresses
                .first()
                .map_or("nothing".to_owned(), ToString::to_string)
        )
    })
}

async fn first_settings(
    arguments: &Arguments,
    address: SocketAddr,
    client: &ClientConfig,
) -> Settings {
    let mut partitions = arguments.partitions;
    if let (None, Some(source)) = (partitions, &arguments.replica_of) {
        match Client::connect(source, client).await {
            Ok(source) => partitions = Some(source.partition_count()),
            Err(cause) => warn(&format!(
                "taking {MAX_PARTITIONS} partitions, since the source cannot be asked: {cause}"
            )),
        }
    }
    Settings::new(address.to_string(), partitions.unwrap_or(MAX_PARTITIONS))
}

fn attach(database: &Arc<Database>, partitions: u16, arguments: &Arguments) -> Result<RedbFeed> {
    let role = if arguments.replica_of.is_some() {
        Role::Replica
    } else {
        Role::Active
    };
    let budget_bytes = (arguments.memory_mib as usize).saturating_mul(1 << 20);
    let config = Config::new()
        .partitions(partitions)
        .role(role)
        .memory_budget_bytes(budget_bytes);
    let tables = [DEFAULT_COLLECTION]
        .into_iter()
        .chain(arguments.collection.iter().map(String::as_str));
    let options = tables
        .map(TableDefinition::new)
        .fold(Options::new(config), Options::table);
    RedbFeed::attach(Arc::clone(database), options)
        .with_context(|| format!("cannot use {}", arguments.data.display()))
}

async fn serve(arguments: Arguments) -> Result<(Arc<RedbFeed>, std::thread::JoinHandle<()>)> {
    let stop_request = signals::stop_request()?;
    let credentials = arguments.access.credentials()?;
    let client = arguments.access.config_as(credentials.clone())?;
    let tls = arguments.tls_cert.as_ref().zip(arguments.tls_key.as_ref());
    let tls = tls.map(|(chain, key)| server_tls(chain, key)).transpose()?;
    let addresses = resolve(&arguments.listen, credentials.is_some())?;
    let http_addresses = resolve(
        arguments.http.as_deref().unwrap_or("127.0.0.1:0"),
        credentials.is_some(),
    )?;

    let database = Arc::new(folder::open(&arguments.data)?);
    let (listener, http_listener) = (listen(&addresses).await?, listen(&http_addresses).await?);
    let (address, http_address) = (listener.local_addr()?, http_listener.local_addr()?);
    let table = SettingsTable(Arc::clone(&database));
    // This raises the folder's format before the feed's, so an earlier release refuses it untouched.
    let mut settings = table.write(match settings::read(&*database)? {
        Some(settings) => settings,
        None => first_settings(&arguments, address, &client).await,
    })?;
    let feed = Arc::new(attach(
        &database,
        arguments.partitions.unwrap_or(settings.partitions),
        &arguments,
    )?);
    settings.name = arguments.name.clone().unwrap_or(settings.name);
    let demoted = match &arguments.replica_of {
        Some(source) => rejoin::plan(feed.engine(), &mut settings, source, &client).await?,
        None => Vec::new(),
    };
    let settings = table.write(settings)?;
    demoted
        .into_iter()
        .try_for_each(|partition| feed.engine().set_role(partition, Role::Replica))?;

    let follower = FollowerConfig::new(&settings.name).client(client);
    let follower =
        follower.remember(move |source, partitions| Ok(table.set_source(source, partitions)?));
    let follower = Follower::new(feed.engine(), follower)?;
    for (source, partitions) in &settings.sources {
        follower.follow(source, partitions.iter().copied()).await?;
    }
    let (host, committer) = Host::start(Arc::clone(&feed))?;
    let mut config = ServerConfig::new(&settings.name)
        .documents(host.clone())
        .allow_control()
        .follower(follower)
        .http_port(http_address.port())
        .max_connections(arguments.max_connections as usize);
    config = credentials.into_iter().fold(config, ServerConfig::user);
    config = tls.into_iter().fold(config, ServerConfig::tls);
    let server = Server::new(feed.engine(), config)?;

    let unconfirmed = server
        .stats()
        .partitions
        .iter()
        .filter(|info| info.unconfirmed)
        .count();
    if unconfirmed > 0 {
        warn(&format!(
            "{} had replicas, and take no writes yet. Unless a replica has been promoted, run `seqfeed confirm {address}`",
            counted(unconfirmed, "partition")
        ));
    }
    // Whoever started us may not be reading.
    let _ = say(&format!(
        "Node {:?} is listening on {address}, with HTTP on {http_address}",
        settings.name
    ));
    tokio::spawn(http::serve(http_listener, server.clone(), host));
    let serving = tokio::spawn(server.clone().serve(listener));
    stop_request.await;
    server.stop();
    serving.await?;
    Ok((feed, committer))
}
