//! `seqfeed serve`: a small host on redb.

mod commit;
mod host;
mod http;
mod metrics;
mod rejoin;
mod settings;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redb::{Database, DatabaseError, TableDefinition};
use seqfeed::net::{Client, ClientConfig, Follower, FollowerConfig, Server, ServerConfig};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, MAX_PARTITIONS, Role};
use tokio::net::TcpListener;
use tracing::level_filters::LevelFilter;

use crate::access::{Access, server_tls};
use crate::output::{counted, say, warn};
use crate::signals;
use host::Host;
use settings::{Settings, SettingsTable};

const FILE_NAME: &str = "seqfeed.redb";
const DEFAULT_COLLECTION: &str = "_default";
const CACHE_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder for this node's data, which is created if need be
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Where to listen. Any address but loopback needs --user
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:11210")]
    listen: String,
    /// Where to serve /metrics and /health, which need no login [default: a free port on loopback]
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// How many partitions new data has [default: as many as --replica-of has, or else 1024]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_PARTITIONS)))]
    partitions: Option<u16>,
    /// Be a replica of this node
    #[arg(long, value_name = "ADDR")]
    replica_of: Option<String>,
    /// This node's name in topologies [default: as before, or at first the address it listens on]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// Have a collection with this name too. Can be given more than once
    #[arg(long, value_name = "NAME", value_parser = parse_collection)]
    collection: Vec<String>,
    /// Memory for recent changes. Readers that fall further behind are served from the disk
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = clap::value_parser!(u32).range(2..=1 << 18))]
    memory: u32,
    /// How many connections there can be at once
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,
    /// What to log on standard error: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "warn")]
    log: LevelFilter,
    #[command(flatten)]
    access: Access,
    /// Take only TLS connections, with the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in a PEM file
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

fn parse_name(name: &str) -> Result<String, &'static str> {
    let is_valid = (1..=250).contains(&name.len()) && name != "-";
    is_valid
        .then(|| name.to_owned())
        .ok_or("a name has 1 to 250 bytes, and is not \"-\"")
}

/// As Couchbase's clients demand, which also keeps it apart from our own tables.
fn parse_collection(name: &str) -> Result<String, &'static str> {
    let is_valid = (1..=251).contains(&name.len())
        && !name.starts_with(['_', '%'])
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-%".contains(&byte));
    is_valid
        .then(|| name.to_owned())
        .ok_or("use 1 to 251 of A-Z, a-z, 0-9, _, - and %, and start with neither _ nor %")
}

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

fn open_database(folder: &Path) -> Result<Database> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
        .recursive(true)
        .create(folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    let path = folder.join(FILE_NAME);
    let database = match Database::builder()
        .set_cache_size(CACHE_BYTES)
        .create(&path)
    {
        Err(DatabaseError::DatabaseAlreadyOpen) => {
            bail!("another process is using {}", folder.display())
        }
        opened => opened.with_context(|| format!("cannot open {}", path.display()))?,
    };
    // A new file survives a power cut only once its folder has been synced, and so does a new folder.
    #[cfg(unix)]
    for folder in fs::canonicalize(folder)?
        .ancestors()
        .take(2)
        .flat_map(fs::File::open)
    {
        folder.sync_all()?;
    }
    Ok(database)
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
    let budget_bytes = (arguments.memory as usize).saturating_mul(1 << 20);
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

    let database = Arc::new(open_database(&arguments.data)?);
    let (listener, http_listener) = (listen(&addresses).await?, listen(&http_addresses).await?);
    let (address, http_address) = (listener.local_addr()?, http_listener.local_addr()?);
    let table = SettingsTable(Arc::clone(&database));
    let mut settings = match table.read()? {
        Some(settings) => settings,
        None => table.write(first_settings(&arguments, address, &client).await)?,
    };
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
