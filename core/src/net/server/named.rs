//! The server's work for named subscribers, for a session and its subscription. Whatever calls the
//! store runs on the writer thread.

use std::future::poll_fn;
use std::time::Duration;

use super::replies::{ErrorReply, Responder};
use crate::dcp::wire::{Opcode, Status};
use crate::net::hello::HelloFeatures;
use crate::partition::{PartitionTable, SubscriberError, Unavailable, subscribers};
use crate::store_api::with_causes;
use crate::stream::EngineInternals;
use crate::subscription::{Request, SubscribeError, Subscription};
use crate::sync::Arc;

fn parse_name(name: &[u8]) -> Result<String, SubscriberError> {
    let name = str::from_utf8(name).map_err(|_| SubscriberError::InvalidName)?;
    subscribers::check_name(name).map(|()| name.to_owned())
}

pub(super) async fn subscribe(
    internals: &Arc<EngineInternals>,
    name: &[u8],
    request: Request,
) -> Result<Subscription, SubscribeError> {
    let (name, shared) = (parse_name(name)?, Arc::clone(internals));
    let receiver = internals.table.writer_queue.submit(move |_, store| {
        Subscription::named((&shared, store), &name, request, Duration::ZERO)
    });
    let subscribed = poll_fn(|context| receiver.poll(context.waker())).await;
    let mut subscription = subscribed.ok_or(Unavailable::Closed)??;
    poll_fn(|context| subscription.poll_started(context.waker())).await?;
    Ok(subscription)
}

/// Starts to drop a name, and returns the wait for that and for the replicas.
pub(super) fn drop_subscriber(
    table: &PartitionTable,
    name: &[u8],
) -> Result<impl Future<Output = Result<(), ErrorReply>> + use<>, ErrorReply> {
    let name = parse_name(name)?;
    let receiver =
        (table.writer_queue).submit(move |table, store| subscribers::remove(table, store, &name));
    Ok(async move {
        let dropped = poll_fn(|context| receiver.poll(context.waker())).await;
        let saving = dropped.unwrap_or(Err(Unavailable::Closed.into()))?;
        Ok(saving.await?)
    })
}

/// Answers a request of a subscription, whose opaque is always zero.
pub(super) fn reply(opcode: Opcode, outcome: Result<(), SubscriberError>, out: &mut Vec<u8>) {
    let (opaque, features) = (0, HelloFeatures::all());
    let responder = Responder {
        opcode,
        opaque,
        features,
    };
    match outcome {
        Ok(()) => responder.reply(&[], out),
        Err(refusal) => responder.reply_error(refusal.into(), out),
    }
}

impl From<SubscriberError> for ErrorReply {
    fn from(error: SubscriberError) -> Self {
        let status = match error {
            SubscriberError::InUse(_) => Status::KEY_EEXISTS,
            SubscriberError::Unknown(_) => Status::KEY_ENOENT,
            SubscriberError::Unavailable(_) | SubscriberError::Elsewhere(_) => Status::NOT_STORED,
            SubscriberError::ReplicaAbsent(_)
            | SubscriberError::Unconfirmed
            | SubscriberError::NoMajority(_) => Status::ETMPFAIL,
            SubscriberError::Store(_) => Status::EINTERNAL,
            _ => Status::EINVAL,
        };
        Self(status, with_causes(&error))
    }
}
