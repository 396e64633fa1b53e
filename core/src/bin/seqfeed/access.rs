//! The options for logging in, for TLS, and for choosing partitions.

use std::collections::BTreeSet;
use std::env;
use std::fs::File;
use std::io::BufReader;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use seqfeed::PartitionId;
use seqfeed::net::rustls::pki_types::pem::PemObject;
use seqfeed::net::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use seqfeed::net::rustls::{self, RootCertStore};
use seqfeed::net::{Client, ClientConfig, Credentials, PartitionStatus};

use crate::text::Lines;

const PASSWORD_VARIABLE: &str = "SEQFEED_PASSWORD";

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
    /// Call it once: the file may be a pipe.
    pub fn credentials(&self) -> Result<Option<Credentials>> {
        let Some(user) = &self.user else {
            return Ok(None);
        };
        let password = match (&self.password_file, env::var(PASSWORD_VARIABLE)) {
            (Some(path), _) => first_line(path)
                .with_context(|| format!("cannot read the password in {}", path.display()))?,
            (None, Ok(password)) => password,
            // The error itself would quote the password.
            (None, Err(env::VarError::NotUnicode(_))) => {
                bail!("{PASSWORD_VARIABLE} is not valid UTF-8")
            }
            (None, Err(env::VarError::NotPresent)) => {
                bail!("--user needs a password: set {PASSWORD_VARIABLE}, or give --password-file")
            }
        };
        ensure!(!password.is_empty(), "the password is empty");
        Ok(Some(Credentials::new(user, password)))
    }

    pub fn config_as(&self, credentials: Option<Credentials>) -> Result<ClientConfig> {
        let config = credentials
            .into_iter()
            .fold(ClientConfig::new(), ClientConfig::user);
        let Some(path) = &self.tls_ca else {
            return Ok(config);
        };
        let mut roots = RootCertStore::empty();
        for certificate in certificates(path)? {
            roots
                .add(certificate)
                .with_context(|| format!("cannot trust {}", path.display()))?;
        }
        let tls = rustls::ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        Ok(config.tls(tls.with_root_certificates(roots).with_no_client_auth()))
    }

    pub fn config(&self) -> Result<ClientConfig> {
        self.config_as(self.credentials()?)
    }
}

fn first_line(path: &Path) -> Result<String> {
    Ok(Lines::new(BufReader::new(File::open(path)?), 4096)?
        .next_line()?
        .unwrap_or_default())
}

/// ring has no post-quantum key exchange, but builds in seconds, and SCRAM uses it already.
#[allow(deprecated)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates =
        read.with_context(|| format!("cannot read the certificates in {}", path.display()))?;
    ensure!(
        !certificates.is_empty(),
        "{} has no PEM certificate",
        path.display()
    );
    Ok(certificates)
}

pub fn server_tls(chain: &Path, key: &Path) -> Result<rustls::ServerConfig> {
    // The parser's own error can quote a line of the key.
    let private = PrivateKeyDer::from_pem_file(key).ok();
    let private =
        private.with_context(|| format!("cannot read a PEM private key from {}", key.display()))?;
    let tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?;
    let tls = tls
        .with_no_client_auth()
        .with_single_cert(certificates(chain)?, private);
    tls.context("the certificate and the key cannot be used together")
}

#[derive(clap::Args)]
pub struct Node {
    /// The node, as HOST:PORT
    #[arg(value_name = "ADDR")]
    pub address: String,
}

impl Node {
    pub async fn connect(&self, access: &Access) -> Result<Client> {
        Ok(Client::connect(&self.address, &access.config()?).await?)
    }
}

#[derive(clap::Args, Default)]
pub struct Selection {
    /// Only these partitions, such as 7 or 0-511,600 [default: all]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_range)]
    partition: Vec<RangeInclusive<PartitionId>>,
}

fn parse_range(text: &str) -> Result<RangeInclusive<PartitionId>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first
        .trim()
        .parse()
        .ok()
        .zip(last.trim().parse().ok())
        .map(|(first, last)| first..=last);
    range
        .filter(|range| !range.is_empty())
        .ok_or("give a number, or a rising range such as 0-511")
}

impl Selection {
    /// `None` for all.
    pub fn chosen(&self) -> Option<BTreeSet<PartitionId>> {
        (!self.partition.is_empty()).then(|| self.partition.iter().cloned().flatten().collect())
    }

    /// In order, and each once.
    pub fn among(&self, client: &Client) -> Result<Vec<PartitionId>> {
        let count = client.partition_count();
        let chosen = self.chosen().unwrap_or_else(|| (0..count).collect());
        if let Some(unknown) = chosen.range(count..).next() {
            bail!("there is no partition {unknown}: the node has {count}, numbered from 0");
        }
        Ok(chosen.into_iter().collect())
    }

    pub async fn status(&self, client: &mut Client) -> Result<Vec<PartitionStatus>> {
        Ok(client.status(&self.among(client)?).await?.partitions)
    }
}
