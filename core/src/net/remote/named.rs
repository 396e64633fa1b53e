//! The methods of a [`RemoteSubscription`] that has a name. The server's engine keeps its positions.

use std::collections::BTreeMap;
use std::future::poll_fn;

use super::RemoteSubscription;
use crate::change::{PartitionId, Seqno};
use crate::encoding::Fields;
use crate::history::Positions;
use crate::net::connection::ClientConfig;
use crate::net::error::Error;
use crate::net::protocol::{UNSUBSCRIBE, refusal_in};
use crate::partition::SubscriberError;
use crate::partition::subscribers::check_name;
use crate::subscription::{Request, check_delivered};

/// How a name has started. It ends the reply to a subscribe with a name, after the positions.
///
/// ```text
/// (partition:u16 branch_point:u64)* count:u16 is_new:u8
/// ```
pub(in crate::net) struct NameStart {
    pub(in crate::net) is_new: bool,
    pub(in crate::net) branch_points: BTreeMap<PartitionId, Seqno>,
}

impl NameStart {
    pub(in crate::net) fn append_to(&self, reply: &mut Vec<u8>) {
        for (partition, seqno) in &self.branch_points {
            reply.extend(partition.to_be_bytes());
            reply.extend(seqno.0.to_be_bytes());
        }
        reply.extend((self.branch_points.len() as u16).to_be_bytes());
        reply.push(self.is_new.into());
    }

    /// Also returns what precedes it in `reply`.
    pub(super) fn split_from(reply: &[u8]) -> Option<(&[u8], Self)> {
        let (rest, &[high, low, is_new]) = reply.split_last_chunk()?;
        let count = usize::from(u16::from_be_bytes([high, low]));
        let bytes = count * (size_of::<PartitionId>() + size_of::<u64>());
        let (rest, points) = rest.split_at(rest.len().checked_sub(bytes)?);
        let mut fields = Fields::new(points);
        let points = (0..count).map(|_| Some((fields.u16().ok()?, fields.seqno().ok()?)));
        let start = Self {
            is_new: is_new != 0,
            branch_points: points.collect::<Option<_>>()?,
        };
        Some((rest, start))
    }
}

impl RemoteSubscription {
    /// As [`connect`](Self::connect), under a name, as [`Engine::subscribe_as`](crate::Engine::subscribe_as)
    /// takes. The server frees the name when the connection closes, or has been
    /// [silent](ClientConfig::silence_timeout).
    ///
    /// # Errors
    ///
    /// As `connect`. The server refuses a name that is in use with the status `KEY_EEXISTS`, and a
    /// partition that is not active with `NOT_STORED`.
    pub async fn connect_as(
        address: &str,
        config: &ClientConfig,
        name: &str,
        request: impl Into<Request>,
    ) -> Result<Self, Error> {
        check_name(name)?;
        Self::open(address, config, name, request.into()).await
    }

    /// As [`Subscription::has_new_name`](crate::Subscription::has_new_name).
    pub fn has_new_name(&self) -> bool {
        self.name.as_ref().is_some_and(|name| name.is_new)
    }

    /// As [`Subscription::branch_points`](crate::Subscription::branch_points).
    pub fn branch_points(&self) -> BTreeMap<PartitionId, Seqno> {
        (self.name.as_ref()).map_or_else(BTreeMap::new, |name| name.branch_points.clone())
    }

    /// As [`Subscription::acknowledge`](crate::Subscription::acknowledge). It waits for no reply: if the
    /// server refuses, a later [`recv`](Self::recv) or [`close`](Self::close) fails.
    ///
    /// # Errors
    ///
    /// If the subscription has no name, has not reached a position, or has lost its connection.
    pub fn acknowledge(&mut self, positions: impl Into<Positions>) -> Result<(), Error> {
        self.name.as_ref().ok_or(SubscriberError::Unnamed)?;
        let positions = positions.into().into_iter();
        let delivered = positions.map(|at| check_delivered(self.position(at.partition()), at));
        let delivered = delivered.collect::<Result<_, _>>()?;
        let connection = self.connection.as_mut().ok_or(Error::Closed)?;
        connection.writer.acknowledge(delivered);
        Ok(())
    }

    /// Unsubscribes, and waits until the server has freed the name and saved what has been
    /// acknowledged. A drop waits for neither, and may lose the last acknowledgements.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server has refused an acknowledgement or cannot save it.
    pub async fn close(self) -> Result<(), Error> {
        let mut connection = self.connection.ok_or(Error::Closed)?;
        connection.writer.queue(UNSUBSCRIBE, &[]);
        let mut outcome = Ok(());
        loop {
            poll_fn(|context| connection.poll_wait(context)).await?;
            if let Some(frame) = connection.input.take()? {
                if let Some((status, message)) = refusal_in(&frame) {
                    outcome = outcome.and(Err(Error::Refused { status, message }));
                }
                if frame.opcode == UNSUBSCRIBE {
                    return outcome;
                }
            }
        }
    }
}
