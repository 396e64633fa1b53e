//! Keeps a `NodeFeed` on each node where a subscription's partitions are active, and merges their
//! events. No partition is ever in two of them.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use super::Address;
use super::client::ClusterClient;
use super::config::RoutingConfig;
use super::directory::Routes;
use super::locator::Locator;
use super::node_feed::{NodeFeed, SETTLE_TIME};
use super::notice::Notice;
use super::streams::Streams;
use crate::change::PartitionId;
use crate::event::{EndReason, Event};
use crate::history::{Position, Positions};
use crate::net::document::Refusal;
use crate::net::error::Error;
use crate::subscription::{Request, ResumeError};
use crate::sync::Arc;

pub(super) struct Feeds {
    locator: Locator,
    routes: Arc<Routes>,
    pub(super) streams: Streams,
    feeds: Vec<NodeFeed>,
    /// The feed to read first, so that a busy node cannot starve another.
    next_feed: usize,
    must_assign: bool,
    /// When to assign the partitions again, if nothing else happens.
    timer: Option<Pin<Box<Sleep>>>,
    /// Since when some partition has had no node, and whether that has been reported.
    unrouted: Option<(Instant, bool)>,
    has_started: bool,
    pub(super) has_failed: bool,
}

impl Feeds {
    /// Waits until every stream has started.
    pub(super) async fn start(
        config: &RoutingConfig,
        name: Option<&str>,
        request: Request,
    ) -> Result<Self, Error> {
        let mut locator = Locator::start(config, config.reconnects).await?;
        let mut streams = Streams::new(request, locator.identity.count)?;
        if let Some(name) = name {
            // No one node can say whether the name is new: the first to get it passes it to the others.
            let limit = match config.reconnects {
                true => Duration::MAX,
                false => config.retry_timeout,
            };
            let mut client = ClusterClient::new(locator, limit);
            streams.is_new_name = !client
                .has_subscriber(name, streams.open().collect())
                .await?;
            locator = client.locator;
        }
        streams.request.from_now &= name.is_none() || streams.is_new_name;
        let mut feeds = Self {
            routes: locator.routes(),
            locator,
            streams,
            feeds: Vec::new(),
            next_feed: 0,
            must_assign: true,
            timer: None,
            unrouted: None,
            has_started: false,
            has_failed: false,
        };
        if name.is_some() && feeds.streams.request.from_now {
            // A node that has been passed the name would not start it from now. So an unnamed
            // subscription first finds the present positions, and the name starts at those.
            feeds.until_open().await?;
            feeds.feeds.clear();
        }
        feeds.streams.name = name.map(String::from);
        feeds.until_open().await?;
        (feeds.has_started, feeds.streams.request.from_now) = (true, false);
        Ok(feeds)
    }

    async fn until_open(&mut self) -> Result<(), Error> {
        self.must_assign = true;
        poll_fn(|context| {
            self.connect(context)?;
            match self.streams.open().all(|id| self.address_of(id).is_some()) {
                true => Poll::Ready(Ok(())),
                false => Poll::Pending,
            }
        })
        .await
    }

    /// The node from which `partition` is being read.
    pub(super) fn address_of(&self, partition: PartitionId) -> Option<&Address> {
        let mut open = self.feeds.iter().filter(|feed| feed.is_open());
        let feed = open.find(|feed| feed.partitions.binary_search(&partition).is_ok())?;
        Some(&feed.address)
    }

    /// Opens and closes connections to suit the routes, and arranges for the task to be woken when
    /// there is more of that to do.
    fn connect(&mut self, context: &mut Context<'_>) -> Result<(), Error> {
        let routes = self.locator.watch_routes(context);
        if !Arc::ptr_eq(&routes, &self.routes) {
            (self.routes, self.must_assign) = (routes, true);
            self.feeds.iter_mut().for_each(NodeFeed::retry_now);
        }
        loop {
            if std::mem::take(&mut self.must_assign) {
                self.timer = self.assign()?.map(|due| Box::pin(sleep_until(due)));
            }
            for feed in &mut self.feeds {
                if let Poll::Ready(opened) = feed.poll_open(&mut self.streams, context) {
                    opened.or_else(|cause| feed.fail(cause, &self.locator, self.has_started))?;
                    self.must_assign = true;
                }
            }
            self.must_assign |=
                (self.timer.as_mut()).is_some_and(|timer| timer.as_mut().poll(context).is_ready());
            if !self.must_assign {
                return Ok(());
            }
        }
    }

    /// Gives each feed its share. Returns when to do so again.
    fn assign(&mut self) -> Result<Option<Instant>, Error> {
        let (mut shares, mut unrouted) = (BTreeMap::<Address, Vec<_>>::new(), Vec::new());
        for id in self.streams.open() {
            // In mid-move no copy is active, and the old one is as good as any.
            match self.routes.node_of(id).or_else(|| self.address_of(id)) {
                Some(address) => shares.entry(Arc::clone(address)).or_default().push(id),
                None => unrouted.push(id),
            }
        }
        for address in shares.keys() {
            if !self.feeds.iter().any(|feed| feed.address == *address) {
                self.feeds.push(NodeFeed::new(Arc::clone(address)));
            }
        }
        let mut times = Vec::from_iter(self.wait_for(unrouted)?);
        self.feeds.retain_mut(|feed| {
            let share = shares.remove(&feed.address).unwrap_or_default();
            let is_needed = !share.is_empty();
            times.extend(feed.assign(share, &self.streams, &self.locator));
            is_needed || feed.is_open()
        });
        Ok(times.into_iter().min())
    }

    /// Reports partitions that have had no node for some time. Returns when to look again.
    fn wait_for(&mut self, unrouted: Vec<PartitionId>) -> Result<Option<Instant>, Error> {
        if unrouted.is_empty() {
            self.unrouted = None;
            return Ok(None);
        }
        let (config, now) = (&self.locator.config, Instant::now());
        let (since, is_reported) = self.unrouted.get_or_insert((now, false));
        if !config.reconnects && now - *since >= config.retry_timeout {
            return Err(Error::NoActiveCopy(unrouted));
        }
        if now - *since >= SETTLE_TIME && !std::mem::replace(is_reported, true) {
            self.locator.outages.notify(Notice::NoActiveCopy(&unrouted));
        }
        Ok(Some(now + SETTLE_TIME))
    }

    pub(super) fn poll_recv(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Event>, Error>> {
        if self.has_failed {
            return Poll::Ready(Err(Error::Closed));
        }
        // No connection is replaced while a rollback is unanswered, since this fails first.
        self.streams.required_actions.check()?;
        let next = self.poll_feeds(context);
        if let Poll::Ready(Err(_)) = next {
            self.has_failed = true;
            self.feeds.clear();
        }
        next
    }

    fn poll_feeds(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Event>, Error>> {
        loop {
            if let Some(end) = self.streams.next_end() {
                return Poll::Ready(Ok(Some(Event::End(end))));
            }
            if self.streams.open().next().is_none() {
                return Poll::Ready(Ok(None));
            }
            self.connect(context)?;
            let count = self.feeds.len();
            let mut in_turn = (0..count).map(|offset| (self.next_feed + offset) % count);
            let Some((index, next)) = in_turn.find_map(|index| {
                match self.feeds[index].poll_event(&self.streams, context) {
                    Poll::Ready(next) => Some((index, next)),
                    Poll::Pending => None,
                }
            }) else {
                return Poll::Pending;
            };
            self.next_feed = index + 1;
            let (event, failure) = match next {
                // The node has no stream for the partition now. Under a coordinator it has only
                // given up its copy, and the partition lives on.
                Ok(Event::End(end)) if end.reason == EndReason::Deleted => {
                    let is_gone = self.locator.identity.cluster.is_none();
                    (
                        is_gone.then_some(Event::End(end)),
                        Some(Refusal::NotActive.into()),
                    )
                }
                Ok(event) => (Some(event), None),
                Err(cause) => (None, Some(cause)),
            };
            if let Some(cause) = failure {
                self.feeds[index].fail(cause, &self.locator, true)?;
                self.must_assign = true;
            }
            if let Some(event) = event.and_then(|event| self.streams.accept(event)) {
                return Poll::Ready(Ok(Some(event)));
            }
        }
    }

    pub(super) fn resume(&mut self, position: &Position) -> Result<(), ResumeError> {
        self.streams.resume(position)?;
        self.feeds.iter_mut().for_each(|feed| feed.resume(position));
        Ok(())
    }

    pub(super) fn acknowledge(&mut self, positions: Positions) -> Result<(), Error> {
        if self.has_failed {
            return Err(Error::Closed);
        }
        let positions = self.streams.acknowledge(positions)?;
        (self.feeds.iter_mut()).for_each(|feed| feed.acknowledge(&positions));
        Ok(())
    }

    pub(super) async fn close(mut self) -> Result<(), Error> {
        if self.has_failed {
            return Err(Error::Closed);
        }
        if self.streams.name.is_none() {
            return Ok(());
        }
        let config = self.locator.config.clone();
        let closing = async {
            // An acknowledgement whose partition has moved is saved by subscribing at its new node.
            while !self.close_connections().await? {
                self.until_open().await?;
            }
            Ok(())
        };
        let closed = timeout(config.retry_timeout, closing).await;
        closed.unwrap_or(Err(config.timeout_error()))
    }

    /// Returns whether every acknowledgement has now been saved.
    async fn close_connections(&mut self) -> Result<bool, Error> {
        let locator = &self.locator;
        let closing = self.feeds.iter_mut().map(|feed| {
            let (partitions, connection) = (feed.partitions.clone(), feed.take_connection());
            async move {
                match connection {
                    None => Ok(Vec::new()),
                    Some(connection) => match connection.close().await {
                        Ok(()) => Ok(partitions),
                        Err(cause) => feed.fail(cause, locator, true).map(|()| Vec::new()),
                    },
                }
            }
        });
        let saved: Result<Vec<_>, _> = join_all(closing).await.into_iter().collect();
        self.streams.keep_only_unsaved(&saved?.concat());
        Ok(self.streams.open().next().is_none())
    }
}
