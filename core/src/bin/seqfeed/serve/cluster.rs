//! The options with which `seqfeed serve` joins a cluster on etcd.
//!
//! The doc comments on the fields are the help text.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use seqfeed::net::{ClientTls, EtcdConfig};

use crate::access::{credentials, read_pem};

const PASSWORD_VARIABLE: &str = "SEQFEED_ETCD_PASSWORD";

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArguments {
    /// Join a cluster that fails over and balances by itself, with the etcd at these URLs to decide
    #[arg(long, value_name = "URL", value_delimiter = ',', requires = "cluster", conflicts_with_all = ["replica_of", "sqlite"])]
    etcd: Vec<String>,
    /// The cluster's name. Nodes with the same name find each other
    #[arg(long, value_name = "NAME", requires = "etcd")]
    pub cluster: Option<String>,
    /// How many copies each partition has. Every node needs the same number
    #[arg(long, value_name = "N", default_value_t = 3, requires = "etcd", value_parser = clap::value_parser!(u8).range(1..=4))]
    copies: u8,
    /// How long this node may be out of touch with etcd before its partitions fail over
    #[arg(long, value_name = "TIME", default_value = "5s", requires = "etcd")]
    lease: humantime::Duration,
    /// Log in to etcd as this user, whose password is in SEQFEED_ETCD_PASSWORD or in --etcd-password-file
    #[arg(long, value_name = "NAME", requires = "etcd")]
    etcd_user: Option<String>,
    /// A file whose first line is that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
    /// Connect to etcd with TLS, and trust the certificates in this PEM file
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// Show etcd the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", requires_all = ["etcd_ca", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// That certificate's private key, in a PEM file
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Start outside the cluster that this node was in: in a manual cluster, or in another on etcd
    #[arg(long)]
    leave_cluster: bool,
}

impl ClusterArguments {
    /// Reads the password. Call this only once, since the password file may be a pipe.
    pub fn config(&self) -> Result<Option<EtcdConfig>> {
        let Some(name) = &self.cluster else {
            return Ok(None);
        };
        let mut config = EtcdConfig::new(&self.etcd, name)
            .copies(self.copies)
            .lease(*self.lease);
        if let Some(user) = &self.etcd_user {
            let file = self.etcd_password_file.as_deref();
            config = config.user(credentials(user, file, PASSWORD_VARIABLE, "etcd-")?);
        }
        if let Some(path) = &self.etcd_ca {
            let tls = ClientTls::from_pem(&read_pem(path)?);
            let mut tls = tls.with_context(|| format!("cannot trust {}", path.display()))?;
            if let Some((chain, key)) = self.etcd_cert.as_ref().zip(self.etcd_key.as_ref()) {
                let proven = tls.with_identity(&read_pem(chain)?, &read_pem(key)?);
                tls = proven.with_context(|| format!("cannot use {}", chain.display()))?;
            }
            config = config.tls(tls);
        }
        Ok(Some(config))
    }

    /// A command line that has lost its cluster must not let the node take writes beside the others.
    pub fn check_unchanged(&self, earlier: Option<&str>) -> Result<()> {
        let Some(earlier) = earlier.filter(|&it| Some(it) != self.cluster.as_deref()) else {
            return Ok(());
        };
        ensure!(
            self.leave_cluster,
            "this node was in the cluster {earlier:?}; give its --etcd and --cluster, or --leave-cluster"
        );
        Ok(())
    }
}
