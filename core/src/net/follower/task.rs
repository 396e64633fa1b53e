//! The task that follows one source: its connections, and the streams of each.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Instant;

use super::backoff::Backoff;
use super::config::FollowerConfig;
use super::link::Link;
use super::plan::is_empty;
use crate::change::PartitionId;
use crate::dcp::{Consumer, ConsumerEvent};
use crate::net::client::Client;
use crate::net::dial::Connection;
use crate::net::error::Error;
use crate::net::socket::{self, Talker};
use crate::sync::Arc;

pub(super) async fn run(link: Arc<Link>, config: FollowerConfig) {
    let mut backoff = Backoff::default();
    loop {
        link.wait_until(Link::has_work).await;
        if link.is_over() {
            return link.disconnected(
                link.table
                    .is_closed()
                    .then(|| "the engine is closed".to_owned()),
            );
        }
        let problem = follow(&link, &config)
            .await
            .err()
            .map(|error| error.to_string());
        let has_failed = problem.is_some();
        link.disconnected(problem);
        if has_failed {
            // Someone waits for a takeover, and has just reached the source.
            let is_urgent = link.wait_until(|link| !link.state.lock().takeovers.is_empty());
            let _ = tokio::time::timeout_at(backoff.failed(socket::now()).into(), is_urgent).await;
        }
    }
}

async fn check_kinship(link: &Link, client: &mut Client) -> Result<(), Error> {
    let mut guarded = {
        let state = link.state.lock();
        Vec::from_iter(state.assigned.difference(&state.afresh).copied())
    };
    guarded.retain(|&id| link.is_replica(id) && !is_empty(&link.table.info(id)));
    let sources = client.status(guarded).await?;
    let stranger = sources
        .iter()
        .find(|source| !source.info.is_related_to(&link.table.info(source.id)));
    stranger.map_or(Ok(()), |source| Err(Error::Unrelated(source.id)))
}

/// Returns once nothing is left to follow.
async fn follow(link: &Link, config: &FollowerConfig) -> Result<(), Error> {
    let mut client = config.connect(&link.table, &link.address).await?;
    check_kinship(link, &mut client).await?;
    let Client {
        connection:
            Connection {
                mut inbox,
                mut outbox,
                agreed,
                ..
            },
        ..
    } = client;
    let consumer = Consumer::on(&link.table, config.consumer().features(agreed.for_dcp()))?;
    let mut streams = Streams {
        link,
        consumer: consumer.opening_its_producer(),
        backoffs: vec![Backoff::default(); link.table.count().into()],
        retries: BTreeSet::new(),
        is_idle: false,
    };
    link.state.lock().connections_made += 1;
    tracing::info!(source = link.address, "connected to a source");
    link.notify(&Vec::from_iter(0..link.table.count()));
    loop {
        let sending = poll_fn(|context| match outbox.pump(context, &mut streams) {
            Ok(()) if !streams.is_idle => Poll::Pending,
            stopped => Poll::Ready(stopped),
        });
        tokio::select! {
            biased;
            stopped = sending => return stopped,
            arrived = inbox.wait() => arrived?,
        }
        let now = socket::now();
        while let Some(frame) = inbox.take()? {
            streams.consumer.receive_frame(&frame, now)?;
        }
    }
}

/// The streams of one connection.
struct Streams<'a> {
    link: &'a Link,
    consumer: Consumer,
    /// Indexed by partition.
    backoffs: Vec<Backoff>,
    retries: BTreeSet<(Instant, PartitionId)>,
    is_idle: bool,
}

impl Streams<'_> {
    fn look_at(&mut self, partition: PartitionId, now: Instant) {
        let mut state = self.link.state.lock();
        let is_assigned = state.assigned.contains(&partition);
        let started = match state.takeovers.get_mut(&partition) {
            Some(takeover) if takeover.has_begun => return,
            Some(takeover) => {
                takeover.has_begun = true;
                self.consumer.take_over(partition)
            }
            None if !is_assigned => {
                state.streaming.remove(&partition);
                return self.consumer.close_stream(partition);
            }
            None if self.consumer.has_stream(partition) || !self.link.is_replica(partition) => {
                return;
            }
            None => self.consumer.add_stream(partition),
        };
        drop(state);
        if let Err(cause) = started {
            self.stopped(partition, cause.to_string(), now);
        }
    }

    fn stopped(&mut self, partition: PartitionId, why: String, now: Instant) {
        // The news may be of a stream that a takeover has replaced.
        if self.consumer.has_stream(partition) {
            return;
        }
        let (mut state, is_replica) = (self.link.state.lock(), self.link.is_replica(partition));
        state.streaming.remove(&partition);
        if let Some(takeover) = state.takeovers.remove(&partition) {
            let _ = takeover.outcome.send(is_replica.then(|| why.clone()));
        }
        if is_replica {
            tracing::debug!(
                source = self.link.address,
                partition,
                ?why,
                "a stream has stopped"
            );
            state.problem = Some(format!("partition {partition}: {why}"));
            self.retries.retain(|&(_, waiting)| waiting != partition);
            self.retries
                .insert((self.backoffs[usize::from(partition)].failed(now), partition));
        }
    }

    /// Whether there was any.
    fn take_events(&mut self, now: Instant) -> bool {
        let mut has_any = false;
        while let Some(event) = self.consumer.next_event() {
            has_any = true;
            match event {
                ConsumerEvent::StreamStarted { partition }
                    if self.consumer.has_stream(partition) =>
                {
                    let mut state = self.link.state.lock();
                    state.streaming.insert(partition);
                    state.afresh.remove(&partition);
                }
                ConsumerEvent::StreamEnded { partition, reason } => {
                    self.stopped(
                        partition,
                        format!("the source ended the stream with {reason:?}"),
                        now,
                    );
                }
                ConsumerEvent::StreamFailed { partition, cause } => {
                    self.stopped(partition, cause.to_string(), now)
                }
                _ => {}
            }
        }
        has_any
    }
}

impl Talker for Streams<'_> {
    fn talk(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let mut due = self.link.notices(context.waker());
        while let Some(&(_, partition)) = self.retries.first().filter(|(at, _)| *at <= now) {
            self.retries.pop_first();
            due.push(partition);
        }
        due.iter()
            .for_each(|&partition| self.look_at(partition, now));
        let _ = self.consumer.poll_transmit(context, now, out)?;
        if self.take_events(now) || !due.is_empty() {
            self.is_idle = !self.link.has_work();
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        let retry = self.retries.first().map(|&(at, _)| at);
        self.consumer.deadline().into_iter().chain(retry).min()
    }
}
