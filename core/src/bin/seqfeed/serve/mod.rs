//! `seqfeed serve`: a node that keeps documents in redb, and serves them and their changes.
//!
//! This file starts and stops the node. `store` opens the redb file, through the checks in `file`.
//! The library's server passes reads and writes to `host`, which queues the writes for the thread in
//! `commit`. `http` serves health and metrics. With `--sqlite`, only `sqlite`, `network` and `http` run.
//!
//! No write is acknowledged before it is synced, and none at all once `failure` is set.

mod arguments;
mod certificate;
mod checksums;
mod cluster;
mod commit;
mod failure;
mod file;
mod folder;
mod host;
mod http;
mod metrics;
mod network;
mod open_files;
mod read;
pub mod rollback;
mod settings;
mod sqlite;
mod startup;
pub mod store;
mod unsynced;

pub use arguments::ServeArguments;

use std::io;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use redb::{Database, TableDefinition};
use seqfeed::net::{
    self, Client, ClientConfig, EtcdConfig, Follower, FollowerConfig, Node, NodeBuilder,
};
use seqfeed::stores::redb::{AttachError, Options, PartitionRule, RedbFeed};
use seqfeed::{Config, Engine, MAX_PARTITIONS, PartitionInfo, Role};
use tokio::sync::watch;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::admin::with_role_advice;
use crate::collections::DEFAULT_COLLECTION;
use crate::output::{counted, print_line, warn};
use crate::signals;
use failure::NodeFailure;
use host::Host;
use http::{RunningNode, Served};
use metrics::Metrics;
use network::Network;
use rollback::RollbackFolder;
use settings::Settings;
use startup::StartupMonitor;

/// How often a new replica tries to reach its source, until that has started.
const SOURCE_INTERVAL: Duration = Duration::from_millis(250);
const MIGRATION_LOG_TARGET: &str = "seqfeed::stores::map::format_1";

pub fn run(arguments: ServeArguments) -> Result<()> {
    start_logging(arguments.log);
    let runtime = tokio::runtime::Runtime::new()?;
    if let Some(path) = &arguments.sqlite {
        return sqlite::run(path, &arguments, runtime);
    }
    let data = arguments.data.clone().context("give --data or --sqlite")?;
    let failure = NodeFailure::default();
    failure.set_at_any_panic();
    // This thread opens the store and closes it. The runtime's worker threads never wait for it.
    let (feed, committer) = runtime.block_on(serve(&data, arguments, &failure))?;
    drop(runtime);
    let has_panicked = committer.join().is_err();
    if let Some(failure) = failure.get() {
        bail!("{failure}");
    }
    ensure!(!has_panicked, "the thread that writes has failed");
    feed.sync().context("the last sync failed")?;
    let _ = print_line("Stopped.");
    Ok(())
}

/// A migration can take minutes, so the default level shows its progress too.
fn start_logging(level: LevelFilter) {
    let mut targets = Targets::new().with_default(level);
    if level == LevelFilter::WARN {
        targets = targets.with_target(MIGRATION_LOG_TARGET, LevelFilter::INFO);
    }
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(false)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(targets)
        .init();
}

/// Chooses a new node's partition count and rule. They can never change, so it takes those of its
/// source or its cluster. One that is given a count starts even if that cannot be reached.
async fn first_partitions(
    arguments: &ServeArguments,
    client: &ClientConfig,
    cluster: Option<&EtcdConfig>,
) -> Result<(u16, PartitionRule)> {
    let count = arguments.partitions;
    let by_itself = (count.unwrap_or(MAX_PARTITIONS), PartitionRule::WholeKey);
    let mut has_warned = false;
    loop {
        let (asked, answer) = match (&arguments.replica_of, cluster) {
            (Some(source), _) => {
                let source = Client::connect(source, client).await;
                (
                    "the source",
                    source.map(|it| Some((it.partition_count(), it.partition_rule()))),
                )
            }
            (_, Some(cluster)) => ("etcd", cluster.partitions().await),
            (None, None) => return Ok(by_itself),
        };
        match answer {
            // A store with the wrong count could never join.
            Ok(Some((theirs, _)))
                if cluster.is_some() && count.is_some_and(|count| count != theirs) =>
            {
                bail!(
                    "the cluster has {}; leave --partitions out",
                    counted(theirs, "partition")
                )
            }
            Ok(Some((theirs, rule))) => return Ok((count.unwrap_or(theirs), rule)),
            Ok(None) => return Ok(by_itself),
            Err(cause @ (net::Error::Setup(_) | net::Error::Cluster(_))) => {
                return Err(cause.into());
            }
            Err(_) if count.is_some() => return Ok(by_itself),
            Err(cause @ (net::Error::Address(_) | net::Error::Login(_))) => {
                return Err(cause.into());
            }
            Err(_) if std::mem::replace(&mut has_warned, true) => {}
            Err(cause) => warn(&format!(
                "waiting for {asked}, to learn its partitions: {:#}",
                anyhow::Error::new(cause)
            )),
        }
        tokio::time::sleep(SOURCE_INTERVAL).await;
    }
}

/// Moves the sources that format 1 kept in the settings into the partitions' own states.
async fn migrate_sources(engine: &Engine, settings: &mut Settings) -> Result<()> {
    let follower = Follower::new(engine, FollowerConfig::new(&settings.name))?;
    for (source, mut partitions) in std::mem::take(&mut settings.sources) {
        let role = |id| engine.partition(id).ok()?.info().role;
        partitions.retain(|&id| matches!(role(id), Some(Role::Replica | Role::Pending)));
        follower.follow(&source, partitions).await?;
    }
    Ok(())
}

/// The feed must be the only owner of `database`, or redb cannot check its integrity.
fn attach(database: Database, settings: &Settings, arguments: &ServeArguments) -> Result<RedbFeed> {
    let role = if arguments.replica_of.is_some() || arguments.cluster.cluster.is_some() {
        Role::Replica
    } else {
        Role::Active
    };
    let budget_bytes = (arguments.memory_mib as usize).saturating_mul(1 << 20);
    let config = Config::new()
        .max_held_bytes(arguments.max_held.0)
        .partitions(arguments.partitions.unwrap_or(settings.partitions))
        .role(role)
        .syncs_before_acknowledging(true)
        .memory_budget_bytes(budget_bytes);
    let tables = [DEFAULT_COLLECTION]
        .into_iter()
        .chain(arguments.collection.iter().map(String::as_str));
    let mut options = tables
        .map(TableDefinition::<&[u8], &[u8]>::new)
        .fold(Options::new(config), Options::table)
        .partition_by(settings.rule())
        .drop_history(arguments.drop_history)
        .keep_old_values(arguments.keep_old_values);
    if let Some(retention) = arguments.keep_history {
        options = options.keep_history(retention);
    }
    match RedbFeed::attach(database, options) {
        Err(AttachError::KeepsHistory) => {
            bail!("this node kept history; give --keep-history, or --drop-history to delete it")
        }
        Err(AttachError::KeepsOldValues) => bail!(
            "this node kept old values; give --keep-old-values, or --drop-history to keep no more of them"
        ),
        feed => Ok(feed?),
    }
}

/// Warns of partitions whose role is not what the command line suggests.
fn warn_of_roles(node: &Node, replica_of: Option<&str>) {
    let (partitions, address) = (node.server().stats().partitions, node.local_addr());
    let count = |predicate: fn(&PartitionInfo) -> bool| {
        let count = partitions.iter().filter(|info| predicate(info)).count();
        (count > 0).then(|| counted(count, "partition"))
    };
    if let Some((active, source)) = count(|info| info.role == Some(Role::Active)).zip(replica_of) {
        warn(&format!(
            "this node stays active for {active}: {source} has not taken their place, or cannot be asked"
        ));
    }
    if let Some(unconfirmed) = count(|info| info.unconfirmed) {
        warn(&format!(
            "no writes are taken yet in {unconfirmed} that had replicas. Unless a replica has been promoted, run `seqfeed confirm {address}`"
        ));
    }
}

/// A command line that has lost an option must not open the node's data to everyone.
fn check_protection(settings: &Settings, arguments: &ServeArguments, has_user: bool) -> Result<()> {
    ensure!(
        !settings.has_user || has_user || arguments.drop_user,
        "this node had a user; give --user and a password, or --drop-user to serve with no login"
    );
    ensure!(
        !settings.has_tls || arguments.tls_cert.is_some() || arguments.drop_tls,
        "this node had TLS; give --tls-cert and --tls-key, or --drop-tls to serve without it"
    );
    Ok(())
}

async fn serve(
    data: &Path,
    arguments: ServeArguments,
    failure: &NodeFailure,
) -> Result<(Arc<RedbFeed>, JoinHandle<()>)> {
    let mut stop_request = pin!(signals::stop_request()?);
    let startup = StartupMonitor::begin()?;
    arguments.check_collections()?;
    let network = Network::new(&arguments)?;
    let (has_user, has_tls) = (network.has_user(), arguments.tls_cert.is_some());
    let (client, cluster) = (network.client.clone(), arguments.cluster.config()?);

    startup.step("verifying its store");
    let cache_bytes = (arguments.cache_mib as usize).saturating_mul(1 << 20);
    let database = store::open(data, cache_bytes, failure)?;
    let (listener, http_listener) = network.listen().await?;
    let (address, http_address) = (listener.local_addr()?, http_listener.local_addr()?);
    let running = watch::Sender::new(None);
    tokio::spawn(http::serve(http_listener, running.subscribe()));
    startup.step("waiting for its source");
    // The nodes of a cluster often all listen on 0.0.0.0, and need names that differ.
    let advertised = arguments.advertise.clone().filter(|_| cluster.is_some());
    let first_name = advertised.unwrap_or_else(|| address.to_string());
    let mut settings = match settings::read(&database)? {
        Some(settings) => settings,
        None => tokio::select! {
            partitions = first_partitions(&arguments, &client, cluster.as_ref()) => Settings::new(first_name, partitions?)?,
            () = &mut stop_request => bail!("stopped before its source had answered"),
        },
    };
    check_protection(&settings, &arguments, has_user)?;
    (arguments.cluster).check_unchanged(settings.cluster.as_deref())?;
    startup.step("opening its partitions and collections");
    // This raises the folder's format before the feed's, so an earlier release refuses it untouched.
    settings::write_before_attach(&database, &settings)?;
    let feed = attach(database, &settings, &arguments);
    let feed = Arc::new(feed.with_context(|| format!("cannot use {}", data.display()))?);
    failure.fence_when_set(&feed)?;
    // A new user or TLS is saved before the node serves. Only a successful start drops either.
    if (has_user && !settings.has_user) || (has_tls && !settings.has_tls) {
        settings.has_user |= has_user;
        settings.has_tls |= has_tls;
        settings::write(&feed, &settings)?;
    }
    settings.name = arguments.name.clone().unwrap_or(settings.name);
    let rollbacks = RollbackFolder::of(data);
    let saver = rollbacks.clone();
    (feed.engine()).on_discard(move |discarded| {
        saver
            .save(discarded)
            .map_err(|cause| format!("{cause:#}").into())
    });
    migrate_sources(feed.engine(), &mut settings).await?;

    let (host, committer) = Host::start(Arc::clone(&feed), failure.clone())?;
    let advertised = arguments.advertise.as_ref().unwrap_or(&arguments.listen);
    let mut builder = Node::builder(&*feed, &settings.name, advertised)
        .listener(listener)
        .client(client)
        .server(|config| network.configure(config.documents(host.clone())));
    // A changed `--replica-of` asks the node to rejoin that source. An unchanged one may be a stale
    // command line, and must not undo a move or a promotion.
    if let Some(source) = &arguments.replica_of {
        builder = match settings.replica_of.replace(source.clone()).as_ref() == Some(source) {
            true => builder.replica_of(source),
            false => builder.rejoin(source),
        };
    }
    builder = cluster.into_iter().fold(builder, NodeBuilder::cluster);
    startup.step("asking the other nodes about its partitions");
    let node = builder
        .start()
        .await
        .map_err(with_role_advice)
        .with_context(|| match &arguments.replica_of {
            Some(source) => format!(
                "cannot start with --replica-of {source}; start without it, and then put this right"
            ),
            None => "cannot start".to_owned(),
        })?;
    (settings.has_user, settings.has_tls) = (has_user, has_tls);
    settings.cluster.clone_from(&arguments.cluster.cluster);
    startup.step("saving its settings");
    settings::write(&feed, &settings)?;

    drop(startup);
    if settings.cluster.is_none() {
        warn_of_roles(&node, arguments.replica_of.as_deref());
    }
    running.send_replace(Some(RunningNode {
        served: Served::Documents {
            node: Box::new(node),
            host,
            rollbacks,
        },
        metrics: Metrics::default(),
    }));
    // The parent process may have closed standard output.
    let _ = print_line(&format!(
        "Node {:?} is listening on {address}, with HTTP on {http_address}",
        settings.name
    ));
    stop_request.await;
    let served = running.send_replace(None).map(|running| running.served);
    if let Some(Served::Documents { node, .. }) = served {
        tokio::select! {
            () = node.stop() => {}
            () = signals::repeated_request() => warn("stopping at once"),
        }
    }
    Ok((feed, committer))
}
