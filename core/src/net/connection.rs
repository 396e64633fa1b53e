//! The client's end of a connection: its settings, connecting, logging in, and waiting for replies.
//! `Client`, `RemoteSubscription` and the follower all start from a `Connection`. A server replies
//! in the order of the requests, so a reply with any other opaque (request id) is an error.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use socket2::{SockRef, Socket};
use tokio::net::TcpStream;

use super::error::Error;
use super::hello::{BUCKET, HelloFeatures, WRITER};
use super::login::Credentials;
use super::login::scram::{ScramClient, ScramHash, random_text};
use super::protocol::{
    HEARTBEAT_INTERVALS, MISSED_HEARTBEATS, PEER_TIMEOUT, connection_limit_in, extras_of,
    refusal_in,
};
use super::socket::{self, FrameReader, FrameWriter};
use super::tcp;
use super::tls::ClientTls;
use crate::dcp::wire::{Frame, FrameKind, Opcode, Status};

const AGENT: &str = concat!("seqfeed/", env!("CARGO_PKG_VERSION"));

/// How to connect to a server. No method blocks.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientConfig {
    credentials: Option<Credentials>,
    tls: Option<ClientTls>,
    pub(super) connect_timeout: Duration,
    reply_timeout: Duration,
    pub(super) heartbeat_interval: Duration,
    pub(super) max_batch_bytes: usize,
    /// The id of the `ClusterClient` whose writes the connection is for.
    pub(super) writer: Option<u128>,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            credentials: None,
            tls: None,
            connect_timeout: Duration::from_secs(10),
            reply_timeout: Duration::from_secs(90),
            heartbeat_interval: Duration::from_secs(5),
            max_batch_bytes: 1 << 30,
            writer: None,
        }
    }
}

impl ClientConfig {
    /// The defaults: plain TCP, and no login.
    pub fn new() -> Self {
        Self::default()
    }

    /// Logs in with SCRAM, which never sends the password, and makes the server prove that it knows
    /// the password too. A server with no user is therefore refused.
    pub fn user(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Uses TLS. The certificate must be for the host in the address.
    pub fn tls(mut self, tls: impl Into<ClientTls>) -> Self {
        self.tls = Some(tls.into());
        self
    }

    /// How long connecting and logging in may take. 10 s by default.
    pub fn connect_timeout(mut self, connect_timeout: Duration) -> Self {
        self.connect_timeout = connect_timeout;
        self
    }

    /// How long to wait for a reply while no byte moves. 90 s by default, which is longer than any
    /// synchronous write takes. A change of roles may take any time, and fails after 12 s of
    /// silence.
    pub fn reply_timeout(mut self, reply_timeout: Duration) -> Self {
        self.reply_timeout = reply_timeout;
        self
    }

    /// How long either end of a subscription may be silent before the other gives up. 30 s by
    /// default, and kept within 60 ms to 3 minutes. A reader that is merely slow is not silent.
    pub fn silence_timeout(mut self, silence_timeout: Duration) -> Self {
        let interval = (silence_timeout / MISSED_HEARTBEATS)
            .clamp(*HEARTBEAT_INTERVALS.start(), *HEARTBEAT_INTERVALS.end());
        self.heartbeat_interval = interval;
        self
    }

    /// Returns shorter timeouts for another node, since a frozen one accepts and then never
    /// replies.
    pub(super) fn for_a_peer(&self) -> Self {
        let connect_timeout = self.connect_timeout.min(Duration::from_secs(4));
        (self.clone().connect_timeout(connect_timeout)).reply_timeout(PEER_TIMEOUT)
    }

    /// The largest batch that a subscription takes. 1 GiB by default. A batch holds whole
    /// transactions, of up to a quarter of the server's memory budget each.
    pub fn max_batch_bytes(mut self, max_batch_bytes: usize) -> Self {
        self.max_batch_bytes = max_batch_bytes;
        self
    }
}

/// Returns the host, without the brackets of an IPv6 address, and the port.
pub(super) fn host_and_port(address: &str) -> Result<(&str, u16), Error> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| {
        let host = host
            .strip_prefix('[')
            .map_or(Some(host), |host| host.strip_suffix(']'))?;
        let is_plausible = (1..=253).contains(&host.len())
            && host
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && byte != b'/');
        Some((host, port.parse().ok()?)).filter(|_| is_plausible)
    });
    parts.ok_or_else(|| Error::Address(address.chars().take(300).collect()))
}

/// Whether `HOST:PORT` is sure to be on this machine, without a lookup of the name.
pub(super) fn is_loopback(address: &str) -> bool {
    let (host, _) = host_and_port(address).unwrap_or_default();
    host == "localhost" || (host.parse()).is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

pub(super) struct Connection {
    pub(super) input: FrameReader,
    pub(super) output: FrameWriter,
    pub(super) features: HelloFeatures,
    pub(super) reply_timeout: Duration,
    /// The address of this end.
    pub(super) local_ip: IpAddr,
    /// A second handle on the socket, for `reset_on_close`. Only a connection for the writes of a
    /// `ClusterClient` has one.
    socket: Option<Socket>,
    last_opaque: u32,
}

impl Connection {
    pub(super) async fn open(address: &str, config: &ClientConfig) -> Result<Self, Error> {
        let (host, port) = host_and_port(address)?;
        let unreachable = |cause| Error::Connect {
            address: address.to_owned(),
            cause,
        };
        let opening = async {
            let ((input, output), local_ip, socket) = connect_socket(host, port, config)
                .await
                .map_err(unreachable)?;
            let mut connection = Self {
                input,
                output,
                features: HelloFeatures::default(),
                reply_timeout: config.reply_timeout,
                local_ip,
                socket,
                last_opaque: 0,
            };
            match connection.handshake(config).await {
                // A TLS server closes the connection at the first bytes of a plain client.
                Err(Error::Closed) if config.tls.is_none() => Err(unreachable(io::Error::other(
                    "it closed the connection at once; if it has TLS, connect with TLS",
                ))),
                greeted => greeted.map(|()| connection),
            }
        };
        let opened = tokio::time::timeout(config.connect_timeout, opening).await;
        opened.map_err(|_| unreachable(io::ErrorKind::TimedOut.into()))?
    }

    async fn handshake(&mut self, config: &ClientConfig) -> Result<(), Error> {
        let wanted = HelloFeatures::all().to_bytes();
        let granted = self.request(Opcode::HELLO, AGENT, &wanted).await?.value;
        self.features = HelloFeatures::parse(granted)
            .ok_or(Error::protocol("it answered HELLO with half a feature"))?;
        if let Some(credentials) = &config.credentials {
            self.log_in(credentials).await?;
        }
        match self.request(Opcode::SELECT_BUCKET, BUCKET, &[]).await {
            Err(Error::Refused {
                status: Status::EACCESS,
                ..
            }) => Err(Error::Login("the server needs a user and a password")),
            selected => selected.map(drop),
        }?;
        if let Some(id) = config.writer {
            self.request(WRITER, "", &id.to_be_bytes()).await?;
        }
        Ok(())
    }

    async fn log_in(&mut self, credentials: &Credentials) -> Result<(), Error> {
        let offered = self.request(Opcode::SASL_MECHANISMS, "", &[]).await?.value;
        let is_offered = |hash: &ScramHash| {
            offered
                .split(|&byte| byte == b' ')
                .any(|name| name == hash.mechanism().as_bytes())
        };
        let hash = ScramHash::ALL.into_iter().find(is_offered);
        let hash = hash.ok_or(Error::Login("the server has no user; connect without one"))?;
        let nonce = &random_text().map_err(|_| Error::Login("the system gave no random nonce"))?;
        let attempt = ScramClient {
            hash,
            credentials,
            nonce,
        };

        let first = attempt.client_first();
        let opaque = self.send(Opcode::SASL_AUTH, hash.mechanism(), first.as_bytes())?;
        let answered = attempt.client_final(self.reply(opaque).await?.value);
        let (last, expected) =
            answered.ok_or(Error::Login("the server's challenge is not acceptable"))?;
        match self
            .request(Opcode::SASL_STEP, hash.mechanism(), last.as_bytes())
            .await
        {
            Ok(reply) if expected.is(reply.value) => Ok(()),
            Ok(_) => Err(Error::Login("the server does not know the password")),
            Err(Error::Refused { .. }) => Err(Error::Login("the user or the password is wrong")),
            Err(error) => Err(error),
        }
    }

    /// Whether nothing has arrived, not even the end of the stream. It does not wait.
    pub(super) fn is_quiet(&mut self) -> bool {
        let context = &mut Context::from_waker(Waker::noop());
        self.input.poll_wait(context).is_pending()
    }

    /// Has the kernel discard what a writer's connection has yet to deliver, once that is dropped.
    pub(super) fn reset_on_close(&self) {
        if let Some(socket) = &self.socket {
            // This fails only if the connection has ended already.
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
    }

    pub(super) fn fresh_opaque(&mut self) -> u32 {
        self.last_opaque = self.last_opaque.wrapping_add(1);
        self.last_opaque
    }

    /// Queues a request, and returns its opaque.
    pub(super) fn send(&mut self, opcode: Opcode, key: &str, value: &[u8]) -> Result<u32, Error> {
        let base = Frame::request(opcode, 0, self.fresh_opaque());
        Frame {
            extras: extras_of(opcode),
            key: key.as_bytes(),
            value,
            ..base
        }
        .encode(&mut self.output.bytes)
        .map_err(|_| Error::RequestTooLarge)?;
        Ok(base.opaque)
    }

    /// Sends what is queued while it waits for the next reply, which must have this `opaque`.
    pub(super) async fn reply(&mut self, opaque: u32) -> Result<Frame<'_>, Error> {
        let timeout = self.reply_timeout;
        let mut timer = pin!(tokio::time::sleep(timeout));
        let arrival = poll_fn(|context| {
            let _ = self.output.poll_flush(context)?;
            if self.input.poll_wait(context)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            // A large request or reply on a slow link is not silence.
            let has_sent = std::mem::take(&mut self.output.unreported_bytes) > 0;
            if std::mem::take(&mut self.input.has_received) || has_sent {
                timer.set(tokio::time::sleep(timeout));
            }
            ready!(timer.as_mut().poll(context));
            Poll::Ready(Err(Error::Timeout(timeout)))
        });
        arrival.await?;
        let is_ours = |frame: &Frame<'_>| {
            frame.opaque == opaque && matches!(frame.kind, FrameKind::Response { .. })
        };
        let frame = self.input.take()?;
        // A server that evicts a connection during the handshake sends this reply unasked.
        if let Some(limit) = frame.as_ref().and_then(connection_limit_in) {
            return Err(Error::TooManyConnections { limit });
        }
        frame
            .filter(is_ours)
            .ok_or(Error::protocol("it answered out of turn"))
    }

    /// As [`reply`](Self::reply), but a refusal is an error.
    pub(super) async fn success(&mut self, opaque: u32) -> Result<Frame<'_>, Error> {
        let reply = self.reply(opaque).await?;
        refusal_in(&reply).map_or(Ok(reply), |(status, message)| {
            Err(Error::Refused { status, message })
        })
    }

    /// Sends a request and returns its reply. A refusal is an error.
    pub(super) async fn request(
        &mut self,
        opcode: Opcode,
        key: &str,
        value: &[u8],
    ) -> Result<Frame<'_>, Error> {
        let opaque = self.send(opcode, key, value)?;
        self.success(opaque).await
    }
}

async fn connect_socket(
    host: &str,
    port: u16,
    config: &ClientConfig,
) -> io::Result<((FrameReader, FrameWriter), IpAddr, Option<Socket>)> {
    let stream = TcpStream::connect((host, port)).await?;
    tcp::tune(&stream)?;
    let local_ip = stream.local_addr()?.ip();
    let handle = (config.writer.map(|_| SockRef::from(&stream).try_clone())).transpose()?;
    let Some(tls) = &config.tls else {
        return Ok((socket::split(stream), local_ip, handle));
    };
    let stream = tls.connect(host, stream).await?;
    Ok((socket::split(stream), local_ip, handle))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        assert_eq!(host_and_port("db.example:1").unwrap(), ("db.example", 1));
        assert_eq!(host_and_port("[::1]:11210").unwrap(), ("::1", 11210));
        for bad in [
            "host",
            ":1",
            "host:",
            "host:65536",
            "[::1:1",
            "a b:1",
            "tcp://host:1",
            "\x1b:1",
        ] {
            assert!(
                matches!(host_and_port(bad), Err(Error::Address(_))),
                "{bad}"
            );
        }
    }
}
