//! The connection to the broker. It repeats a request until the broker answers, and says why it waits.

use std::collections::BTreeSet;
use std::error::Error as _;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use async_nats::jetstream::response::Response;
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{Client, ConnectError, ConnectErrorKind, Event, rustls};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::address::BrokerAddress;
use crate::output::{note, warn};

/// A request or a message that has had no answer for this long may have been lost.
pub const ANSWER_TIME: Duration = Duration::from_secs(5);
/// The pause before a broker that was down, or has refused, is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
pub const NO_ANSWER: &str = "it does not answer";
const DISCONNECTED: &str = "the connection is lost";
/// The client replaces a connection after three of these with no sign of life.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// One stall prints at most this many warnings.
const MAX_REASONS: usize = 8;

#[derive(Clone)]
pub struct Broker {
    pub client: Client,
    jetstream: jetstream::Context,
    pub health: Arc<Health>,
}

/// Tells the user when the broker stalls and when it recovers.
#[derive(Default)]
pub struct Health {
    /// Each reason that has been given since the broker last stored a message.
    reasons: Mutex<BTreeSet<String>>,
    /// This ends a wait early. A task that misses it still gives up after `ANSWER_TIME`.
    pub disconnected: Notify,
}

impl Health {
    /// Says that the broker holds the forwarder back, once for each reason.
    pub fn note_stall(&self, reason: &str) {
        let mut reasons = self.reasons.lock().unwrap_or_else(PoisonError::into_inner);
        if reasons.len() < MAX_REASONS && reasons.insert(reason.to_owned()) {
            warn(&format!("waiting for the broker: {reason}"));
        }
    }

    /// Says why the broker holds the forwarder back, and waits before the next try.
    pub async fn pause(&self, reason: &str) {
        self.note_stall(reason);
        sleep(RETRY_PAUSE).await;
    }

    pub fn note_recovery(&self) {
        let mut reasons = self.reasons.lock().unwrap_or_else(PoisonError::into_inner);
        if !std::mem::take(&mut *reasons).is_empty() {
            note("the broker is ready again");
        }
    }

    fn note_event(&self, event: Event) {
        match event {
            Event::Connected => self.note_recovery(),
            Event::Disconnected => {
                self.note_stall(DISCONNECTED);
                self.disconnected.notify_waiters();
            }
            Event::ServerError(cause) => self.note_stall(&cause.to_string()),
            Event::ClientError(cause) => self.note_stall(&format!("cannot reconnect: {cause}")),
            _ => {}
        }
    }
}

impl Broker {
    /// Waits for a broker that is down. Fails if the login or TLS does.
    pub async fn connect(address: &BrokerAddress<'_>) -> Result<Self> {
        let (health, url) = (Arc::new(Health::default()), address.server.as_url_str());
        let client = loop {
            let listener = Arc::clone(&health);
            let options = (address.options().name("seqfeed forward"))
                .ping_interval(PING_INTERVAL)
                .reconnect_delay_callback(|tries| RETRY_PAUSE * (tries.clamp(1, 6) as u32 - 1))
                .event_callback(move |event| {
                    listener.note_event(event);
                    async {}
                });
            match options.connect(&address.server).await {
                Ok(client) => break client,
                Err(cause) if is_unreachable(&cause) => {
                    health
                        .pause(&format!("cannot connect to {url}: {cause}"))
                        .await;
                }
                Err(cause) if cause.kind() == ConnectErrorKind::AuthorizationViolation => {
                    bail!(
                        "cannot connect to {url}: authorization violation; check the login in --nats"
                    )
                }
                Err(cause) => bail!("cannot connect to {url}: {cause}"),
            }
        };
        Ok(Self {
            jetstream: jetstream::new(client.clone()),
            client,
            health,
        })
    }

    /// Returns the outcome of `request`, or why there is none: a lost connection, or silence.
    pub async fn answer<T>(&self, request: impl Future<Output = T>) -> Result<T, &'static str> {
        tokio::select! {
            biased;
            () = self.health.disconnected.notified() => Err(DISCONNECTED),
            answer = request => Ok(answer),
            () = sleep(ANSWER_TIME) => Err(NO_ANSWER),
        }
    }

    /// Calls JetStream's API until it answers or refuses, so the call must be safe to repeat.
    pub async fn call<T: DeserializeOwned>(
        &self,
        subject: &str,
        body: &impl Serialize,
    ) -> Result<T, jetstream::Error> {
        loop {
            let request = self.jetstream.request(subject.to_owned(), body);
            let reason = match self.answer(request).await {
                Ok(Ok(Response::Ok(answer))) => return Ok(answer),
                Ok(Ok(Response::Err { error })) if is_temporary(&error) => error.to_string(),
                Ok(Ok(Response::Err { error })) => return Err(error),
                Ok(Err(cause)) => format!(
                    "JetStream is not available, as when nats-server runs without --jetstream: {cause}"
                ),
                Err(reason) => reason.to_owned(),
            };
            self.health.pause(&reason).await;
        }
    }
}

/// Whether waiting may help. The client reports most failures of TLS as errors of the socket.
fn is_unreachable(error: &ConnectError) -> bool {
    use ConnectErrorKind::{Dns, Io, TimedOut};
    let socket_error = error.source().and_then(|it| it.downcast_ref::<io::Error>());
    let is_tls =
        (socket_error.and_then(io::Error::get_ref)).is_some_and(|it| it.is::<rustls::Error>());
    matches!(error.kind(), Dns | Io | TimedOut) && !is_tls
}

/// Whether a refusal ends by itself, as one does while a cluster of brokers elects a leader.
fn is_temporary(error: &jetstream::Error) -> bool {
    let code = error.error_code();
    let is_disabled = [
        ErrorCode::JETSTREAM_NOT_ENABLED,
        ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT,
    ]
    .contains(&code);
    (error.code() == 503 && !is_disabled) || code == ErrorCode::STREAM_OFFLINE
}
