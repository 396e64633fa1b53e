//! The server's end of a `RemoteSubscription`. It runs a local subscription as a connection's feed,
//! and encodes the events of that.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::SubscribeError;
use crate::dcp::wire::Status;
use crate::event::RecvError;
use crate::history::Positions;
use crate::net::error::{Error, malformed};
use crate::net::remote::codec::{self, ServerMessage};
use crate::net::socket::HIGH_WATER_BYTES;
use crate::store_api::with_causes;
use crate::stream::EngineInternals;
use crate::subscription::Subscription;
use crate::sync::Arc;

pub(super) struct ServedSubscription {
    subscription: Subscription,

    /// Whether there is nothing more to send until the peer resumes.
    has_no_more: bool,
    scratch: Vec<u8>,
}

impl ServedSubscription {
    pub(super) fn new(
        internals: &Arc<EngineInternals>,
        request: &[u8],
    ) -> Result<Self, (Status, String)> {
        let request = codec::decode_request(request)
            .map_err(|_| (Status::EINVAL, "the request is malformed".to_owned()))?;
        let subscription = Subscription::new(internals, &request, Duration::ZERO).map_err(
            |refused| match refused {
                SubscribeError::Incomplete(_) => (Status::ETMPFAIL, with_causes(&refused)),
                SubscribeError::NoHistory | SubscribeError::NoOldValues => {
                    (Status::NOT_SUPPORTED, with_causes(&refused))
                }
                _ => (Status::EINVAL, with_causes(&refused)),
            },
        )?;
        Ok(Self {
            subscription,

            has_no_more: false,
            scratch: Vec::new(),
        })
    }

    pub(super) fn positions(&self) -> Positions {
        self.subscription.positions()
    }

    pub(super) fn produce(&mut self, context: &mut Context<'_>, out: &mut Vec<u8>) {
        let enough = out.len() + 4 * HIGH_WATER_BYTES;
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
                    // The subscriber's end checks that its reader has accepted them.
                    self.subscription.accept_missing_versions();
                    continue;
                }
                Ok(None) => ServerMessage::Done,
                // The peer has been sent the rollback, so it knows that it must resume.
                Err(RecvError::MustResume(_)) => return,
                Err(RecvError::Closed { partition }) => {
                    let at = self.subscription.position(partition);
                    ServerMessage::CutShort(at.expect("it has a stream").clone())
                }
                Err(error) => {
                    cause = with_causes(match &error {
                        RecvError::Store { cause, .. } => cause,
                        _ => &error,
                    });
                    ServerMessage::Failed(error.partition(), &cause)
                }
            };
            message.encode(scratch, out);
        }
    }

    pub(super) fn resume(&mut self, position: &[u8]) -> Result<(), Error> {
        let position = codec::decode_position(position).map_err(malformed)?;
        // The resume fails if the stream has ended meanwhile, and the peer is about to get that
        // event.
        let _ = self.subscription.resume(position);
        self.has_no_more = false;
        Ok(())
    }
}
