//! The DCP connections between the nodes, managed as the follower in `net` manages real ones. A
//! replica has one link to each source that it uses, and the scheduler runs each end separately.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll, Waker};

use seqfeed::cluster::Peer;
use seqfeed::dcp::StreamFailure::{self, Guard};
use seqfeed::dcp::{Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Producer, ProducerConfig};
use seqfeed::{PartitionId, RoleError};

use super::World;
use super::node::{ADDRESSES, node_at};
use super::tracer::{RarePath, trace};
use super::transport::ReplySender;

/// A replica and its source.
pub(super) type Route = (usize, usize);

pub(super) struct Link {
    producer: Producer,
    consumer: Consumer,
    to_producer: Vec<u8>,
    to_consumer: Vec<u8>,
    /// Each takeover in progress, with the sender for its error, or for `None` on success.
    takeovers: BTreeMap<PartitionId, ReplySender<Option<String>>>,
    pub streaming: BTreeSet<PartitionId>,
}

impl World<'_> {
    pub(super) fn source_of(&self, replica: usize, partition: PartitionId) -> Option<usize> {
        let process = self.nodes[replica].process.as_ref()?;
        process.engine.report(partition).source().map(node_at)
    }

    /// Makes a node request each stream that it lacks, and close those from its former sources.
    pub(super) fn ask_for_streams(&mut self, replica: usize) {
        for partition in 0..self.partitions {
            self.ask_for_stream(replica, partition, None);
        }
    }

    pub(super) fn ask_for_stream(
        &mut self,
        replica: usize,
        partition: PartitionId,
        takeover: Option<ReplySender<Option<String>>>,
    ) {
        let source = self.source_of(replica, partition);
        for (&(_, other), link) in self.links.range_mut((replica, 0)..(replica + 1, 0)) {
            if source.is_some_and(|source| source != other) && link.consumer.has_stream(partition) {
                link.consumer.close_stream(partition);
                link.end(partition, Some("it has another source".to_owned()));
            }
        }
        let link = source.and_then(|source| self.connect((replica, source)));
        match (link, takeover) {
            (None, None) => {}
            (None, Some(takeover)) => takeover.send(Some("no link".to_owned())),
            (Some(link), Some(takeover)) => {
                link.end(partition, Some("another took its place".to_owned()));
                link.takeovers.insert(partition, takeover);
                if let Err(cause) = link.consumer.take_over(partition) {
                    link.end(partition, Some(cause.to_string()));
                }
            }
            (Some(link), None)
                if link.consumer.has_stream(partition)
                    || link.takeovers.contains_key(&partition) => {}
            (Some(link), None) => drop(link.consumer.add_stream(partition)),
        }
    }

    fn connect(&mut self, route @ (replica, source): Route) -> Option<&mut Link> {
        let names = [replica, source].map(|id| self.nodes[id].dir.name);
        let can_connect = self.can_reach(replica, source) && self.is_serving(source);
        if !self.links.contains_key(&route) && can_connect && names[0] != names[1] {
            let peer = Peer {
                name: names[1].to_owned(),
                address: ADDRESSES[source].to_owned(),
            };
            let config = ConsumerConfig::new(names[0])
                .batch_bytes(self.rng.pick(&[1, u32::MAX]))
                .window_bytes(self.rng.pick(&[300, 1 << 20]))
                .between_nodes(peer, Some(ADDRESSES[replica].to_owned()));
            let [here, there] = [replica, source].map(|id| &self.process(id).engine);
            let link = Link {
                producer: Producer::new(there, ProducerConfig::new().remember_peers(true)).unwrap(),
                consumer: Consumer::connect(here, config).unwrap(),
                to_producer: Vec::new(),
                to_consumer: Vec::new(),
                takeovers: BTreeMap::new(),
                streaming: BTreeSet::new(),
            };
            self.links.insert(route, link);
            self.record_source(route);
        }
        self.links.get_mut(&route)
    }

    /// Delivers some input to one end, and polls it for output. Returns whether it did anything.
    pub(super) fn run_link(&mut self, route @ (replica, source): Route, at_source: bool) -> bool {
        let Some(link) = self.links.get_mut(&route) else {
            return false;
        };
        let (input, output) = match at_source {
            true => (&mut link.to_producer, &mut link.to_consumer),
            false => (&mut link.to_consumer, &mut link.to_producer),
        };
        let len = match input.len() {
            len @ 1.. if self.rng.one_in(3) => 1 + self.rng.below(len),
            len => len,
        };
        let (bytes, context) = (input.drain(..len), &mut Context::from_waker(Waker::noop()));
        let sent = if at_source {
            (link.producer.receive(bytes.as_slice(), self.now))
                .map(|()| link.producer.poll_transmit(context, self.now, output))
        } else {
            (link.consumer.receive(bytes.as_slice(), self.now))
                .map(|()| link.consumer.poll_transmit(context, self.now, output))
        };
        drop(bytes);
        let has_sent = match sent {
            Ok(Poll::Pending) => false,
            Ok(Poll::Ready(Ok(()))) => true,
            // A prepare for a stream that was closed, replaced and abandoned ends the connection.
            Ok(Poll::Ready(Err(Disconnect::Silent(_)))) | Err(Disconnect::Refused { .. }) => {
                self.drop_links(|other| other == route);
                return true;
            }
            Ok(Poll::Ready(Err(reason))) | Err(reason) => {
                panic!("two correct ends were disconnected: {reason}")
            }
        };
        let events = Vec::from_iter(std::iter::from_fn(|| link.consumer.next_event()));
        let has_worked = len > 0 || has_sent || !events.is_empty();
        for event in events {
            trace!(self.tracer, "n{replica}<n{source}: {event:?}");
            self.on_event(route, event);
        }
        let node = if at_source { source } else { replica };
        self.nodes[node].process.as_mut().unwrap().is_idle = false;
        has_worked
    }

    fn on_event(&mut self, route: Route, event: ConsumerEvent) {
        let link = self.links.get_mut(&route).unwrap();
        let (partition, problem) = match event {
            ConsumerEvent::StreamStarted { partition, .. }
                if link.consumer.has_stream(partition) =>
            {
                link.streaming.insert(partition);
                let authored = &mut self.nodes[route.0].dir.authored;
                authored.retain(|&id| self.writes[id].partition != partition);
                return self.check_unique_name(route);
            }
            ConsumerEvent::StreamEnded {
                partition, reason, ..
            } => (partition, format!("{reason:?}")),
            ConsumerEvent::StreamFailed {
                partition, cause, ..
            } => {
                let is_bad = matches!(cause, StreamFailure::BadMessage { .. });
                assert!(!is_bad, "a correct source was refused: {cause}");
                match &cause {
                    Guard(RoleError::DurableWrites) => {
                        self.tracer.count(RarePath::KeptDurableWrites)
                    }
                    Guard(RoleError::Unrelated) => self.tracer.count(RarePath::RefusedUnrelated),
                    Guard(RoleError::NameInUse) => self.tracer.count(RarePath::NameRefused),
                    _ => {}
                }
                (partition, cause.to_string())
            }
            _ => return,
        };
        // The event may be about a stream that a takeover has replaced.
        if !link.consumer.has_stream(partition) {
            link.end(partition, Some(problem));
        }
    }

    /// A clone must not acknowledge for the replica that it was copied from.
    fn check_unique_name(&self, (replica, source): Route) {
        let name = self.nodes[replica].dir.name;
        let namesakes = self.links.iter().filter(|&(&(other, to), link)| {
            to == source && self.nodes[other].dir.name == name && !link.streaming.is_empty()
        });
        let count = namesakes.count();
        assert_eq!(count, 1, "rule 1: two replicas stream as {name}");
    }

    /// Drops the matching links. Bytes in flight are lost, even in the middle of a frame.
    pub(super) fn drop_links(&mut self, is_dropped: impl Fn(Route) -> bool) {
        let mut routes = Vec::from_iter(self.links.keys().copied());
        routes.retain(|&route| is_dropped(route));
        for route @ (replica, source) in routes {
            let mut link = self.links.remove(&route).unwrap();
            (0..self.partitions).for_each(|id| link.end(id, Some("the link is cut".to_owned())));
            drop(link);
            for id in [replica, source] {
                (self.nodes[id].process.iter_mut()).for_each(|process| process.is_idle = false);
            }
        }
    }
}

impl Link {
    fn end(&mut self, partition: PartitionId, problem: Option<String>) {
        self.streaming.remove(&partition);
        if let Some(takeover) = self.takeovers.remove(&partition) {
            takeover.send(problem);
        }
    }
}
