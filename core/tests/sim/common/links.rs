//! The DCP connections between the nodes, managed as the follower in `net` manages real ones. A
//! replica has one link to each source that it uses, and the scheduler runs each end separately.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;
use std::time::Instant;

use seqfeed::cluster::Peer;
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Producer, ProducerConfig, StreamFailure,
};
use seqfeed::{Engine, PartitionId};

use super::nodes::address_of;
use super::transport::ReplySender;
use crate::simulation::SimRng;
use crate::simulation::waker::SimWaker;

/// A replica and its source.
pub type Route = (usize, usize);
pub type Links = BTreeMap<Route, Link>;
/// Is sent the error of a takeover, or `None` on success.
type TakeoverSender = ReplySender<Option<String>>;

pub struct Link {
    producer: Producer,
    consumer: Consumer,
    to_producer: Vec<u8>,
    to_consumer: Vec<u8>,
    /// The replica's end, and then the source's.
    wakers: [SimWaker; 2],
    takeovers: BTreeMap<PartitionId, TakeoverSender>,
    pub streaming: BTreeSet<PartitionId>,
}

impl Link {
    /// The replica comes first in `names` and in `engines`.
    pub fn new(
        rng: &mut SimRng<'_>,
        (replica, source): Route,
        names: [&str; 2],
        engines: [&Engine; 2],
    ) -> Self {
        let peer = Peer {
            name: names[1].to_owned(),
            address: address_of(source).to_owned(),
        };
        let config = ConsumerConfig::new(names[0])
            .batch_bytes(rng.pick(&[1, u32::MAX]))
            .window_bytes(rng.pick(&[300, 1 << 20]))
            .between_nodes(peer, Some(address_of(replica).to_owned()));
        Self {
            producer: Producer::new(engines[1], ProducerConfig::new().remember_peers(true))
                .unwrap(),
            consumer: Consumer::connect(engines[0], config).unwrap(),
            to_producer: Vec::new(),
            to_consumer: Vec::new(),
            wakers: [SimWaker::new(), SimWaker::new()],
            takeovers: BTreeMap::new(),
            streaming: BTreeSet::new(),
        }
    }

    /// Whether running that end could do anything, as long as no time passes.
    pub fn is_ready(&self, at_source: bool) -> bool {
        let input = [&self.to_consumer, &self.to_producer][usize::from(at_source)];
        !input.is_empty() || self.wakers[usize::from(at_source)].is_woken()
    }

    pub fn wake(&self, at_source: bool) {
        self.wakers[usize::from(at_source)].wake();
    }

    fn request_stream(&mut self, partition: PartitionId, takeover: Option<TakeoverSender>) {
        if let Some(takeover) = takeover {
            self.end(partition, Some("another took its place".to_owned()));
            self.takeovers.insert(partition, takeover);
            if let Err(cause) = self.consumer.take_over(partition) {
                self.end(partition, Some(cause.to_string()));
            }
        } else if self.consumer.has_stream(partition) || self.takeovers.contains_key(&partition) {
            return;
        } else {
            _ = self.consumer.add_stream(partition);
        }
        self.wake(false);
    }

    /// Delivers some input to one end, and polls it for output. Returns whether it did anything, or
    /// `None` if the connection has ended.
    fn run(&mut self, rng: &mut SimRng<'_>, at_source: bool, now: Instant) -> Option<bool> {
        let (input, output) = match at_source {
            true => (&mut self.to_producer, &mut self.to_consumer),
            false => (&mut self.to_consumer, &mut self.to_producer),
        };
        let len = match input.len() {
            len @ 1.. if rng.one_in(3) => 1 + rng.below(len),
            len => len,
        };
        let waker = &self.wakers[usize::from(at_source)];
        let (bytes, context) = (input.drain(..len), &mut waker.begin_poll());
        let sent = if at_source {
            (self.producer.receive(bytes.as_slice(), now))
                .map(|()| self.producer.poll_transmit(context, now, output))
        } else {
            (self.consumer.receive(bytes.as_slice(), now))
                .map(|()| self.consumer.poll_transmit(context, now, output))
        };
        match sent {
            Ok(Poll::Pending) => Some(len > 0),
            Ok(Poll::Ready(Ok(()))) => {
                waker.wake();
                Some(true)
            }
            // A prepare for a stream that was closed, replaced and abandoned ends the connection.
            Ok(Poll::Ready(Err(Disconnect::Silent(_)))) | Err(Disconnect::Refused { .. }) => None,
            Ok(Poll::Ready(Err(reason))) | Err(reason) => {
                panic!("two correct ends were disconnected: {reason}")
            }
        }
    }

    fn next_event(&mut self) -> Option<ConsumerEvent> {
        let event = self.consumer.next_event()?;
        let (partition, problem) = match &event {
            &ConsumerEvent::StreamStarted { partition, .. } => (partition, None),
            ConsumerEvent::StreamEnded {
                partition, reason, ..
            } => (*partition, Some(format!("{reason:?}"))),
            ConsumerEvent::StreamFailed {
                partition, cause, ..
            } => {
                let is_bad = matches!(cause, StreamFailure::BadMessage { .. });
                assert!(!is_bad, "a correct source was refused: {cause}");
                (*partition, Some(cause.to_string()))
            }
            _ => return Some(event),
        };
        // The event may be about a stream that a takeover has replaced.
        match (self.consumer.has_stream(partition), problem) {
            (true, None) => _ = self.streaming.insert(partition),
            (false, problem @ Some(_)) => self.end(partition, problem),
            _ => {}
        }
        Some(event)
    }

    fn end(&mut self, partition: PartitionId, problem: Option<String>) {
        self.streaming.remove(&partition);
        if let Some(takeover) = self.takeovers.remove(&partition) {
            takeover.send(problem);
        }
    }
}

/// A simulation whose nodes have links.
pub trait Network {
    /// Returns the links, the random numbers and the time.
    fn parts(&mut self) -> (&mut Links, &mut SimRng<'static>, Instant);

    fn partitions(&self) -> u16;

    fn source_of(&self, replica: usize, partition: PartitionId) -> Option<usize>;

    /// Adds a link for `route`, if its nodes can connect.
    fn connect(&mut self, route: Route);

    fn on_event(&mut self, route: Route, event: &ConsumerEvent);

    /// Notes that the node's engine may have work.
    fn wake_engine(&mut self, node: usize);

    /// Makes a node request each stream that it lacks, and close those from its former sources.
    fn ask_for_streams(&mut self, replica: usize) {
        for partition in 0..self.partitions() {
            self.ask_for_stream(replica, partition, None);
        }
    }

    fn ask_for_stream(
        &mut self,
        replica: usize,
        partition: PartitionId,
        takeover: Option<TakeoverSender>,
    ) {
        let source = self.source_of(replica, partition);
        for (&(_, other), link) in self.parts().0.range_mut((replica, 0)..(replica + 1, 0)) {
            if source.is_some_and(|source| source != other) && link.consumer.has_stream(partition) {
                link.consumer.close_stream(partition);
                link.end(partition, Some("it has another source".to_owned()));
                link.wake(false);
            }
        }
        let route = source.map(|source| (replica, source));
        if let Some(route) = route.filter(|route| !self.parts().0.contains_key(route)) {
            self.connect(route);
        }
        match (
            route.and_then(|route| self.parts().0.get_mut(&route)),
            takeover,
        ) {
            (Some(link), takeover) => link.request_stream(partition, takeover),
            (None, Some(takeover)) => takeover.send(Some("no link".to_owned())),
            (None, None) => {}
        }
    }

    /// Runs one end of a link. Returns whether it did anything.
    fn run_link(&mut self, route @ (replica, source): Route, at_source: bool) -> bool {
        let (links, rng, now) = self.parts();
        let Some(link) = links.get_mut(&route) else {
            return false;
        };
        let Some(mut has_worked) = link.run(rng, at_source, now) else {
            self.drop_links(|other| other == route);
            return true;
        };
        while let Some(event) = self.parts().0.get_mut(&route).and_then(Link::next_event) {
            self.on_event(route, &event);
            has_worked = true;
        }
        self.wake_engine(if at_source { source } else { replica });
        has_worked
    }

    /// Drops the matching links. Bytes in flight are lost, even in the middle of a frame.
    fn drop_links(&mut self, is_dropped: impl Fn(Route) -> bool) {
        let mut routes = Vec::from_iter(self.parts().0.keys().copied());
        routes.retain(|&route| is_dropped(route));
        for route @ (replica, source) in routes {
            let mut link = self.parts().0.remove(&route).unwrap();
            (0..self.partitions()).for_each(|id| link.end(id, Some("the link is cut".to_owned())));
            drop(link);
            self.wake_engine(replica);
            self.wake_engine(source);
        }
    }
}
