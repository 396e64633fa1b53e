//! What a connection becomes once it streams: a producer, a consumer or a subscription.

use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::Shared;
use crate::change::{PartitionId, Seqno};
use crate::dcp::wire::{
    Body, Decoder, Frame, Invalid, Kind, Opcode, OpenFlags, Request, Status, StreamFlags,
};
use crate::dcp::{Consumer, ConsumerConfig, Disconnect, Features, Producer, ProducerConfig};
use crate::event::RecvError;
use crate::net::control::RESUME;
use crate::net::error::{Error, malformed, require};
use crate::net::remote::codec::{self, Message};
use crate::net::socket::{self, FULL_BYTES, Talker};
use crate::subscription::Subscription;
use crate::sync::{Arc, Mutex};

const MAX_NAME_BYTES: usize = 250;
const BUSY: Invalid = Invalid {
    status: Status::ETMPFAIL,
    reason: "the engine is closed, or has too many subscribers",
};

pub(super) enum Feed {
    Producer(Box<Producer>),
    Consumer(Box<Consumer>),
    Subscriber(Box<Subscriber>),
}

/// A connection's feed, as the server's figures see it.
#[derive(Clone)]
pub(super) struct Reader {
    pub(super) name: String,
    pub(super) feed: Arc<Mutex<Feed>>,
}

impl Reader {
    pub(super) fn new(name: &[u8], feed: Feed) -> Self {
        let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into_owned();
        Self {
            name,
            feed: Arc::new(Mutex::new(feed)),
        }
    }
}

/// Whether a frame is for a connection's feed, if it has one.
pub(super) fn is_for_a_feed(frame: &Frame<'_>) -> bool {
    let is_dcp = (Opcode::OPEN.0..=Opcode::OSO_SNAPSHOT.0).contains(&frame.opcode.0);
    is_dcp || frame.opcode == RESUME || matches!(frame.kind, Kind::Response { .. })
}

pub(super) fn check_control(shared: &Shared) -> Result<(), Invalid> {
    require(
        shared.config.allows_control,
        Status::EACCESS,
        "the server does not allow control",
    )
}

/// A takeover would end with the partition dead here.
pub(super) fn check_allowed(shared: &Shared, frame: &Frame<'_>) -> Result<(), Invalid> {
    let is_request =
        frame.opcode == Opcode::STREAM_REQUEST && matches!(frame.kind, Kind::Request { .. });
    let flags = frame.extras.first_chunk().filter(|_| is_request);
    match flags.map(|&flags| StreamFlags::from_bits_retain(u32::from_be_bytes(flags))) {
        Some(flags) if flags.contains(StreamFlags::TAKEOVER) => check_control(shared),
        _ => Ok(()),
    }
}

impl Feed {
    /// The end that an open asks for, if it accepts the open. The caller sends the reply.
    pub(super) fn open(
        shared: &Shared,
        frame: &Frame<'_>,
        features: Features,
    ) -> Result<Self, Invalid> {
        let Body::Open(open) = Request::parse(frame, features.collections)?.body else {
            return Err(Invalid {
                status: Status::EINVAL,
                reason: "the connection has not been opened for DCP",
            });
        };
        let mut feed = if open.flags.contains(OpenFlags::PRODUCER) {
            let producer = Producer::on(&shared.sources, ProducerConfig::new().features(features));
            Self::Producer(Box::new(producer.map_err(|_| BUSY)?))
        } else {
            check_control(shared)?;
            Self::consumer(shared, features)?
        };
        let reply = feed.ask(frame)?;
        match Decoder::new()
            .next(&mut &reply[..])
            .ok()
            .flatten()
            .map(|reply| reply.kind)
        {
            Some(Kind::Response {
                status: Status::SUCCESS,
            }) => Ok(feed),
            Some(Kind::Response { status }) => Err(Invalid {
                status,
                reason: "the open's flags or value are not accepted",
            }),
            _ => Err(BUSY),
        }
    }

    pub(super) fn consumer(shared: &Shared, features: Features) -> Result<Self, Invalid> {
        let config = ConsumerConfig::new(&shared.config.name).features(features);
        let consumer = Consumer::on(shared.table(), config).map_err(|_| BUSY)?;
        Ok(Self::Consumer(Box::new(consumer)))
    }

    /// The reply of a feed that has no stream yet.
    pub(super) fn ask(&mut self, frame: &Frame<'_>) -> Result<Vec<u8>, Invalid> {
        let (now, mut reply) = (socket::now(), Vec::new());
        let context = &mut Context::from_waker(Waker::noop());
        let answered = self
            .hear(frame, now)
            .and_then(|()| self.talk(context, now, &mut reply));
        answered.map(|()| reply).map_err(|_| BUSY)
    }

    /// Also returns where its streams start.
    pub(super) fn subscribe(shared: &Shared, request: &[u8]) -> Result<(Self, Vec<u8>), String> {
        let request = codec::decode_request(request)
            .map_err(|_| "the request is malformed, or from a newer release")?;
        let subscription = Subscription::new(&shared.sources, &request, Duration::ZERO)
            .map_err(|refused| refused.to_string())?;
        let positions = codec::encode_positions(subscription.positions().iter());
        let subscriber = Subscriber {
            subscription,
            resumes: 0,
            has_no_more: false,
            scratch: Vec::new(),
        };
        Ok((Self::Subscriber(Box::new(subscriber)), positions))
    }

    pub(super) fn hear(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), Error> {
        match self {
            Self::Producer(producer) => Ok(producer.receive_frame(frame, now)?),
            Self::Consumer(consumer) => Ok(consumer.receive_frame(frame, now)?),
            Self::Subscriber(subscriber) if frame.opcode == RESUME => {
                subscriber.resume(frame.value)
            }
            Self::Subscriber(_) => Err(Disconnect::Unexpected(frame.opcode).into()),
        }
    }

    pub(super) fn progress(&self) -> Vec<(PartitionId, Seqno)> {
        match self {
            Self::Producer(producer) => producer.progress().collect(),
            Self::Consumer(_) => Vec::new(),
            Self::Subscriber(subscriber) => {
                let positions = subscriber.subscription.positions();
                positions
                    .iter()
                    .map(|at| (at.partition(), at.seqno()))
                    .collect()
            }
        }
    }
}

impl Talker for Feed {
    /// Each end logs what matters among its events, so they are dropped.
    fn talk(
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
            Self::Subscriber(subscriber) => subscriber.talk(context, out),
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

pub(super) struct Subscriber {
    subscription: Subscription,
    resumes: u64,
    /// The peer has been told that nothing comes, unless it resumes.
    has_no_more: bool,
    scratch: Vec<u8>,
}

impl Subscriber {
    fn talk(&mut self, context: &mut Context<'_>, out: &mut Vec<u8>) {
        let enough = out.len() + 4 * FULL_BYTES;
        while !self.has_no_more
            && out.len() < enough
            && let Poll::Ready(next) = self.subscription.poll_recv(context)
        {
            self.has_no_more = matches!(next, Ok(None) | Err(RecvError::MustResume(_)));
            match next {
                Ok(Some(event)) => codec::encode_event(event, &mut self.scratch, out),
                Ok(None) => Message::Done.encode(&mut self.scratch, out),
                Err(RecvError::MustResume(_)) => {
                    Message::Stalled(self.resumes).encode(&mut self.scratch, out)
                }
                Err(RecvError::Store { partition, cause }) => {
                    Message::Failed(partition, &cause.to_string()).encode(&mut self.scratch, out)
                }
            }
        }
    }

    fn resume(&mut self, position: &[u8]) -> Result<(), Error> {
        // It is refused if the stream has ended meanwhile, as the peer is about to hear.
        let _ = self
            .subscription
            .resume(codec::decode_position(position).map_err(malformed)?);
        (self.resumes, self.has_no_more) = (self.resumes + 1, false);
        Ok(())
    }
}
