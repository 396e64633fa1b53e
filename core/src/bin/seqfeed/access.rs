//! The options for reaching a node or a cluster: the addresses, the login and TLS.
//!
//! Every subcommand but `check` and `demo` includes them. No error quotes the password.

use std::convert::Infallible;
use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use seqfeed::Role;
use seqfeed::net::{
    self, Client, ClientConfig, ClientTls, ClusterClient, Credentials, RoutingConfig,
};
use tokio::time::timeout;

use crate::status::why_not_writable;
use crate::text::LineReader;

const PASSWORD_VARIABLE: &str = "SEQFEED_PASSWORD";
const MAX_PEM_BYTES: u64 = 16 << 20;
/// How long a command that has failed waits to hear what is wrong with its cluster.
const PROBLEMS_TIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// The user, whose password is in SEQFEED_PASSWORD or in --password-file
    #[arg(long, value_name = "NAME", env = "SEQFEED_USER")]
    user: Option<String>,
    /// A file whose first line is the password
    #[arg(long, value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// Connect to nodes with TLS, and trust the certificates in this PEM file
    #[arg(long, value_name = "FILE", env = "SEQFEED_TLS_CA")]
    tls_ca: Option<PathBuf>,
}

impl Access {
    pub fn has_user(&self) -> bool {
        self.user.is_some()
    }

    pub fn has_tls(&self) -> bool {
        self.tls_ca.is_some()
    }

    /// Reads the password. Call this only once, since the password file may be a pipe.
    pub fn credentials(&self) -> Result<Option<Credentials>> {
        let file = self.password_file.as_deref();
        let read = |user: &String| credentials(user, file, PASSWORD_VARIABLE, "");
        self.user.as_ref().map(read).transpose()
    }

    pub fn config_as(&self, credentials: Option<Credentials>) -> Result<ClientConfig> {
        let mut config = ClientConfig::new();
        if let Some(credentials) = credentials {
            config = config.user(credentials);
        }
        let Some(path) = &self.tls_ca else {
            return Ok(config);
        };
        let tls = ClientTls::from_pem(&read_pem(path)?);
        Ok(config.tls(tls.with_context(|| format!("cannot trust {}", path.display()))?))
    }

    pub fn config(&self) -> Result<ClientConfig> {
        self.config_as(self.credentials()?)
    }
}

/// Reads a password from `file`, or else from `variable`. The options' names start with `prefix`.
pub fn credentials(
    user: &str,
    file: Option<&Path>,
    variable: &str,
    prefix: &str,
) -> Result<Credentials> {
    let password = match (file, env::var(variable)) {
        (Some(path), _) => first_line(path)
            .with_context(|| format!("cannot read the password in {}", path.display()))?,
        (None, Ok(password)) => password,
        // The error itself would quote the password.
        (None, Err(env::VarError::NotUnicode(_))) => bail!("{variable} is not valid UTF-8"),
        (None, Err(env::VarError::NotPresent)) => {
            bail!(
                "--{prefix}user needs a password: set {variable}, or give --{prefix}password-file"
            )
        }
    };
    ensure!(!password.is_empty(), "the password is empty");
    Ok(Credentials::new(user, password))
}

fn first_line(path: &Path) -> Result<String> {
    let mut lines = LineReader::new(File::open(path)?, 4096)?;
    Ok(lines.next_line()?.unwrap_or_default())
}

pub fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let mut pem = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_end(&mut pem))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        pem.len() as u64 <= MAX_PEM_BYTES,
        "{} is too long for a PEM file",
        path.display()
    );
    Ok(pem)
}

#[derive(clap::Args)]
pub struct NodeAddress {
    /// The node, as HOST:PORT
    #[arg(value_name = "ADDR")]
    pub address: String,
}

impl NodeAddress {
    pub async fn connect(&self, access: &Access) -> Result<Client> {
        Ok(Client::connect(&self.address, &access.config()?).await?)
    }
}

#[derive(clap::Args)]
pub struct NodeAddresses {
    /// A node, or several of one cluster, each as HOST:PORT
    #[arg(value_name = "ADDR[,ADDR]...", value_parser = parse_addresses)]
    addresses: AddressList,
}

/// clap would take a `Vec` for several arguments.
#[derive(Clone)]
struct AddressList(Vec<String>);

/// Each address is checked when it is used, as a single one is.
fn parse_addresses(text: &str) -> Result<AddressList, Infallible> {
    Ok(AddressList(text.split(',').map(String::from).collect()))
}

/// What a list of addresses stands for.
pub enum Target {
    /// The only address is that of a node that is not on etcd.
    Node(Box<Client>),
    Cluster(Box<ClusterClient>),
}

impl NodeAddresses {
    /// There is at least one.
    pub fn as_slice(&self) -> &[String] {
        &self.addresses.0
    }

    pub fn routing(&self, config: &ClientConfig) -> RoutingConfig {
        RoutingConfig::new(self.as_slice()).client(config.clone())
    }

    pub async fn connect(&self, config: &ClientConfig) -> Result<Target> {
        if let [address] = self.as_slice() {
            let client = Client::connect(address, config).await?;
            if client.cluster_name().is_none() {
                return Ok(Target::Node(Box::new(client)));
            }
        }
        match ClusterClient::connect(&self.routing(config)).await {
            Ok(cluster) => Ok(Target::Cluster(Box::new(cluster))),
            Err(cause @ net::Error::Refused { .. }) => {
                bail!("{cause}{}", self.problems(config).await)
            }
            Err(cause) => Err(cause.into()),
        }
    }

    /// Returns a client that reaches every partition's active copy. A single node that is not on etcd
    /// must have an active partition itself, so that a change meant for a replica reaches no other node.
    pub async fn connect_to_write(&self, config: &ClientConfig) -> Result<ClusterClient> {
        let mut client = match self.connect(config).await? {
            Target::Node(client) => client,
            Target::Cluster(cluster) => return Ok(*cluster),
        };
        let partitions = client.status(0..client.partition_count()).await?;
        ensure!(
            (partitions.iter()).any(|partition| partition.info.role == Some(Role::Active)),
            "no partition is active on {}: {}",
            self.as_slice()[0],
            why_not_writable(&partitions[0])
        );
        // The client follows the node's moves, and ends if a connection is lost.
        Ok(ClusterClient::connect(&self.routing(config).reconnect(false)).await?)
    }

    /// Returns what a cluster on etcd says is wrong with it, to follow an error's message. That is
    /// empty if no node says anything.
    pub async fn problems(&self, config: &ClientConfig) -> String {
        let ask = async |address: &str| {
            let mut client = Client::connect(address, config).await.ok()?;
            let problems = client.cluster_status().await.ok()?.problems;
            (!problems.is_empty()).then(|| format!(". The cluster says: {}", problems.join("; ")))
        };
        let asking = (self.as_slice().iter()).map(|address| timeout(PROBLEMS_TIME, ask(address)));
        let mut answers = join_all(asking).await.into_iter().flatten().flatten();
        answers.next().unwrap_or_default()
    }
}
