//! A connection's feed: the DCP producer, DCP consumer or subscription that it has opened. A
//! session has at most one, passes it the peer's frames, and sends the frames that it produces.

use std::task::Context;
use std::time::Instant;

use super::config::ServerConfig;
use super::subscriber::ServedSubscription;
use crate::change::{PartitionId, Seqno};
use crate::dcp::wire::{
    Body, DcpRequest, Frame, FrameKind, Invalid, Opcode, OpenFlags, Status, StreamFlags,
};
use crate::dcp::{
    Consumer, ConsumerConfig, DcpEndpoint as _, Features, Producer, ProducerConfig, require,
};
use crate::net::error::Error;
use crate::net::protocol::{ACKNOWLEDGE, RESUME, UNSUBSCRIBE};
use crate::net::socket::FrameSource;
use crate::stream::EngineInternals;
use crate::sync::{Arc, Mutex};

const MAX_NAME_BYTES: usize = 250;
const BUSY: Invalid = Invalid::new(
    Status::ETMPFAIL,
    "the engine is closed, or has too many subscribers",
);

pub(super) enum Feed {
    Producer(Box<Producer>),
    Consumer(Box<Consumer>),
    Subscriber(Box<ServedSubscription>),
}

/// A feed and its peer's name. The session shares it with the server's statistics.
#[derive(Clone)]
pub(super) struct NamedFeed {
    pub(super) name: String,
    pub(super) state: Arc<Mutex<Feed>>,
}

impl NamedFeed {
    pub(super) fn new(name: &[u8], feed: Feed) -> Self {
        let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into_owned();
        Self {
            name,
            state: Arc::new(Mutex::new(feed)),
        }
    }
}

/// Returns whether a frame is for the connection's feed, if it has one.
pub(super) fn is_for_a_feed(frame: &Frame<'_>) -> bool {
    let is_dcp = (Opcode::OPEN.0..=Opcode::OSO_SNAPSHOT.0).contains(&frame.opcode.0);
    is_dcp
        || [Opcode::REPAIR, Opcode::REPORT, Opcode::SUBSCRIBERS].contains(&frame.opcode)
        || [RESUME, ACKNOWLEDGE, UNSUBSCRIBE].contains(&frame.opcode)
        || matches!(frame.kind, FrameKind::Response { .. })
}

/// Refuses a takeover unless the server allows control, since it leaves the partition dead here.
pub(super) fn check_allowed(config: &ServerConfig, frame: &Frame<'_>) -> Result<(), Invalid> {
    let is_request =
        frame.opcode == Opcode::STREAM_REQUEST && matches!(frame.kind, FrameKind::Request { .. });
    let flags = frame.extras.first_chunk().filter(|_| is_request);
    match flags.map(|&flags| StreamFlags::from_bits_retain(u32::from_be_bytes(flags))) {
        Some(flags) if flags.contains(StreamFlags::TAKEOVER) => config.check_control(),
        _ => Ok(()),
    }
}

impl Feed {
    /// Opens the producer or consumer that a DCP open asks for. The caller sends the reply.
    pub(super) fn open(
        internals: &Arc<EngineInternals>,
        config: &ServerConfig,
        frame: &Frame<'_>,
        features: Features,
    ) -> Result<Self, Invalid> {
        let Body::Open(open) = DcpRequest::parse(frame, features.collections)?.body else {
            return Err(Invalid::einval(
                "the connection has not been opened for DCP",
            ));
        };
        let opened = if open.flags.contains(OpenFlags::PRODUCER) {
            let mut settings = ProducerConfig::new().features(features);
            settings.remembers_peers = config.remembers_peers;
            settings.accepts_later_terms = config.allows_control;
            let mut producer = Box::new(Producer::on(internals, settings).map_err(|_| BUSY)?);
            producer.on_open(&open).map(|()| Self::Producer(producer))
        } else {
            config.check_manual_control()?;
            let config = ConsumerConfig::new(&config.name).features(features);
            let mut consumer = Box::new(Consumer::on(&internals.table, config).map_err(|_| BUSY)?);
            consumer.on_open(&open).map(|()| Self::Consumer(consumer))
        };
        require(!internals.table.is_closed(), BUSY)?;
        opened.map_err(|status| Invalid::new(status, "the open's flags or value are not accepted"))
    }

    pub(super) fn handle_frame(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), Error> {
        match self {
            Self::Producer(producer) => Ok(producer.handle_frame(frame, now)?),
            Self::Consumer(consumer) => Ok(consumer.handle_frame(frame, now)?),
            Self::Subscriber(subscriber) => subscriber.handle_frame(frame),
        }
    }

    /// Returns `false` for a consumer, which sends only short replies.
    pub(super) fn sends_changes(&self) -> bool {
        !matches!(self, Self::Consumer(_))
    }

    /// Returns the highest seqno sent for each partition that is being streamed.
    pub(super) fn progress(&self) -> Vec<(PartitionId, Seqno)> {
        match self {
            Self::Producer(producer) => producer.progress().collect(),
            Self::Consumer(_) => Vec::new(),
            Self::Subscriber(subscriber) => {
                let positions = subscriber.positions();
                positions
                    .iter()
                    .map(|at| (at.partition(), at.seqno()))
                    .collect()
            }
        }
    }
}

impl FrameSource for Feed {
    /// The producer and the consumer log their own important events, so the events are dropped
    /// here.
    fn produce(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        match self {
            Self::Producer(producer) => {
                let _ = producer.poll_transmit(context, now, out)?;
                while producer.next_event().is_some() {}
            }
            Self::Consumer(consumer) => {
                let _ = consumer.poll_transmit(context, now, out)?;
                while consumer.next_event().is_some() {}
            }
            Self::Subscriber(subscriber) => subscriber.produce(context, out),
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Producer(producer) => producer.deadline(),
            Self::Consumer(consumer) => consumer.deadline(),
            Self::Subscriber(_) => None,
        }
    }
}
