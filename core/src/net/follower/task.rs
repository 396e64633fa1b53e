//! The task that follows one source: its connections, and the streams of each.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Instant;

use super::backoff::Backoff;
use super::config::FollowerConfig;
use super::link::SourceLink;
use crate::change::PartitionId;
use crate::cluster::RoleError;
use crate::dcp::{Consumer, ConsumerEvent, End as _, StreamFailure};
use crate::net::dial::Connection;
use crate::net::error::Error;
use crate::net::socket::{self, Talker};
use crate::sync::Arc;

pub(super) async fn run(link: Arc<SourceLink>, config: FollowerConfig) {
    let mut backoff = Backoff::default();
    loop {
        link.wait_until(SourceLink::has_work).await;
        if link.is_over() {
            return link.disconnected(
                link.table
                    .is_closed()
                    .then(|| "the engine is closed".to_owned()),
            );
        }
        link.state.lock().is_urgent = false;
        let problem = follow(&link, &config)
            .await
            .err()
            .map(|error| error.to_string());
        let has_failed = problem.is_some();
        link.disconnected(problem);
        if has_failed {
            let is_urgent = link.wait_until(|link| link.state.lock().is_urgent);
            let _ = tokio::time::timeout_at(backoff.failed(socket::now()).into(), is_urgent).await;
        }
    }
}

/// Returns once nothing is left to follow.
async fn follow(link: &SourceLink, config: &FollowerConfig) -> Result<(), Error> {
    let client = config.connect(&link.table, &link.address).await?;
    if client.name() == config.name {
        return Err(Error::Host(RoleError::SameName(config.name.clone()).into()));
    }
    let consumer = Consumer::on(&link.table, config.consumer(&client))?;
    let Connection {
        mut inbox,
        mut outbox,
        ..
    } = client.connection;
    let mut streams = Streams {
        link,
        consumer: consumer.opening_its_producer(),
        backoffs: vec![Backoff::default(); link.table.count().into()],
        retries: BTreeSet::new(),
        is_idle: false,
        last_guard: None,
    };
    link.state.lock().connections_made += 1;
    tracing::info!(source = link.address, "connected to a source");
    link.notify(&Vec::from_iter(0..link.table.count()));
    loop {
        let is_idle = poll_fn(|context| {
            // Read first, so that the bytes of a frame that is still arriving count as life.
            let arrived = inbox.poll_wait(context)?;
            if std::mem::take(&mut inbox.has_heard) {
                streams.consumer.note_life(socket::now());
            }
            outbox.pump(context, &mut streams)?;
            match streams.is_idle {
                true => Poll::Ready(Ok::<_, Error>(true)),
                false => arrived.map(|()| Ok(false)),
            }
        });
        if is_idle.await? {
            return Ok(());
        }
        let now = socket::now();
        while let Some(frame) = inbox.take()? {
            streams.consumer.take_frame(&frame, now)?;
        }
    }
}

/// The streams of one connection.
struct Streams<'a> {
    link: &'a SourceLink,
    consumer: Consumer,
    /// Indexed by partition.
    backoffs: Vec<Backoff>,
    retries: BTreeSet<(Instant, PartitionId)>,
    is_idle: bool,
    /// The refusal that was logged last. It is usually the same for every partition and try.
    last_guard: Option<RoleError>,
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
                    self.link.state.lock().streaming.insert(partition);
                }
                ConsumerEvent::StreamEnded { partition, reason } => {
                    self.stopped(
                        partition,
                        format!("the source ended the stream with {reason:?}"),
                        now,
                    );
                }
                ConsumerEvent::StreamFailed { partition, cause } => {
                    if let StreamFailure::Guard(cause) = &cause
                        && self.last_guard.replace(cause.clone()).as_ref() != Some(cause)
                    {
                        let (source, cause) = (&self.link.address, cause.to_string());
                        tracing::warn!(
                            source,
                            partition,
                            ?cause,
                            "a replica does not follow its source"
                        );
                    }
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
