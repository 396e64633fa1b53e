//! The options for reaching the broker: its URL, the login in that, and TLS.
//!
//! The login is taken out of the URL at once, and no error quotes the URL as it was given.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::{ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;

use crate::access::read_pem;

const URL_FORM: &str = "--nats must be nats://HOST:PORT or tls://HOST:PORT, with any USER:PASSWORD@ or TOKEN@ before the host, and that percent-encoded";

#[derive(clap::Args)]
pub struct BrokerArguments {
    /// The broker, as nats://HOST:PORT or tls://HOST:PORT. USER:PASSWORD@ or TOKEN@ can come before the host
    #[arg(long, value_name = "URL", env = "SEQFEED_NATS", hide_env_values = true)]
    nats: String,
    /// Connect to the broker with TLS, and trust the certificates in this PEM file and not the system's
    #[arg(long, value_name = "FILE")]
    nats_tls_ca: Option<PathBuf>,
    /// Show the broker the certificate in this PEM file
    #[arg(long, value_name = "FILE", requires = "nats_tls_key")]
    nats_tls_cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, value_name = "FILE", requires = "nats_tls_cert")]
    nats_tls_key: Option<PathBuf>,
}

/// A user and a password, or a token alone.
type Login = (String, Option<String>);

pub struct BrokerAddress<'a> {
    /// This has no login, so it can be shown.
    pub server: ServerAddr,
    login: Option<Login>,
    arguments: &'a BrokerArguments,
}

impl BrokerArguments {
    pub fn address(&self) -> Result<BrokerAddress<'_>> {
        let (server, login) = split_url(&self.nats).context(URL_FORM)?;
        // The client's own error would not name the file, and would wait for the broker.
        let files = [&self.nats_tls_ca, &self.nats_tls_cert, &self.nats_tls_key];
        for path in files.into_iter().flatten() {
            ensure!(!read_pem(path)?.is_empty(), "{} is empty", path.display());
        }
        Ok(BrokerAddress {
            server,
            login,
            arguments: self,
        })
    }
}

fn split_url(text: &str) -> Result<(ServerAddr, Option<Login>)> {
    let server: ServerAddr = text
        .trim()
        .parse()
        .map_err(|_| anyhow!("it is no such URL"))?;
    ensure!(!server.is_websocket(), "WebSocket is not supported");
    let decode = |part: &str| {
        let decoded = percent_decode_str(part).decode_utf8().map(String::from);
        decoded.map_err(|_| anyhow!("its login is not UTF-8"))
    };
    let password = server.password().map(decode).transpose()?;
    let user = server.username().map(decode).transpose()?;
    ensure!(user.is_some() || password.is_none(), "it has no user");
    let mut url = server.into_inner();
    // A `/`, `?` or `#` in a password would end the host early, and part of the login would be shown.
    let ends_at_host = matches!(url.path(), "" | "/") && url.query().or(url.fragment()).is_none();
    ensure!(ends_at_host, "it has text after the port");
    ensure!(!text.contains(','), "it has a comma");
    let cleared = url.set_username("").and(url.set_password(None));
    cleared.map_err(|()| anyhow!("it has no host"))?;
    Ok((ServerAddr::from_url(url)?, user.map(|it| (it, password))))
}

impl BrokerAddress<'_> {
    pub fn options(&self) -> ConnectOptions {
        let mut options = match self.login.clone() {
            Some((user, Some(password))) => ConnectOptions::with_user_and_password(user, password),
            Some((token, None)) => ConnectOptions::with_token(token),
            None => ConnectOptions::new(),
        };
        let arguments = self.arguments;
        if let Some(path) = &arguments.nats_tls_ca {
            options = options
                .add_root_certificates(path.clone())
                .require_tls(true);
        }
        if let (Some(cert), Some(key)) = (&arguments.nats_tls_cert, &arguments.nats_tls_key) {
            options = (options.add_client_certificate(cert.clone(), key.clone())).require_tls(true);
        }
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_login_is_taken_out_of_the_url_and_no_error_quotes_it() {
        let (server, login) = split_url("tls://me:se%2Fcret@host:1").unwrap();
        assert_eq!(server.as_url_str(), "tls://host:1");
        assert_eq!(login, Some(("me".into(), Some("se/cret".into()))));
        let token = split_url("secret@host").unwrap().1;
        assert_eq!(token, Some(("secret".into(), None)));
        for url in [
            "nats://me:secret/@host",
            "nats://secret/@host",
            "nats://secret:1#@host",
            "nats://secret?@host",
            "secret://host",
            "nats://:secret@host",
            "nats://me:secret@a,nats://me:secret@b",
            "ws://secret@host",
            "",
        ] {
            let message = format!("{:#}", split_url(url).expect_err(url));
            assert!(!message.contains("secret"), "{message}");
        }
    }
}
