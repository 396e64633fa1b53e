//! The DCP connections between the nodes, which do what `net` has a follower do.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll, Waker};

use seqfeed::cluster::Peer;
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Producer, ProducerConfig, StreamFailure,
};
use seqfeed::{PartitionId, RoleError};

use super::World;
use super::node::{ADDRESSES, node_at};
use super::report::{Path, trace};
use super::transport::Slot;

/// A replica and its source.
pub(super) type Route = (usize, usize);

pub(super) struct Link {
    producer: Producer,
    consumer: Consumer,
    to_producer: Vec<u8>,
    to_consumer: Vec<u8>,
    /// Each takeover under way, and where it says what went wrong.
    takeovers: BTreeMap<PartitionId, Slot<Option<String>>>,
    pub streaming: BTreeSet<PartitionId>,
}

impl World<'_> {
    pub(super) fn source_of(&self, replica: usize, partition: PartitionId) -> Option<usize> {
        let report = self.nodes[replica]
            .process
            .as_ref()?
            .engine
            .report(partition);
        report.source().map(node_at)
    }

    /// Has a node ask for each stream that it lacks, and close those of sources that it has left.
    pub(super) fn ask_for_streams(&mut self, replica: usize) {
        for partition in 0..self.partitions {
            self.ask_for_stream(replica, partition, None);
        }
    }

    pub(super) fn ask_for_stream(
        &mut self,
        replica: usize,
        partition: PartitionId,
        takeover: Option<Slot<Option<String>>>,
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
            (None, takeover) => takeover
                .into_iter()
                .for_each(|it| it.fill(Some("no link".to_owned()))),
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
        let names = [replica, source].map(|id| self.nodes[id].folder.name);
        let can_connect = self.can_reach(replica, source) && self.is_serving(source);
        if !self.links.contains_key(&route) && can_connect && names[0] != names[1] {
            let peer = Peer {
                name: names[1].to_owned(),
                address: ADDRESSES[source].to_owned(),
            };
            let config = ConsumerConfig::new(names[0])
                .batch_bytes(self.dice.pick(&[1, u32::MAX]))
                .window_bytes(self.dice.pick(&[300, 1 << 20]))
                .between_nodes(peer, Some(ADDRESSES[replica].to_owned()));
            let [here, there] =
                [replica, source].map(|id| &self.nodes[id].process.as_ref().unwrap().engine);
            let link = Link {
                producer: Producer::new(there, ProducerConfig::new().remember_peers(true)).unwrap(),
                consumer: Consumer::connect(here, config).unwrap(),
                to_producer: Vec::new(),
                to_consumer: Vec::new(),
                takeovers: BTreeMap::new(),
                streaming: BTreeSet::new(),
            };
            self.links.insert(route, link);
            self.note_source(route);
        }
        self.links.get_mut(&route)
    }

    /// Gives one end a turn: it takes some of its input, and says what it has to.
    pub(super) fn run_link(&mut self, route @ (replica, source): Route, at_source: bool) -> bool {
        let Some(link) = self.links.get_mut(&route) else {
            return false;
        };
        let (input, output) = match at_source {
            true => (&mut link.to_producer, &mut link.to_consumer),
            false => (&mut link.to_consumer, &mut link.to_producer),
        };
        let len = match input.len() {
            len @ 1.. if self.dice.one_in(3) => 1 + self.dice.below(len),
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
            // A prepare for a stream that was closed, replaced and given up ends the connection.
            Ok(Poll::Ready(Err(Disconnect::Silent(_)))) | Err(Disconnect::Refused { .. }) => {
                self.drop_links(|other| other == route);
                return true;
            }
            Ok(Poll::Ready(Err(reason))) | Err(reason) => {
                panic!("two sound ends were disconnected: {reason}")
            }
        };
        let events = Vec::from_iter(std::iter::from_fn(|| link.consumer.next_event()));
        let has_worked = len > 0 || has_sent || !events.is_empty();
        for event in events {
            trace!(self.report, "n{replica}<n{source}: {event:?}");
            self.on_event(route, event);
        }
        let process = self.nodes[if at_source { source } else { replica }]
            .process
            .as_mut();
        process.unwrap().is_idle = false;
        has_worked
    }

    fn on_event(&mut self, route: Route, event: ConsumerEvent) {
        let link = self.links.get_mut(&route).unwrap();
        let (partition, problem) = match event {
            ConsumerEvent::StreamStarted { partition, .. }
                if link.consumer.has_stream(partition) =>
            {
                link.streaming.insert(partition);
                let authored = &mut self.nodes[route.0].folder.authored;
                authored.retain(|&id| self.writes[id].partition != partition);
                return self.check_one_of_a_name(route);
            }
            ConsumerEvent::StreamEnded {
                partition, reason, ..
            } => (partition, format!("{reason:?}")),
            ConsumerEvent::StreamFailed {
                partition, cause, ..
            } => {
                match cause {
                    StreamFailure::Guard(RoleError::DurableWrites) => {
                        self.report.count(Path::KeptDurableWrites)
                    }
                    StreamFailure::Guard(RoleError::Unrelated) => {
                        self.report.count(Path::KeptFromAStranger)
                    }
                    StreamFailure::Guard(RoleError::NameInUse) => {
                        self.report.count(Path::NameRefused)
                    }
                    StreamFailure::BadMessage { .. } => {
                        panic!("a sound source was refused: {cause}")
                    }
                    _ => {}
                }
                (partition, cause.to_string())
            }
            _ => return,
        };
        // The news may be of a stream that a takeover has replaced.
        if !link.consumer.has_stream(partition) {
            link.end(partition, Some(problem));
        }
    }

    /// A clone must not acknowledge for the replica that it was copied from.
    fn check_one_of_a_name(&self, (replica, source): Route) {
        let name = self.nodes[replica].folder.name;
        let namesakes = self.links.iter().filter(|&(&(other, to), link)| {
            to == source && self.nodes[other].folder.name == name && !link.streaming.is_empty()
        });
        assert_eq!(
            namesakes.count(),
            1,
            "rule 1: two replicas stream as {name}"
        );
    }

    /// Whatever was on its way is lost, even part of a frame.
    pub(super) fn drop_links(&mut self, is_dropped: impl Fn(Route) -> bool) {
        let routes = Vec::from_iter(
            self.links
                .keys()
                .copied()
                .filter(|&route| is_dropped(route)),
        );
        for route @ (replica, source) in routes {
            let mut link = self.links.remove(&route).unwrap();
            (0..self.partitions).for_each(|it| link.end(it, Some("the link is cut".to_owned())));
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
            takeover.fill(problem);
        }
    }
}
