//! The TLS settings that `ClientConfig` and `ServerConfig` take. They keep rustls's types out of
//! our signatures. No error message quotes a private key.

use std::io;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{self, CertificateError, RootCertStore};

use super::error::Error;
use crate::debug::debug_fields;
use crate::sync::Arc;

/// Which servers a client trusts. No method blocks.
///
/// For more, make it [from](From) a `ClientConfig` of rustls 0.23.
#[derive(Clone)]
pub struct ClientTls(pub(super) Arc<rustls::ClientConfig>);

impl ClientTls {
    /// TLS 1.2 and 1.3, trusting only the certificates in `trusted`.
    ///
    /// # Errors
    ///
    /// If `trusted` has no certificate, or a malformed one.
    pub fn from_pem(trusted: &[u8]) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(trusted)? {
            roots.add(certificate).map_err(unusable)?;
        }
        let builder = rustls::ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(unusable)?;
        Ok(builder
            .with_root_certificates(roots)
            .with_no_client_auth()
            .into())
    }

    /// Also proves who the client is, with a chain of certificates that starts with its own, and the
    /// private key of that one.
    ///
    /// # Errors
    ///
    /// If either is missing or malformed, or they do not belong together.
    pub fn with_identity(self, chain: &[u8], private_key: &[u8]) -> Result<Self, Error> {
        let mut config = Arc::unwrap_or_clone(self.0);
        let key = CertifiedKey::from_der(
            certificates(chain)?,
            parse_key(private_key)?,
            config.crypto_provider(),
        );
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(key.map_err(unusable)?));
        Ok(config.into())
    }

    /// Makes the handshake with the server `host`.
    pub(super) async fn connect(
        &self,
        host: &str,
        stream: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let connected = TlsConnector::from(Arc::clone(&self.0)).connect(name, stream);
        connected.await.map_err(|cause| with_advice(cause, host))
    }
}

/// How a server proves who it is. No method blocks.
///
/// For more, such as client certificates, make it [from](From) a `ServerConfig` of rustls 0.23.
#[derive(Clone)]
pub struct ServerTls(pub(super) Arc<rustls::ServerConfig>);

impl ServerTls {
    /// TLS 1.2 and 1.3, with a chain of certificates that starts with the server's own, and the
    /// private key of that one.
    ///
    /// # Errors
    ///
    /// If either is missing or malformed, or they do not belong together.
    pub fn from_pem(chain: &[u8], private_key: &[u8]) -> Result<Self, Error> {
        let key = parse_key(private_key)?;
        let builder = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(unusable)?;
        let config = builder
            .with_no_client_auth()
            .with_single_cert(certificates(chain)?, key);
        config.map(Self::from).map_err(unusable)
    }
}

impl From<rustls::ClientConfig> for ClientTls {
    fn from(config: rustls::ClientConfig) -> Self {
        Self(Arc::new(config))
    }
}

impl From<rustls::ServerConfig> for ServerTls {
    fn from(config: rustls::ServerConfig) -> Self {
        Self(Arc::new(config))
    }
}

debug_fields!(ClientTls {});

debug_fields!(ServerTls {});

/// Adds what to change, if a handshake with `host` has failed over the server's certificate.
fn with_advice(error: io::Error, host: &str) -> io::Error {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    let Some(rustls::Error::InvalidCertificate(cause)) = cause else {
        return error;
    };
    let kind = if host.parse::<std::net::IpAddr>().is_ok() {
        "IP"
    } else {
        "DNS"
    };
    let remake = format!(
        "make one with `openssl req -x509 -addext basicConstraints=critical,CA:FALSE -addext subjectAltName={kind}:{host} ...`"
    );
    let message = match cause {
        // rustls has no variant for this error, and passes on webpki's.
        CertificateError::Other(other) if other.to_string() == "CaUsedAsEndEntity" => {
            format!("the server's certificate is marked as an authority's (CA:TRUE); {remake}")
        }
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            format!("{error}; connect by a name in its subjectAltName, or {remake}")
        }
        CertificateError::UnknownIssuer => {
            format!(
                "{error}; have the client trust the server's certificate, or the one that signed it"
            )
        }
        _ => return error,
    };
    io::Error::new(error.kind(), message)
}

/// ring has no post-quantum key exchange, but builds in seconds, and SCRAM uses it already.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Parses certificates. The parser's error is left out, since a key may be in the same file.
fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let problem = match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => "there is no PEM certificate",
        Ok(all) => return Ok(all),
        Err(_) => "the certificates are not valid PEM",
    };
    Err(Error::Tls(problem.to_owned()))
}

/// The parser's own error is left out, since it can quote a line of the key.
fn parse_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_slice(pem)
        .map_err(|_| Error::Tls("there is no valid PEM private key".to_owned()))
}

fn unusable(cause: rustls::Error) -> Error {
    Error::Tls(format!("a certificate or its key cannot be used: {cause}"))
}
