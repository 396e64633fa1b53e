//! The server's end of a `RemoteSubscription`. It runs a local subscription as a connection's feed,
//! and encodes the events of that.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::named;
use super::replies::ErrorReply;
use crate::dcp::Disconnect;
use crate::dcp::wire::{Frame, Invalid, Status};
use crate::encoding::Fields;
use crate::event::RecvError;
use crate::history::Positions;
use crate::net::error::{Error, malformed};
use crate::net::protocol::{ACKNOWLEDGE, RESUME, UNSUBSCRIBE};
use crate::net::remote::codec::{self, ServerMessage};
use crate::net::socket::HIGH_WATER_BYTES;
use crate::partition::{Saving, SubscriberError, Unavailable};
use crate::store_api::{StoreError, with_causes};
use crate::stream::EngineInternals;
use crate::subscription::{SubscribeError, Subscription, check_delivered};
use crate::sync::Arc;

pub(super) struct ServedSubscription {
    /// This is `None` once the peer has unsubscribed.
    subscription: Option<Subscription>,
    /// The save that the peer waits for, after it has unsubscribed.
    saving: Option<Saving>,
    /// Why an acknowledgement was refused, until that has been sent.
    refusal: Option<SubscriberError>,
    /// Whether there is nothing more to send until the peer resumes.
    has_no_more: bool,
    scratch: Vec<u8>,
}

impl ServedSubscription {
    /// Subscribes, under `name` unless that is empty. Also returns the value of the reply.
    pub(super) async fn new(
        internals: &Arc<EngineInternals>,
        name: &[u8],
        request: &[u8],
    ) -> Result<(Self, Vec<u8>), ErrorReply> {
        let request = codec::decode_request(request)
            .map_err(|_| Invalid::einval("the request is malformed"))?;
        let subscribed = match name {
            [] => Subscription::new(internals, &request, Duration::ZERO),
            _ => named::subscribe(internals, name, request).await,
        };
        let subscription = subscribed.map_err(|refused| {
            let status = match refused {
                SubscribeError::Name(refused) => return refused.into(),
                SubscribeError::Incomplete(_)
                | SubscribeError::TooMany(_)
                | SubscribeError::Unavailable(Unavailable::Closed) => Status::ETMPFAIL,
                // A client of a cluster may have an old route to a copy that has been deleted.
                SubscribeError::Unavailable(_) => Status::NOT_STORED,
                SubscribeError::NoHistory | SubscribeError::NoOldValues => Status::NOT_SUPPORTED,
                _ => Status::EINVAL,
            };
            ErrorReply(status, with_causes(&refused))
        })?;
        let mut reply = codec::encode_positions(subscription.positions().iter());
        if !name.is_empty() {
            reply.push(subscription.has_new_name().into());
        }
        let served = Self {
            subscription: Some(subscription),
            saving: None,
            refusal: None,
            has_no_more: false,
            scratch: Vec::new(),
        };
        Ok((served, reply))
    }

    pub(super) fn positions(&self) -> Positions {
        (self.subscription.as_ref()).map_or_else(Positions::new, Subscription::positions)
    }

    pub(super) fn produce(&mut self, context: &mut Context<'_>, out: &mut Vec<u8>) {
        if let Some(refusal) = self.refusal.take() {
            named::reply(ACKNOWLEDGE, Err(refusal), out);
        }
        if let Some(saving) = &mut self.saving
            && let Poll::Ready(saved) = Pin::new(saving).poll(context)
        {
            self.saving = None;
            named::reply(UNSUBSCRIBE, saved, out);
        }
        let Some(subscription) = &mut self.subscription else {
            return;
        };
        let enough = out.len() + 4 * HIGH_WATER_BYTES;
        while !self.has_no_more
            && out.len() < enough
            && let Poll::Ready(next) = subscription.poll_recv(context)
        {
            self.has_no_more = matches!(next, Ok(None) | Err(RecvError::MustResume(_)));
            let scratch = &mut self.scratch;
            let cause;
            let message = match next {
                Ok(Some(event)) => {
                    codec::encode_event(event, scratch, out);
                    // The subscriber's end checks that its reader has accepted them.
                    subscription.accept_missing_versions();
                    continue;
                }
                Ok(None) => ServerMessage::Done,
                // The peer has been sent the rollback, so it knows that it must resume.
                Err(RecvError::MustResume(_)) => return,
                Err(RecvError::Closed { partition }) => {
                    let at = subscription.position(partition);
                    ServerMessage::CutShort(at.expect("it has a stream").clone())
                }
                Err(error) => {
                    cause = with_causes(match &error {
                        // The subscriber's end wraps the text in a `StoreError::Failed` of its own.
                        RecvError::Store {
                            cause: StoreError::Failed(cause),
                            ..
                        } => &**cause,
                        RecvError::Store { cause, .. } => cause,
                        _ => &error,
                    });
                    ServerMessage::Failed(error.partition(), &cause)
                }
            };
            message.encode(scratch, out);
        }
    }

    pub(super) fn handle_frame(&mut self, frame: &Frame<'_>) -> Result<(), Error> {
        match (frame.opcode, &mut self.subscription) {
            (RESUME, Some(subscription)) => {
                let position = codec::decode_position(frame.value).map_err(malformed)?;
                // The resume fails if the stream has ended meanwhile, and the peer is about to get
                // that event.
                let _ = subscription.resume(position);
                self.has_no_more = false;
            }
            (ACKNOWLEDGE, Some(subscription)) => {
                let positions = codec::decode_positions(Fields::new(frame.value));
                // A deletion may have taken a stream back to zero, and the peer is about to get that
                // event.
                let delivered = (positions.map_err(malformed)?.into_iter())
                    .flat_map(|at| check_delivered(subscription.position(at.partition()), at));
                let refusal = subscription
                    .acknowledge(Positions::from_iter(delivered))
                    .err();
                self.refusal = self.refusal.take().or(refusal);
            }
            (UNSUBSCRIBE, Some(_)) => {
                self.saving = self.subscription.take().map(Subscription::close)
            }
            (opcode, _) => return Err(Disconnect::Unexpected(opcode).into()),
        }
        Ok(())
    }
}
