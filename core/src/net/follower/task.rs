//! The task that `Follower` spawns for each source. It connects while any replica needs the source,
//! runs one DCP consumer on the connection, and retries connections and streams with a backoff.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Instant;

use super::backoff::Backoff;
use super::config::FollowerConfig;
use super::link::SourceLink;
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::dcp::{Consumer, ConsumerEvent, DcpEndpoint as _, StreamFailure};
use crate::net::error::Error;
use crate::net::socket::{self, FrameSource};
use crate::store_api::with_causes;
use crate::sync::Arc;

pub(super) async fn run(link: Arc<SourceLink>, config: FollowerConfig) {
    let mut backoff = Backoff::default();
    loop {
        link.wait_until(SourceLink::has_work).await;
        if link.is_over() {
            let is_closed = link.table.is_closed();
            return link.disconnected(is_closed.then(|| "the engine is closed".to_owned()));
        }
        link.state.lock().is_urgent = false;
        let followed = follow(&link, &config).await;
        let has_failed = followed.is_err();
        link.disconnected(followed.err().map(|error| with_causes(&error)));
        if has_failed {
            let is_urgent = link.wait_until(|link| link.state.lock().is_urgent);
            let _ = tokio::time::timeout_at(backoff.failed(socket::now()).into(), is_urgent).await;
        }
    }
}

/// Runs one connection, and returns once nothing is left to follow.
async fn follow(link: &SourceLink, config: &FollowerConfig) -> Result<(), Error> {
    let client = config.connect(&link.table, &link.address).await?;
    if client.name() == config.name {
        return Err(Error::Host(RoleError::SameName(config.name.clone()).into()));
    }
    let consumer = Consumer::on(&link.table, config.consumer(&client))?;
    let (mut input, mut output) = (client.connection.input, client.connection.output);
    let mut streams = FollowedStreams {
        link,
        consumer: consumer.open_producer(),
        backoffs: vec![Backoff::default(); link.table.count().into()],
        retries: BTreeSet::new(),
        is_idle: false,
        last_refusal: None,
    };
    link.state.lock().connections_made += 1;
    tracing::info!(source = link.address, "connected to a source");
    link.notify(&Vec::from_iter(0..link.table.count()));
    loop {
        let is_idle = poll_fn(|context| {
            // Read first, so that the bytes of a frame that is still arriving count as activity.
            let arrived = input.poll_wait(context)?;
            if std::mem::take(&mut input.has_received) {
                streams.consumer.record_activity(socket::now());
            }
            output.pump(context, &mut streams)?;
            match streams.is_idle {
                true => Poll::Ready(Ok::<_, Error>(true)),
                false => arrived.map(|()| Ok(false)),
            }
        });
        if is_idle.await? {
            return Ok(());
        }
        let now = socket::now();
        while let Some(frame) = input.take()? {
            streams.consumer.handle_frame(&frame, now)?;
        }
    }
}

/// The streams of one connection.
struct FollowedStreams<'a> {
    link: &'a SourceLink,
    consumer: Consumer,
    /// The backoff of each partition, by its number.
    backoffs: Vec<Backoff>,
    retries: BTreeSet<(Instant, PartitionId)>,
    is_idle: bool,
    /// The refusal that was logged last. Every partition and try usually gets the same one.
    last_refusal: Option<RoleError>,
}

impl FollowedStreams<'_> {
    /// Starts, closes or takes over the partition's stream, to match what the link wants.
    fn reconcile(&mut self, partition: PartitionId, now: Instant) {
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
            self.stopped(partition, with_causes(&cause), now);
        }
    }

    fn stopped(&mut self, partition: PartitionId, why: String, now: Instant) {
        // The event may concern a stream that a takeover has replaced.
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

    /// Handles the consumer's events, and returns whether there were any.
    fn take_events(&mut self, now: Instant) -> bool {
        let mut has_any = false;
        while let Some(event) = self.consumer.next_event() {
            has_any = true;
            match event {
                ConsumerEvent::StreamStarted { partition }
                    if self.consumer.has_stream(partition) =>
                {
                    self.link.state.lock().streaming.insert(partition);
                }
                ConsumerEvent::StreamEnded { partition, reason } => {
                    let why = format!("the source ended the stream with {reason:?}");
                    self.stopped(partition, why, now);
                }
                ConsumerEvent::StreamFailed { partition, cause } => {
                    // On etcd a replica is refused for a moment at each failover, and needs no help.
                    if let StreamFailure::Guard(cause) = &cause
                        && !self.link.table.is_coordinated()
                        && self.last_refusal.replace(cause.clone()).as_ref() != Some(cause)
                    {
                        let (source, cause) = (&self.link.address, cause.to_string());
                        tracing::warn!(
                            source,
                            partition,
                            ?cause,
                            "a replica does not follow its source"
                        );
                    }
                    self.stopped(partition, with_causes(&cause), now);
                    self.link.state.lock().is_incompatible = matches!(
                        cause,
                        StreamFailure::OtherDefaultCollection { .. } | StreamFailure::Schema(_)
                    );
                }
                _ => {}
            }
        }
        has_any
    }
}

impl FrameSource for FollowedStreams<'_> {
    fn produce(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let mut due = self.link.take_ready(context.waker());
        while let Some(&(_, partition)) = self.retries.first().filter(|(at, _)| *at <= now) {
            self.retries.pop_first();
            due.push(partition);
        }
        due.iter()
            .for_each(|&partition| self.reconcile(partition, now));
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
