//! A node's TLS certificate, which `serve` loads at its start and again at each SIGHUP.
//!
//! A reload keeps the old certificate if the new one cannot be read, or if clients would refuse
//! only the new one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use arc_swap::ArcSwap;
use seqfeed::net::ServerTls;
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{self, CertificateError, RootCertStore, ServerConfig};

use crate::access::read_pem;
use crate::output::{note, warn};

#[derive(Debug)]
pub struct Certificate {
    chain: PathBuf,
    key: PathBuf,
    current: ArcSwap<CertifiedKey>,
}

impl Certificate {
    pub fn load(chain: &Path, key: &Path) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            current: ArcSwap::from_pointee(read(chain, key)?),
            chain: chain.to_owned(),
            key: key.to_owned(),
        }))
    }

    pub fn into_config(self: Arc<Self>) -> Result<ServerConfig> {
        Ok(ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(self))
    }

    /// Reads both files again. Open connections are not affected.
    #[cfg_attr(not(unix), allow(dead_code))]
    pub fn reload(&self) {
        let no_worse = |new| match (defect(&new), defect(&self.current.load())) {
            (Some(defect), None) => Err(anyhow!("clients would refuse the new one: {defect}")),
            _ => Ok(new),
        };
        match read(&self.chain, &self.key).and_then(no_worse) {
            Ok(new) => {
                self.current.store(Arc::new(new));
                note("the certificate has been reloaded");
            }
            Err(cause) => warn(&format!("the old certificate stays in use: {cause:#}")),
        }
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.load_full())
    }
}

#[allow(deprecated, reason = "it is the one that the library uses")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Returns why a client would refuse the certificate even if it trusted the issuer.
fn defect(certified: &CertifiedKey) -> Option<rustls::Error> {
    let parsed = ParsedCertificate::try_from(certified.end_entity_cert().ok()?).ok()?;
    let algorithms = provider().signature_verification_algorithms.all;
    // The dates and the purpose are checked before the issuer is looked for.
    let (roots, now) = (RootCertStore::empty(), UnixTime::now());
    let verified = verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &[], now, algorithms);
    verified
        .err()
        .filter(|error| *error != CertificateError::UnknownIssuer.into())
}

fn read(chain: &Path, key: &Path) -> Result<CertifiedKey> {
    parse(&read_pem(chain)?, &read_pem(key)?)
        .with_context(|| format!("cannot use {} and {}", chain.display(), key.display()))
}

fn parse(chain: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    // The library checks both first, because its errors never quote the key.
    ServerTls::from_pem(chain, key)?;
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(key)?;
    Ok(CertifiedKey::from_der(chain, key, &provider())?)
}

/// From this call on, SIGHUP does not end the process, even if it has no certificate.
#[cfg_attr(not(unix), allow(unused_variables))]
pub fn reload_at_hangup(certificate: Option<Arc<Certificate>>) -> Result<()> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut hangups = signal(SignalKind::hangup())?;
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                match certificate.clone() {
                    Some(held) => drop(tokio::task::spawn_blocking(move || held.reload()).await),
                    None => note("there is no certificate to reload"),
                }
            }
        });
    }
    Ok(())
}
