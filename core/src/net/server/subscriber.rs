//! The server's end of a remote subscription.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::event::RecvError;
use crate::history::Positions;
use crate::net::error::{Error, malformed};
use crate::net::remote::codec::{self, Message};
use crate::net::socket::FULL_BYTES;
use crate::stream::EngineInternals;
use crate::subscription::Subscription;
use crate::sync::Arc;

pub(super) struct Subscriber {
    subscription: Subscription,
    resumes: u64,
    /// The peer has been told that nothing comes, unless it resumes.
    has_no_more: bool,
    scratch: Vec<u8>,
}

impl Subscriber {
    pub(super) fn new(internals: &Arc<EngineInternals>, request: &[u8]) -> Result<Self, String> {
        let request = codec::decode_request(request).map_err(|_| "the request is malformed")?;
        let subscription = Subscription::new(internals, &request, Duration::ZERO)
            .map_err(|refused| refused.to_string())?;
        Ok(Self {
            subscription,
            resumes: 0,
            has_no_more: false,
            scratch: Vec::new(),
        })
    }

    pub(super) fn positions(&self) -> Positions {
        self.subscription.positions()
    }

    pub(super) fn talk(&mut self, context: &mut Context<'_>, out: &mut Vec<u8>) {
        let enough = out.len() + 4 * FULL_BYTES;
        while !self.has_no_more
            && out.len() < enough
            && let Poll::Ready(next) = self.subscription.poll_recv(context)
        {
            self.has_no_more = matches!(next, Ok(None) | Err(RecvError::MustResume(_)));
            let scratch = &mut self.scratch;
            let cause;
            let message = match next {
                Ok(Some(event)) => {
                    codec::encode_event(event, scratch, out);
                    continue;
                }
                Ok(None) => Message::Done,
                Err(RecvError::MustResume(_)) => Message::Stalled(self.resumes),
                Err(RecvError::Closed { partition }) => {
                    let at = self.subscription.position(partition);
                    Message::CutShort(at.expect("it has a stream").clone())
                }
                Err(error) => {
                    cause = match &error {
                        RecvError::Store { cause, .. } => cause.to_string(),
                        _ => error.to_string(),
                    };
                    Message::Failed(error.partition(), &cause)
                }
            };
            message.encode(scratch, out);
        }
    }

    pub(super) fn resume(&mut self, position: &[u8]) -> Result<(), Error> {
        // It is refused if the stream has ended meanwhile, as the peer is about to hear.
        let _ = self
            .subscription
            .resume(codec::decode_position(position).map_err(malformed)?);
        (self.resumes, self.has_no_more) = (self.resumes + 1, false);
        Ok(())
    }
}
